"""The `sky` adapter's calls, made without the client: requests, versions, sign-in, listings, logs and uploads."""

import base64
import gc
import hashlib
import io
import json
import pickletools
import re
import subprocess
import sys
import time
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest
from django.apps import apps
from django.db import OperationalError
from django.test import Client
from django.utils import timezone

from jobs.actions.cancel import cancel
from jobs.logs import files as log_files
from jobs.models import Job
from jobs.retention import prune
from jobs.storage.uploads import find, scope_of
from skyweb import skycompat
from skyweb.skycompat import logs, signin, streams, uploads, versions
from skyweb.skycompat.calls import queue, requests
from skyweb.skycompat.models import Request
from skyweb.snapshots import manifest
from skyweb.snapshots.extract import extract
from tests.skycompat.wire import Failed, zip_of
from tests.support.counting import queries
from users.encryption import unseal
from users.models import Token
from users.tokens.issue import issue_token
from users.tokens.verify import caller_for_token


def basic(username, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()}


def shown(body):
    return re.sub(rb"(?m)^<sky-payload>.*\n", b"", body)


@pytest.fixture
def running(world):
    agent = world.join("rig")
    return agent, world.submit()


# Requests


def test_an_outcome_can_be_read_again_until_it_expires(wire):
    launch, listing = wire.start("POST jobs/launch", {"task": "run: work"}), wire.start("POST jobs/queue/v2")
    assert wire.get(launch) == wire.get(launch[:8]) == {"job_id": [Job.objects.get().id], "handle": None}
    lives = {row.id: round((row.expires_at - row.created_at).total_seconds() / 60) for row in Request.objects.all()}
    assert lives == {launch: 24 * 60, listing: 15}
    Request.objects.filter(id=launch).update(expires_at=timezone.now())
    with pytest.raises(Failed, match="You have no request"):
        wire.get(launch)
    wire.start("POST status")
    assert not Request.objects.filter(id=launch).exists()


@pytest.fixture(autouse=True)
def a_worker(request):
    if "wire" in request.fixturenames and "running" not in request.fixturenames:
        request.getfixturevalue("world").join("spare")


@pytest.mark.parametrize(("ending", "code"), [("succeeds", 0), ("fails", 100), ("is cancelled", 103)])
def test_a_wait_ends_with_its_job(wire, world, running, ending, code):
    agent, job_id = running
    waiting = wire.start("POST jobs/wait", {"job_id": job_id})
    assert [row["request_id"] for row in wire.send("GET api/status").json()] == [waiting]
    end = (lambda: (cancel(world.admin, [job_id]), world.settle())) if code == 103 else lambda: agent.end(job_id, code)
    assert wire.get(waiting, between=[end]) == code
    assert wire.send("GET api/status").json() == []


def test_a_wait_ends_when_it_is_cancelled_or_its_token_is_revoked_and_the_job_runs_on(wire, world, running):
    first, second = (wire.start("POST jobs/wait", {"job_id": running[1]}) for _ in range(2))
    other = issue_token(world.user("other").user, "own")
    assert wire.call("POST api/cancel", {"request_ids": [first]}, token=other) == []
    with pytest.raises(Failed, match="CANCELLED"):
        wire.get(first, between=[lambda: wire.call("POST api/cancel", {"request_ids": [first[:8]]})])
    with pytest.raises(Failed, match="CANCELLED"):
        wire.get(second, between=[lambda: Token.objects.update(revoked_at=timezone.now())])
    assert world.status(running[1]) == "RUNNING"


def test_a_follow_outlives_the_time_for_which_requests_are_kept(wire, running):
    reply = wire.send("POST jobs/logs", {"job_id": running[1]})
    Request.objects.update(expires_at=timezone.now() + timedelta(minutes=1))
    wire.read(reply, between=[lambda: running[0].end(running[1])])
    assert Request.objects.get().expires_at > timezone.now() + timedelta(hours=23)


def test_past_the_bound_a_wait_gets_503_at_once_and_other_calls_go_on(wire, world, running, monkeypatch):
    gc.collect()
    monkeypatch.setattr(streams, "MAX_STREAMS", 3)
    monkeypatch.setattr(streams, "MAX_STREAMS_PER_USER", 2)
    other = issue_token(world.user("other").user, "own")
    follows = [wire.send("POST jobs/logs", {"job_id": running[1]}, token) for token in (None, None, None, other, other)]
    assert [reply.status_code for reply in follows] == [200, 200, 503, 200, 503]
    assert Request.objects.count() == 3
    assert wire.send("GET api/get", {"request_id": follows[0]["X-Skypilot-Request-ID"]}).status_code == 503
    assert wire.call("POST jobs/queue/v2")["total"] == 1
    running[0].end(running[1])
    for reply in follows:
        wire.read(reply)
    assert not streams.StreamSlot.taken


def test_a_launch_whose_reply_cannot_be_stored_is_not_sent_again(wire, monkeypatch):
    def fail(*arguments, **options):
        raise OperationalError("disk is full")

    monkeypatch.setattr(Request, "save", fail)
    reply = wire.send("POST jobs/launch", {"task": "run: work"})
    assert reply.status_code == 403
    assert f"Submitted job {Job.objects.get().id}." in reply.json()["detail"]
    assert wire.send("POST jobs/queue/v2").status_code == 503


# Versions and sign-in


@pytest.mark.parametrize(
    ("sent", "told"),
    [(("56", "0.13.0"), ("56", "0.13.0")), (("99", "0.20.0"), ("62", "0.14.1")), (("", ""), ("62", "0.14.1"))],
)
def test_each_client_hears_a_version_that_it_knows(wire, sent, told):
    names = (versions.API_HEADER, versions.RELEASE_HEADER)
    for route in ("GET api/health", "POST launch", "POST status"):
        reply = wire.send(route, headers=dict(zip(names, sent, strict=True)))
        assert tuple(reply[name] for name in names) == told


def test_the_installer_and_the_manual_name_the_tested_versions():
    for path in (
        Path(__file__).with_name("install-clients"),
        Path(__file__).parents[2] / "docs/guide/from-skypilot.md",
    ):
        assert all(release in path.read_text() for release in versions.TESTED)


def test_a_password_is_remembered_only_while_it_is_right_and_guesses_are_throttled(wire, world):
    def name(password, address="127.0.0.1"):
        found = Client(REMOTE_ADDR=address).get("/sky/api/health", headers=basic("admin", password)).json()
        return found["user"] and found["user"]["name"]

    for password in ("first: pass", "second pass"):
        world.admin.user.set_password(password)
        world.admin.user.save()
        assert name(password) == "admin"
    assert name("first: pass") is None
    assert [name(f"guess {n}", "192.0.2.1") for n in range(5)] == [None] * 5
    assert name("second pass", "192.0.2.1") is None
    assert name("second pass") == "admin"


def test_an_approved_sign_in_is_claimed_once_and_neither_address_is_a_token(wire, world):
    verifier, browser = "v" * 43, Client()
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    browser.force_login(world.admin.user)

    def poll():
        return Client().get("/sky/api/v1/auth/token", {"code_verifier": verifier})

    assert browser.get(f"/sky/auth/authorize?code_challenge={challenge}").status_code == 200
    assert Client(enforce_csrf_checks=True).post(f"/sky/auth/authorize?code_challenge={challenge}").status_code == 403
    assert poll().status_code == 404
    browser.post(f"/sky/auth/authorize?code_challenge={challenge}")
    assert caller_for_token(verifier) is caller_for_token(challenge) is None
    grant = json.loads(base64.b64decode(poll().json()["token"]))
    assert caller_for_token(grant["cookies"][signin.COOKIE]) == world.admin
    assert poll().status_code == 404


def test_the_links_that_the_client_prints_lead_to_our_pages(wire, world):
    browser = Client()
    browser.force_login(world.admin.user)
    links = {"": "/", "/jobs/7": "/jobs/7/", "/jobs": "/jobs/", "/jobs?property=pool&value=a%26b": "/jobs/?pool=a%26b"}
    assert {link: browser.get(f"/sky/dashboard{link}")["Location"] for link in links} == links


@pytest.mark.slow
def test_a_server_loads_the_adapter_only_when_it_is_called(tmp_path):
    code = "import sys, skyweb.asgi, skyweb.urls; print(*sorted(m for m in sys.modules if 'skycompat.' in m))"
    loaded = subprocess.run([sys.executable, "-c", code], env={"SKYWEB_HOME": str(tmp_path)}, capture_output=True)
    assert loaded.stdout.split() == [b"skyweb.skycompat.models", b"skyweb.skycompat.urls"], loaded.stderr


# The queue


def test_the_queue_filters_sorts_pages_and_picks_fields(wire, world, monkeypatch):
    ada = world.user("ada")
    c, a, b = (world.submit(name=name, cpus=3) for name in ("cherry", "apple", "banana"))
    theirs = world.submit(caller=ada, name="apricot", cpus=3)

    def ids(**query):
        return [row["job_id"] for row in wire.call("POST jobs/queue/v2", query)["jobs"]]

    assert ids() == [b, a, c]
    assert ids(all_users=True, name_match="AP") == [theirs, a]
    assert ids(all_users=True, user_match="ada") == [theirs]
    assert ids(statuses=["RUNNING", "WINDING_DOWN"]) == ids(job_ids=[c, theirs]) == [c]
    assert ids(statuses=["WINDING_DOWN"]) == ids(job_ids=[]) == ids(infra_match="k8s") == ids(pool_match="x") == []
    assert ids(submitted_after=Job.objects.get(id=b).submitted_at.timestamp() - 1e-4, workspace_match="def") == [b]
    assert ids(submitted_before=0) == []
    assert ids(sort_by="name", sort_order="asc") == [a, b, c]
    assert [ids(limit=2, page=page) for page in (1, 2, 3)] == [[b, a], [c], []]
    page = wire.call("POST jobs/queue/v2", {"limit": 1, "name_match": "a", "fields": ["job_name", "newer_field"]})
    row = {"job_id": b, "job_name": "banana", "status": "PENDING"}
    assert page == {"jobs": [row], "total": 2, "total_no_filter": 3, "status_counts": {"PENDING": 2}}
    monkeypatch.setattr(queue, "MAX_JOBS", 2)
    with pytest.raises(Failed, match=r"3 jobs match.*--limit"):
        ids()


@pytest.mark.parametrize(("submissions", "jobs", "expected"), [(1, 1, 17), (1, 50, 18), (6, 1, 18)])
def test_the_queue_takes_few_queries_however_many_jobs(wire, world, submissions, jobs, expected):
    """If any job is waiting, one extra query reads the reason."""
    for _ in range(submissions):
        world.submit(num_jobs=jobs)
    with queries(expected):
        wire.start("POST jobs/queue/v2")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("POST jobs/launch", {"task": "run: work", "parent_job_id": 1, "job_group_explicit": True}),
        ("POST jobs/cancel", {"job_ids": [1], "task": 0}),
        ("POST jobs/logs", {"job_id": 1, "tail_offset": 5}),
    ],
)
def test_an_option_that_we_lack_is_refused(wire, route, body):
    assert b"skyweb does not do this" in wire.send(route, body).content + str(_error_of(wire)).encode()
    assert not Job.objects.exists()


def _error_of(wire):
    try:
        return [wire.get(row.id) for row in Request.objects.all()]
    except Failed as error:
        return error


# Logs


def test_a_replay_gives_the_lines_that_were_followed_however_they_arrived(wire, running):
    agent, job_id = running
    output = 'é <sky-payload>x</sky-payload>\r\n10%\r20%\r<sky-interactive session="s"/>\nno newline'.encode()
    cuts, allocation = [1, 9, 32, 37, 47, len(output)], agent.running[0].id
    steps = [lambda end=end: log_files.write(allocation, 0, output[:end]) for end in cuts]
    followed = shown(wire.read(wire.send("POST jobs/logs", {"job_id": job_id}), [*steps, lambda: agent.end(job_id)]))
    assert followed == output.replace(b"<sky-", b"< sky-") + f"\nJob {job_id}: SUCCEEDED.\n".encode()
    assert shown(wire.read(wire.send("POST jobs/logs", {"job_id": job_id}))) == followed


def test_a_stages_last_line_comes_before_the_next_stages_first(wire, world):
    job_id = world.submit("name: line\n---\nname: one\nrun: work\n---\nname: two\nrun: work")
    [agent] = world.agents
    log_files.write(agent.running[0].id, 0, b"1st")
    steps = [lambda: None, lambda: (agent.end(job_id), agent.end(job_id, output=b"2nd\n"))]
    followed = shown(wire.read(wire.send("POST jobs/logs", {"job_id": job_id}), steps))
    assert followed.startswith(b"(one) 1st\n(two) 2nd\n")


def test_a_line_without_end_is_broken_and_not_held(wire, running):
    running[0].end(running[1], output=b"x" * (3 * logs.MAX_LINE_BYTES))
    lines = wire.read(wire.send("POST jobs/logs", {"job_id": running[1], "follow": False})).split()
    assert sum(map(len, lines)) == 3 * logs.MAX_LINE_BYTES
    assert max(map(len, lines)) < 2 * logs.MAX_LINE_BYTES


def test_no_event_reason_or_warning_can_hold_a_marker(wire, running):
    marker = '<sky-payload>"<retry></retry>"</sky-payload>'
    running[0].end(running[1], exit_code=1)
    Job.objects.update(failure_reason=marker)
    Job.objects.get().events.update(message=marker)
    bodies = [{"job_id": running[1]}, {"job_id": running[1], "controller": True}, {"name": marker}]
    for said in (wire.read(wire.send("POST jobs/logs", body)) for body in bodies):
        assert b"< sky-payload>" in said
        assert b"<sky-" not in said
    assert b"<retry>" not in logs.control_line("rich_init", marker)


# Bad input


def test_nothing_is_unpickled_and_what_the_client_unpickles_names_no_code(wire):
    source = "".join(path.read_text() for path in Path(skycompat.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"\bpickle\.\w+|from pickle", source)) == {"pickle.dumps"}
    found = wire.send(
        "GET api/get", {"request_id": wire.start("POST jobs/launch", {"task": "!!python/name:id ''"})}
    ).json()
    assert "YAML tags are not supported" in found["error"]
    for field in (found["entrypoint"], found["request_body"], json.loads(found["error"])["object"]):
        steps = {step.name for step, *_ in pickletools.genops(base64.b64decode(field))}
        assert not steps & {"GLOBAL", "STACK_GLOBAL", "REDUCE", "INST", "OBJ", "NEWOBJ", "BUILD"}


def test_no_path_is_read_from_the_servers_disk(wire, tmp_path):
    (tmp_path / "private").write_text("the server's own")
    blob_id = wire.upload({"other/": None})
    for mapping, blob in [("", None), (f"{tmp_path}: {tmp_path}", None), (f"{tmp_path}: {tmp_path}", blob_id)]:
        task = f"workdir: {tmp_path}\nfile_mounts_mapping: {{{mapping}}}\nrun: work"
        with pytest.raises(Failed, match=r"has not been uploaded|is not in the upload"):
            wire.call("POST jobs/launch", {"task": task, "file_mounts_blob_id": blob})
    assert wire.send("GET api/stream", {"log_path": str(tmp_path / "private")}).status_code == 403
    assert wire.send("POST download", {"folder_paths": [str(tmp_path)]}).status_code == 404
    assert wire.send("GET upload_v2/blob", {"blob_id": "../private"}).status_code == 400


def test_the_caller_is_never_taken_from_a_body(wire, world):
    ada = world.user("ada").user
    claims = {"env_vars": {"SKYPILOT_USER_ID": signin.user_id(world.admin.user.id), "SKYPILOT_USER": "admin"}}
    claims["env_vars"]["SKYPILOT_SERVICE_ACCOUNT_TOKEN"] = wire.token
    wire.call("POST jobs/launch", {"task": "run: work", **claims}, token=issue_token(ada, "own"))
    assert Job.objects.get().owner == Request.objects.get().owner == ada
    assert (
        wire.send("POST jobs/launch", {"task": "run: work", **claims}, headers={"Authorization": ""}).status_code == 401
    )


def test_the_clients_copies_of_credentials_are_neither_stored_nor_logged(wire, world, caplog):
    world.admin.user.set_password("marker-password")
    world.admin.user.save()
    task = {
        "run": "work",
        "resources": {"_docker_login_config": {"password": "marker-registry"}, "any_of": [{"cpus": 1}]},
        "envs": {
            "SKYPILOT_API_SERVER_ENDPOINT": "http://admin:marker%2Dpassword@host/sky",
            "BOTH": "marker1",
            "COPY": "marker-password",
            "URL": "//admin:marker%2Dpassword@host",
        },
        "secrets": {"BOTH": "marker1", "KEY": "marker-secret"},
        "_user_specified_yaml": "secrets: {KEY: marker-replaced}",
    }
    body = {
        "env_vars": {"SKYPILOT_SERVICE_ACCOUNT_TOKEN": "sky_marker"},
        "entrypoint_command": "sky jobs launch --env COPY=marker-password --env BOTH=marker1",
        "override_skypilot_config": {"db": "postgres://marker"},
    }
    caplog.set_level("DEBUG")
    for route, sent in [
        ("optimize", task),
        ("jobs/launch", task),
        ("jobs/launch", task | {"typo": 1}),
        ("jobs/launch", [task]),
    ]:
        text = json.dumps(sent)
        wire.start(f"POST {route}", body | {"task": text, "dag": text}, headers=basic("admin", "marker-password"))
    wire.start("POST jobs/launch", body | {"task": task})
    encoded = {"task": "run: work", "entrypoint_command": "sky jobs launch --config a=//admin:marker%2Dpassword@host"}
    wire.call("POST jobs/launch", encoded, headers=basic("admin", "marker-password"))
    outcomes = [requests._payload(row, with_result=True) for row in Request.objects.all()]
    rows = [list(model.objects.values()) for model in apps.get_models()]
    assert "marker" not in f"{rows} {outcomes} {caplog.text}"
    secrets = {"BOTH": "marker1", "KEY": "marker-secret", "COPY": "marker-password", "URL": task["envs"]["URL"]}
    assert unseal(Job.objects.earliest("id").submission.sealed_secrets) == [secrets]


@pytest.mark.parametrize(
    ("key", "written"),
    [
        ("workdir", {"url": "https://${KEY}@git.example/code.git"}),
        ("file_mounts", {"/data": "s3://bucket/$KEY"}),
        ("volumes", {"/$KEY": "cache"}),
    ],
)
def test_a_secret_that_the_client_has_put_in_a_path_is_refused(wire, key, written):
    filled = json.loads(re.sub(r"\$KEY|\${KEY}", "marker", json.dumps(written)))
    task = {
        "run": "work",
        key: filled,
        "secrets": {"KEY": "marker"},
        "_user_specified_yaml": json.dumps({key: written}),
    }
    with pytest.raises(Failed, match=rf"^ValueError: {key}: \$KEY is a secret"):
        wire.call("POST jobs/launch", {"task": json.dumps(task)})
    from_env_file = task | {"envs": {"KEY": "marker"}}
    assert wire.send("POST validate", {"dag": json.dumps(from_env_file)}).json() == {}


# Uploads


def launch_with(wire, files, *places):
    mounts = {f"~/{index}": place for index, place in enumerate(places)}
    task = json.dumps({"run": "work", "file_mounts": mounts, "file_mounts_mapping": {one: one for one in places}})
    made = wire.call("POST jobs/launch", {"task": task, "file_mounts_blob_id": wire.upload(files)})
    return Job.objects.get(id=made["job_id"][0]).submission.uploads


def store_of(digest):
    return scope_of(find(digest)).store


def test_a_folder_arrives_with_its_modes_and_the_order_of_its_times(wire, tmp_path):
    def dated(name, hours, mode):
        info = zipfile.ZipInfo(name, time.gmtime(time.time() + 3600 * hours)[:6])
        info.external_attr = mode << 16
        return info

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as zipped:
        zipped.mkdir("code")
        zipped.writestr(dated("code/sub/é.py", 9, 0o100750), "print()")
        zipped.writestr(dated("code/large", 8, 0o100600), large := b"x" * (5 << 20))
        zipped.writestr(dated("code/link", 0, 0o120777), "sub")
    with zipfile.ZipFile(packed) as zipped:
        blob_id = uploads._blob_id(zipped)
    wire.send(f"POST upload_v2?upload_id={blob_id}&chunk_index=0&total_chunks=1", data=packed.getvalue())
    task = json.dumps({"run": "work", "workdir": "/code", "file_mounts_mapping": {"/code": "/code"}})
    [job_id] = wire.call("POST jobs/launch", {"task": task, "file_mounts_blob_id": blob_id})["job_id"]
    digest, job = Job.objects.get(id=job_id).submission.uploads["/code"], tmp_path / "job"
    extract(store_of(digest), manifest.read(store_of(digest), digest), job, job)
    assert ((job / "link/é.py").read_text(), (job / "large").read_bytes()) == ("print()", large)
    older, newer = (job / "large").stat(), (job / "sub/é.py").stat()
    assert (older.st_mode & 0o777, newer.st_mode & 0o777) == (0o600, 0o750)
    assert older.st_mtime + 3000 < newer.st_mtime < time.time()


def test_a_path_that_is_a_link_stands_for_what_it_leads_to(wire):
    files = {"a/": None, "/a/data/": ("../real",), "a/data/rows": "1", "/a/one": ("data/rows",), "a/one": "1"}
    names = {}
    for place, digest in launch_with(wire, files, "/a", "/a/data", "/a/one").items():
        names[place] = [(entry.name, bool(entry.link)) for entry in manifest.read(store_of(digest), digest)]
    assert names == {"/a": [("data", True), ("one", True)], "/a/data": [("rows", False)], "/a/one": [(".", False)]}
    with pytest.raises(Failed, match="points outside the folder"):
        launch_with(wire, {"a/": None, "a/../../escape": "x"}, "/a")


def test_pieces_arrive_in_any_order(wire):
    blob_id, data = zip_of({"file": "content"})
    assert wire.send("GET upload_v2/blob", {"blob_id": blob_id}).json() == {"exists": False}
    pieces = {2: data[80:], 0: data[:40], 1: data[40:80]}
    route = f"POST upload_v2?upload_id={blob_id}&total_chunks=3&chunk_index="
    statuses = [wire.send(f"{route}{index}", data=piece).json()["status"] for index, piece in pieces.items()]
    assert statuses == ["uploading", "uploading", "completed"]


def test_a_bad_zip_is_refused_with_the_reason(wire, settings, monkeypatch):
    def refusal(blob_id, data, total=1):
        return wire.send(f"POST upload_v2?upload_id={blob_id}&chunk_index=0&total_chunks={total}", data=data).json()[
            "detail"
        ]

    settings.MAX_UNPACKED_UPLOAD_BYTES = 1000
    blob_id, data = zip_of({"file": "content"})
    assert "not a whole zip" in refusal(blob_id, data[:-30])
    assert "not a whole zip" in refusal(*zip_of({"file": "content"}, zipfile.ZIP_BZIP2))
    assert "does not match its id" in refusal("0" * 64, data)
    assert "may unpack to" in refusal(*zip_of({"file": "x" * 1001}))
    assert "when packed" in refusal(blob_id, data, total=10**6)
    monkeypatch.setattr(uploads, "MAX_INDEX_BYTES", 40)
    assert "entries" in refusal(blob_id, data)
    assert not list(settings.UPLOAD_DIR.glob("sky/*/*/whole"))


def test_requests_and_zips_that_nobody_has_used_for_a_day_are_deleted(wire, world, settings):
    def left_after(hours):
        list(prune.one_round(world.now + timedelta(hours=hours)))
        return Request.objects.count(), len(list(settings.UPLOAD_DIR.glob("sky/*")))

    wire.upload({"file": "content"})
    wire.start("POST api/cancel", {"request_ids": []})
    wire.start("POST jobs/wait", {"job_id": world.submit()})
    assert (left_after(23), left_after(25)) == ((2, 1), (1, 0))  # A wait stays until it is abandoned.


def test_a_removed_log_is_said_to_be_and_its_job_can_still_be_awaited(wire, world, running, settings):
    settings.KEEP = {"logs": (1, 0)}
    agent, job = running
    agent.end(output=b"hello")
    list(prune.one_round(world.now + timedelta(days=2)))
    assert b"log of job %d was removed" % job in wire.read(wire.send("POST jobs/logs", {"job_id": job}))
    with pytest.raises(Failed, match="was removed"):
        wire.call("POST jobs/download_logs", {"job_id": job})
    assert wire.call("POST jobs/wait", {"job_id": job}) == 0
