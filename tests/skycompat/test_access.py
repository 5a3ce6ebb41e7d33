"""Who may make each of the `sky` client's calls. A new call needs a row. The actors are as in tests/test_access.py."""

import base64
import json
import re
from itertools import product

import pytest
from django.conf import settings
from django.db import connection

from jobs.models import JobCost
from pools.models import Pool, Worker
from skyweb.skycompat import routes, signin
from tests.skycompat.wire import Failed, zip_of
from tests.support.access_cases import ACTORS, CHANGE, PASSWORD, PEOPLE, AccessSetup, rolled_back

OK, NO = 200, 404  # NO is any refusal except a 403. The client sees a ValueError or exit code 102.
# fmt: off
#               anonymous viewer outsider teammate owner admin worker job
ANYONE =        (OK,      OK,    OK,      OK,      OK,   OK,   OK,    OK)
SIGNED_IN =     (401,     OK,    OK,      OK,      OK,   OK,   401,   OK)
MEMBER =        (401,     403,   OK,      OK,      OK,   OK,   401,   OK)
SEES_LAB =      (401,     OK,    NO,      OK,      OK,   OK,   401,   OK)
FOLLOWS_LAB =   (401,     OK,    403,     OK,      OK,   OK,   401,   OK)
WORKS_IN_LAB =  (401,     403,   NO,      OK,      OK,   OK,   401,   OK)
OWNS =          (401,     403,   NO,      403,     OK,   OK,   401,   OK)
HAS_UPLOADED =  (401,     403,   NO,      NO,      OK,   NO,   401,   OK)
ASKED =         (401,     NO,    NO,      NO,      OK,   NO,   401,   NO)
ADMIN =         (401,     403,   403,     403,     403,  OK,   401,   403)
NOBODY =        (401,     403,   403,     403,     403,  403,  401,   403)
# fmt: on

FILES = {"code/": None, "code/hidden.py": "print()"}
BLOB = zip_of(FILES)[0]
WITH_FILES = "workdir: /code\nfile_mounts_mapping:\n  /code: /code\nrun: work"
APPLY = {"pool_name": "bench", "task": "service:\n  pool:\n    workers: 1\nresources:\n  infra: ssh/rack"}
IN_LAB = {"override_skypilot_config": {"active_workspace": "lab"}}
ROWS = [
    ("GET api/health", ANYONE),
    ("GET api/v1/auth/token", (NO,) * 8, {"code_verifier": "unapproved"}),
    ("GET api/get", ASKED, {"request_id": "{request}"}),
    ("GET api/stream", ASKED, {"request_id": "{request}"}),
    ("GET api/stream", NOBODY, {"log_path": "skyweb.sqlite3"}),
    ("GET api/status", SIGNED_IN, {"all_status": True, "request_ids": "{request}"}),
    ("POST api/cancel", SIGNED_IN, {"request_ids": ["{request}"]}),
    ("POST api/cancel", SIGNED_IN, {"user_id": "{owner}"}),
    ("POST api/cancel", ADMIN, {"user_id": None}),
    ("POST validate", SIGNED_IN, {"dag": "run: work"}),
    ("POST optimize", SIGNED_IN, {"dag": "run: work"}),
    ("GET upload_v2/blob", MEMBER, {"blob_id": BLOB, "user_hash": "{owner}"}),
    (f"POST upload_v2?upload_id={BLOB}&chunk_index=0&total_chunks=2", MEMBER, b"a piece"),
    ("POST jobs/launch", MEMBER, {"task": "run: work"}),
    ("POST jobs/launch", WORKS_IN_LAB, {"task": "run: work", **IN_LAB}),
    ("POST jobs/launch", WORKS_IN_LAB, {"task": "run: work", "pool": "bench"}),
    ("POST jobs/launch", HAS_UPLOADED, {"task": WITH_FILES, "file_mounts_blob_id": BLOB}),
    ("POST jobs/queue", SIGNED_IN, {"all_users": True}),
    ("POST jobs/queue/v2", SIGNED_IN, {"all_users": True}),
    ("POST jobs/queue/v2", SIGNED_IN, {"all_users": True, "job_ids": ["{job}"], "fields": ["user_yaml"]}),
    ("POST jobs/cancel", OWNS, {"job_ids": ["{job}"]}),
    ("POST jobs/cancel", (401, 403, NO, NO, OK, OK, 401, OK), {"name": "hidden"}),
    ("POST jobs/cancel", WORKS_IN_LAB, {"pool": "bench"}),
    ("POST jobs/cancel", ADMIN, {"all_users": True}),
    ("POST jobs/logs", SEES_LAB, {"job_id": "{ended}"}),
    ("POST jobs/logs", SEES_LAB, {"job_id": "{ended}", "controller": True}),
    ("POST jobs/logs", SEES_LAB, {"name": "hidden", "follow": False}),
    ("POST jobs/wait", SEES_LAB, {"job_id": "{ended}"}),
    ("POST jobs/download_logs", SEES_LAB, {"job_id": "{ended}"}),
    ("POST download", ASKED, {"folder_paths": ["{folder}"]}),
    ("POST jobs/pool_apply", OWNS, APPLY),
    ("POST jobs/pool_apply", OWNS, {"pool_name": "bench", "workers": 1}),
    ("POST jobs/pool_status", SIGNED_IN),
    ("POST jobs/pool_status", SIGNED_IN, {"pool_names": "bench"}),
    ("POST jobs/pool_logs", FOLLOWS_LAB, {"pool_name": "bench", "target": "replica", "worker_id": 1, "follow": False}),
    ("POST jobs/pool_logs", FOLLOWS_LAB, {"pool_name": "bench", "target": "controller", "follow": False}),
    ("POST jobs/pool_sync-down-logs", SEES_LAB, {"pool_name": "bench"}),
    ("POST jobs/pool_down", OWNS, {"pool_names": ["idle"]}),
    ("POST jobs/pool_down", OWNS, {"pool_names": ["idl*"]}),
    ("POST status", SIGNED_IN),
    ("POST serve/status", SIGNED_IN),
    ("GET workspaces", SIGNED_IN),
    ("GET enabled_clouds", SIGNED_IN, {"expand": True}),
    ("POST list_accelerators", SIGNED_IN),
    ("POST list_accelerator_counts", SIGNED_IN),
    ("GET volumes", SIGNED_IN),
    ("GET storage/ls", SIGNED_IN),
    ("POST cost_report", SIGNED_IN),
    ("POST launch", NOBODY),
]
VARYING = re.compile(r"[0-9a-f-]{36}")


@pytest.fixture
def access(wire, world, monkeypatch):
    monkeypatch.setattr("pools.infra.stock.refresh", lambda infra: None)  # It would log in to the hosts.
    return AccessSetup(world)


def create_lab(access, wire):
    access.create_lab()
    owner, token = access.callers["owner"], access.tokens["owner"]
    lab = Pool.objects.get(name="bench").workspace
    Pool.objects.create(name="idle", owner=owner.user, workspace=lab)
    Worker.objects.filter(name="rig").update(gpus=[{"index": 0, "name": "H100", "memory": 80}])
    JobCost.objects.create(job_id=access.names["ended"], cost=3)
    wire.upload(FILES, token=token)
    access.names["request"] = wire.start("POST jobs/download_logs", {"job_id": access.names["ended"]}, token=token)
    [access.names["folder"]] = wire.get(access.names["request"], token=token).values()
    access.names["owner"] = signin.user_id(owner.user.id)


def test_every_call_has_a_row():
    assert {line.partition("?")[0] for line, *_ in ROWS} >= {*routes.PUBLIC, *routes.DIRECT, *routes.DEFERRED}


@pytest.mark.slow
def test_each_call_admits_only_whom_its_row_names(access, wire):
    create_lab(access, wire)
    failures = []
    for (line, expected, *body), (column, actor) in product(ROWS, enumerate(ACTORS)):
        status, text, wrote = _send(access, wire, _bearer(access, actor), line, *body)
        if status != expected[column] or (status != OK and wrote):
            failures.append(f"{line} {body} as {actor}: {status}, not {expected[column]}: {text[:200]}")
    assert not failures, "\n".join(failures)


def test_a_password_and_the_clients_cookie_give_the_same_rights_and_a_browsers_session_none(access, wire):
    create_lab(access, wire)
    for actor in PEOPLE:
        basic = {"Authorization": "Basic " + base64.b64encode(f"{actor}:{PASSWORD}".encode()).decode()}
        cookie = {"Authorization": "", "Cookie": f"{signin.COOKIE}={access.tokens[actor]}"}
        for headers in (basic, cookie):
            status, *_ = _send(access, wire, headers, "POST jobs/cancel", {"job_ids": ["{job}"]})
            assert status == OWNS[ACTORS.index(actor)]
    session = {"Authorization": "", "Cookie": f"{settings.SESSION_COOKIE_NAME}={access.cookies['admin']}"}
    for line, expected, *body in ROWS:
        assert _send(access, wire, session, line, *body)[0] == expected[0], line


def test_an_outsider_gets_the_same_answers_whether_or_not_the_lab_exists(access, wire, monkeypatch):
    def answers():
        return [
            (line, status, VARYING.sub("", text))
            for line, expected, *body in ROWS
            if expected != MEMBER and body != [APPLY]  # Pool names are unique across workspaces.
            for status, text, _ in [_send(access, wire, _bearer(access, "outsider"), line, *body)]
        ]

    monkeypatch.setattr("django.utils.timezone.now", lambda now=access.world.now: now)
    with rolled_back():
        create_lab(access, wire)
        with_lab = answers()
    for one, other in zip(with_lab, answers(), strict=True):
        assert one == other


@pytest.mark.slow
def test_no_odd_value_in_any_field_gets_a_server_error(access, wire):
    create_lab(access, wire)
    for line, _, *body in ROWS:
        fields = body[0] if body and isinstance(body[0], dict) else {}
        for name, odd in product(fields, ["\x00", 10**30, [[]], "x" * 300]):
            if not (name == "follow" or (line.startswith("GET") and odd == [[]])):
                assert _send(access, wire, _bearer(access, "admin"), line, fields | {name: odd})[0] < 500, (line, name)


def _bearer(access, actor):
    return {"Authorization": f"Bearer {access.tokens[actor]}" if actor in access.tokens else ""}


def _send(access, wire, headers, line, body=None):
    """Sends a call, fetches its outcome, and rolls it back. Returns the status, the text, and whether it wrote."""
    statements, sent = [], {"data": body} if isinstance(body, bytes) else {"body": access.fill_in_names(body)}
    with rolled_back(), connection.execute_wrapper(lambda run, sql, *rest: statements.append(sql) or run(sql, *rest)):
        reply = wire.send(line, headers=headers, **sent)
        status, text = reply.status_code, wire.read(reply).decode(errors="replace")
        if request_id := reply.get("X-Skypilot-Request-ID"):
            try:
                value = wire.get(request_id, headers=headers)
                status, text = NO if value == 102 else OK, text + json.dumps(value)
            except Failed as error:
                status, text = 403 if str(error).startswith("PermissionDenied") else NO, str(error)
    return status, text, any(map(CHANGE.match, statements))
