"""The OpenAPI description is enough to use every route. Each test goes through all of them, so a new one is checked."""

import json
import re

import jsonschema
import pytest
from django.test import Client
from django.test.utils import override_script_prefix
from ninja import NinjaAPI, Router

from jobs.actions.submit import Launch
from jobs.models import Storage
from jobs.notifications.actions import set_destination
from jobs.schedules.actions import Timing, create_schedule
from pools.apply import apply_pool
from pools.volumes.actions import NewVolume, create_volume
from skyweb.api import api
from skyweb.api_description import EXAMPLES, Description
from tests.support.access_cases import rolled_back
from tests.support.outputs import save
from users.tokens.issue import issue_token

JSON = "application/json"


@pytest.fixture(scope="module")
def schema():
    return json.loads(json.dumps(api.get_openapi_schema()))


@pytest.fixture
def admin(world):
    return Client(headers={"Authorization": f"Bearer {issue_token(world.admin.user, 'script')}"})


@pytest.fixture
def names(world):
    """Makes an object of each kind, and returns a value for each required parameter."""
    agent, job = world.join("one"), world.submit()
    save(job, {"model": "weights"})
    agent.end(job, exit_code=1, output=b"a line\n")
    world.user("teammate")
    workspace = create_volume(world.admin, NewVolume("thing")).workspace
    Storage.objects.create(name="thing", url="s3://thing", workspace=workspace, owner=world.admin.user)
    set_destination(world.admin, "thing", "http://127.0.0.1/", "s" * 16)  # No test sends to it.
    schedule = create_schedule(world.admin, Launch("run: work"), Timing("@daily"))[0]
    array = world.job(world.submit(num_jobs=2)[0])["array"]
    ids = {"job_id": job, "schedule_id": schedule.id, "array": array, "digest": "0" * 64}
    words = {"pool": "default", "worker": "one", "username": "teammate", "workspace": "default", "name": "thing"}
    return ids | words | {"path": "model", "text": "line"}


def operations(schema):
    return [(method.upper(), path, one) for path, methods in schema["paths"].items() for method, one in methods.items()]


def anywhere(path):
    return re.sub(r"\{\w+\}", "1", path)


def check_reply(schema, operation, reply):
    """Asserts that the description has the reply's status, content type and shape."""
    status, replies = str(reply.status_code), operation["responses"]
    content = (replies.get(status) or replies[status if status < "400" else "default"]).get("content", {})
    if not reply.streaming and not reply.content and not content:
        return
    content_type = reply["Content-Type"].partition(";")[0]
    assert content_type in content, operation["operationId"]
    if content_type == JSON and not reply.streaming:
        jsonschema.Draft202012Validator(content[JSON]["schema"] | {"components": schema["components"]}).validate(
            reply.json()
        )


@pytest.mark.parametrize("body", [b"\x1f\x8b\x08bytes", b"username\nada\n", b'["default"]'])
def test_a_route_that_declares_no_body_refuses_one_so_it_cannot_read_it(schema, admin, body):
    for method, path, operation in operations(schema):
        if "requestBody" not in operation:
            reply = admin.generic(method, anywhere(path), body)
            assert (reply.status_code, b"takes no body" in reply.content) == (422, True), (method, path)


def test_every_body_has_a_type_that_generated_clients_can_send(schema):
    types = {tuple(one["requestBody"]["content"]) for _, _, one in operations(schema) if "requestBody" in one}
    assert types == {(JSON,), ("application/octet-stream",)}


def test_every_success_declares_its_content_type(schema):
    for method, path, operation in operations(schema):
        for status, reply in operation["responses"].items():
            assert reply.get("content") or status in ("202", "204"), f"Give {method} {path} `response` or `returns`."


def test_every_get_answers_as_it_is_described(schema, admin, names):
    for method, path, operation in operations(schema):
        if method == "GET":
            needed = [one["name"] for one in operation["parameters"] if one["required"] and one["in"] == "query"]
            # A generated client sends each default.
            query = {
                one["name"]: one["schema"]["default"] for one in operation["parameters"] if "default" in one["schema"]
            }
            reply = admin.get(path.format(**names), query | {name: names[name] for name in needed})
            assert reply.status_code == 200, (path, reply.content)
            check_reply(schema, operation, reply)


def test_every_route_refuses_as_it_is_described(schema, admin):
    for method, path, operation in operations(schema):
        assert operation["responses"]["default"]["content"][JSON]["schema"]["$ref"].endswith("/ErrorReply")
        reply = admin.generic(method, f"{anywhere(path)}?colour=red")
        assert reply.status_code == 422
        check_reply(schema, operation, reply)


def test_a_bad_task_file_is_refused_as_described(schema, admin):
    reply = admin.post("/api/v1/jobs", {"yaml": "rnu: work"}, JSON)
    check_reply(schema, schema["paths"]["/api/v1/jobs"]["post"], reply)
    assert reply.json()["problems"][0].keys() == schema["components"]["schemas"]["Problem"]["properties"].keys()


def test_a_plugins_route_gets_the_error_reply_and_keeps_its_own():
    other, router = NinjaAPI(urls_namespace="other"), Router()
    router.get("/latest", response={200: str, 404: int})(lambda request: "")
    other.add_router("/plugins/notice", router)
    assert list(Description(other, "")["paths"]["/plugins/notice/latest"]["get"]["responses"]) == [200, 404, "default"]


def test_every_json_body_has_an_example_that_works(schema, world, admin, names):
    world.admin.user.set_password("your password")
    world.admin.user.save()
    waiting = world.submit("run: work", cpus=4)
    for setup in ("one", "two"):
        apply_pool(world.admin, "updated", f"pool: {{workers: 1}}\nresources: {{infra: local}}\nsetup: {setup}")
    other_names = {"rollback_pool": {"pool": "updated"}, "apply_pool": {"pool": "new"}}
    tried = set()
    for method, path, operation in operations(schema):
        if not (body := operation.get("requestBody", {}).get("content", {}).get(JSON)):
            continue
        tried.add(name := operation["operationId"])
        assert "example" in body, f"Add {name} to EXAMPLES in skyweb/api_description.py."
        example = body["example"]
        if "job_ids" in example:
            example = example | {"job_ids": [names["job_id"] if name == "retry_jobs" else waiting]}
        with rolled_back():
            reply = admin.generic(method, path.format(**names | other_names.get(name, {})), json.dumps(example), JSON)
        assert reply.status_code < 300, (name, reply.content)
        check_reply(schema, operation, reply)
    assert tried == EXAMPLES.keys()


def test_no_two_types_share_a_name():
    """Ninja would describe both as the later one."""
    shapes = {}

    class Checked(Description):
        def add_schema_definitions(self, definitions):
            for name, shape in definitions.items():
                fields = list(shape.get("properties", ()))
                assert shapes.setdefault(name, fields) == fields, name

    Checked(api, "")
    assert "JobOut" in shapes


def test_under_a_path_only_the_server_differs(schema):
    with override_script_prefix("/ml/queue/"):
        moved = json.loads(json.dumps(api.get_openapi_schema()))
        assert b'"/ml/queue/api/v1/openapi.json"' in Client().get("/api/v1/docs").content
    assert schema["servers"] == [{"url": "/"}]
    assert moved == schema | {"servers": [{"url": "/ml/queue"}]}
