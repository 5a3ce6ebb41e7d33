"""Nothing in a request to the API is ignored: a misspelt filter would list every job."""

import io
import json
import re

import pytest
from django.core.handlers.asgi import ASGIRequest
from django.test import Client
from django.urls import get_resolver

from skyweb.api import api
from users.tokens.issue import issue_token

SCHEMA = api.get_openapi_schema(path_prefix="/api/v1/")
PATTERNS = next(one for one in get_resolver().url_patterns if str(one.pattern) == "api/v1/").url_patterns
WHOLE_LISTS = {"/infra": "infra", "/destinations": "destinations", "/limits": "limits", "/prices": "prices"}


def client_with(token):
    return Client(headers={"Authorization": f"Bearer {token}"})


@pytest.fixture
def admin(world):
    return client_with(issue_token(world.admin.user, "script"))


def filled(route):
    return re.sub(r"<[^>]+>|\{[^}]+\}", "1", route)


def refusal(reply):
    assert reply.status_code == 422
    return reply.json()["detail"]


def test_every_route_refuses_an_unknown_query_parameter(world, admin):
    worker, refused = client_with(world.join("a").hello.token), 0
    for route in {filled(str(pattern.pattern)) for pattern in PATTERNS} - {""}:
        for method in ("GET", "POST", "PUT", "PATCH", "DELETE"):
            reply = (worker if route.startswith("agent/") else admin).generic(method, f"/api/v1/{route}?colour=red")
            if reply.status_code != 405:
                assert (reply.status_code, b"colour" in reply.content) == (422, True), (method, route)
                refused += 1
    assert refused > sum(map(len, SCHEMA["paths"].values()))


def test_the_refusal_names_the_nearest_parameter(admin):
    assert refusal(admin.get("/api/v1/jobs?stauts=RUNNING")) == "stauts: no such parameter; did you mean `status`?"
    assert "did you mean `path`?" in refusal(admin.get("/api/v1/jobs/1/outputs/file?pth=model"))
    assert "takes none" in refusal(admin.get("/api/v1/me?all=true"))


def test_a_stranger_is_asked_to_sign_in_first(db):
    assert Client().get("/api/v1/jobs?stauts=RUNNING").status_code == 401


def test_only_a_list_may_be_repeated(admin):
    assert admin.get("/api/v1/jobs?status=RUNNING&status=PENDING").status_code == 200
    assert refusal(admin.get("/api/v1/jobs?user=a&user=b")) == "user: give it only once."


@pytest.mark.parametrize("name", ["status", "name", "search", "user", "pool", "workspace", "label", "array"])
def test_an_empty_filter_does_not_list_every_job(admin, name):
    """As an unset shell variable gives."""
    assert refusal(admin.get(f"/api/v1/jobs?{name}=")).startswith(f"{name}: it is empty")


def test_every_body_refuses_an_unknown_field(admin):
    for path, operations in SCHEMA["paths"].items():
        for method, operation in operations.items():
            if "application/json" in operation.get("requestBody", {}).get("content", ["application/json"]):
                reply = admin.generic(method.upper(), filled(path), '{"colour": "red"}')
                assert (reply.status_code, b"colour" in reply.content) == (422, True), (method, path)


def test_a_workspace_that_is_sent_as_a_body_or_empty_does_not_mean_your_own_secret(admin):
    admin.put("/api/v1/secrets/KEY", {"value": "hush"}, content_type="application/json")
    assert "?workspace=" in refusal(admin.delete("/api/v1/secrets/KEY", '{"workspace": "lab"}'))
    assert "?workspace=" in refusal(admin.delete("/api/v1/secrets/KEY", "workspace=lab"))
    assert "it is empty" in refusal(admin.delete("/api/v1/secrets/KEY?workspace="))
    assert admin.delete("/api/v1/secrets/KEY", "{}").status_code == 204


def test_every_list_takes_the_limit_and_cursor_that_clients_send(world, admin):
    for name in ("one", "two"):
        world.user(name)
        admin.patch("/api/v1/limits", {"user": name, "max_jobs": 1}, content_type="application/json")
    for path, key in WHOLE_LISTS.items():
        whole, page = admin.get(f"/api/v1{path}").json(), admin.get(f"/api/v1{path}?limit=1").json()
        assert (whole["next"], page[key]) == (None, whole[key][:1])
        if page["next"]:
            assert page[key] + admin.get(f"/api/v1{path}", {"cursor": page["next"]}).json()[key] == whole[key]
    assert admin.get("/api/v1/limits?limit=1").json()["next"]


def test_the_usage_page_links_to_its_own_question_whatever_else_its_address_holds(world):
    browser = Client()
    browser.force_login(world.admin.user)
    page = browser.get("/usage/?by=pool&since=&utm_source=chat").content.decode()
    link = re.search(r'href="(/api/v1/usage\.csv[^"]*)"', page)[1].replace("&amp;", "&")
    assert browser.get(link).content.decode("utf-8-sig").startswith("pool,")


def test_a_request_without_a_body_is_answered_though_its_client_has_hung_up(world):
    (body := io.BytesIO()).close()  # As Django's handler leaves it.
    request = ASGIRequest({"method": "GET", "path": "/api/v1/health"}, body)
    assert get_resolver().resolve(request.path).func(request).status_code == 200


def test_a_repeated_field_is_refused_and_broken_json_is_located(admin):
    def launch(body):
        return admin.post("/api/v1/jobs", body, "application/json")

    assert refusal(launch('{"yaml": "run: a", "envs": {"B": "1", "A": "1", "A": "2"}}')) == "A: give it only once."
    broken = launch('{"yaml": "run: a"\n"name": "b"}')
    assert (broken.status_code, "line 2 column 1" in broken.json()["detail"]) == (400, True)
    assert launch(b"\xff\xff\xff").status_code == 400


def test_an_empty_workspace_never_means_the_open_default_one(admin):
    models, refused = SCHEMA["components"]["schemas"], set()
    for path, operations in SCHEMA["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            model = models.get(body.get("schema", {}).get("$ref", "").rpartition("/")[2], {})
            if "workspace" in model.get("properties", {}):
                fields = {name: value for name, value in body["example"].items() if name != "job_ids"}
                reply = admin.generic(method.upper(), filled(path), json.dumps(fields | {"workspace": ""}))
                assert reply.status_code >= 400 and "workspace" in reply.json()["detail"], (method, path)
                refused.add(operation["operationId"])
    assert {"launch_jobs", "create_pool", "set_secret"} <= refused


def test_a_new_health_script_keeps_the_interval(admin):
    def interval_after(**body):
        return admin.put("/api/v1/pools/default/health-check", body, "application/json").json()["health_interval"]

    assert [interval_after(script="a"), interval_after(script="a", interval=5), interval_after(script="b")] == [
        60,
        5,
        5,
    ]


def test_an_empty_pool_does_not_mean_any_pool(world, client):
    client.force_login(world.admin.user)
    for path, more in (("jobs", {}), ("jobs/dry-run", {}), ("schedules", {"cron": "0 2 * * *"})):
        reply = client.post(f"/api/v1/{path}", {"yaml": "run: work", "pool": "", **more}, "application/json")
        assert reply.status_code == 422 and reply.json()["detail"].startswith("pool")
