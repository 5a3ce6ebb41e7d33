"""Who may use each route. A new route needs a row in ROWS. support/access_cases.py creates the users and objects."""

import re
import shutil
from collections import defaultdict
from itertools import product
from unittest.mock import AsyncMock, Mock
from urllib.parse import quote

import pytest
from asgiref.sync import sync_to_async
from django.contrib import admin
from django.urls import get_resolver, resolve

from jobs import sockets
from jobs.actions.submit import Launch, submit
from jobs.agents import consumer
from jobs.agents.admission import admit_agents
from jobs.logs import consumer as log_consumer
from jobs.routing.limits import RANGES
from skyweb.api import api
from tests.support.access_cases import ACTORS, PASSWORD, PEOPLE, AccessSetup, methods_of, rolled_back, routes_under

OK = 200  # Or any other success.
# The expected status for each actor. Pages accept no tokens, so there `worker` and `job` count as anonymous.
# fmt: off
#                anonymous viewer outsider teammate owner admin worker job
ANYONE =         (OK,      OK,    OK,      OK,      OK,   OK,   OK,    OK)
SIGNED_IN =      (401,     OK,    OK,      OK,      OK,   OK,   401,   OK)
PERSON =         (401,     OK,    OK,      OK,      OK,   OK,   401,   403)
MEMBER =         (401,     403,   OK,      OK,      OK,   OK,   401,   OK)
SEES_LAB =       (401,     OK,    404,     OK,      OK,   OK,   401,   OK)
WORKS_IN_LAB =   (401,     403,   404,     OK,      OK,   OK,   401,   OK)
OWNS =           (401,     403,   404,     403,     OK,   OK,   401,   OK)
OWNS_IN_PERSON = (401,     403,   404,     403,     OK,   OK,   401,   403)
OWNS_TOKEN =     (401,     404,   404,     404,     OK,   OK,   401,   403)
IS_OWNER =       (401,     403,   403,     403,     OK,   OK,   401,   OK)
OWNS_ACCOUNT =   (401,     403,   403,     403,     OK,   OK,   401,   403)
ADMIN =          (401,     403,   403,     403,     403,  OK,   401,   403)
ADMIN_OF_LAB =   (401,     403,   404,     403,     403,  OK,   401,   403)
CONSOLE =        (401,     401,   401,     401,     401,  OK,   401,   401)
WORKER =         (401,     401,   401,     401,     401,  401,  OK,    401)
LOG_SOCKET =     (403,     OK,    403,     OK,      OK,   OK,   403,   OK)
AGENT_SOCKET =   (403,     403,   403,     403,     403,  403,  OK,    403)
# Pool names are unique across workspaces, so an outsider can learn that one is taken.
NAME_IS_TAKEN =  (401,     403,   409,     403,     OK,   OK,   401,   OK)
# fmt: on

POOL_FILE = "pool:\n  workers: 1\nresources:\n  infra: ssh/rack\nsetup: prepare"
NEW_PASSWORD = "another long phrase"
USER_FORM = {"form": "edit", "initial-email": "", "initial-role": "user", "initial-is_active": "True"}
LIMIT_FORM = {"form": "limit"} | {f"initial-{name}": "" for name in RANGES}
DESTINATION_FORM = {"form": "destination", "initial-url": "", "initial-secret": "", "initial-workspace": ""}
SCHEDULE_FIELDS = {"cron": "0 0 * * *", "time_zone": "UTC", "overlap": "skip", "missed": "once"} | dict.fromkeys(
    ("yaml", "envs", "secrets", "name", "num_jobs", "pool", "workspace", "no_cache"), ""
)
SCHEDULE_FORM = {"form": "schedule", **SCHEDULE_FIELDS} | {f"initial-{k}": v for k, v in SCHEDULE_FIELDS.items()}
WORKSPACE_FORM = {"form": "edit", "initial-private": "True", "initial-members": "", "initial-allowed_infra": "any"}
POOL_EDIT = {"form": "file", "yaml": POOL_FILE, "mode": "rolling"}
POOL_EDIT |= {f"initial-{name}": "" for name in ("yaml", "mode", "envs", "secrets")}
INFRA_EDIT = {"form": "options", "hosts": "127.0.0.1"}
INFRA_EDIT |= {f"initial-{name}": "" for name in ("hosts", "user", "identity_file", "port", "ssh_config", "allow_http")}

ROWS = [
    ("GET /api/v1/health", ANYONE),
    ("GET /api/v1/docs", ANYONE),
    ("GET /api/v1/openapi.json", ANYONE),
    ("GET /api/v1/", (404,) * 8),
    ("POST /api/v1/login", ANYONE, {"username": "bystander", "password": PASSWORD}),
    ("POST /api/v1/logout", PERSON),
    ("POST /api/v1/login-links", PERSON),
    ("GET /api/v1/plugins", SIGNED_IN),
    ("GET /api/v1/log-stores", ADMIN),
    ("GET /plugins/", ADMIN),
    ("GET /open/?link=/api/v1/me", SIGNED_IN),
    ("GET /api/v1/jobs", SIGNED_IN),
    ("GET /api/v1/jobs?search=hidden", SIGNED_IN),
    ("GET /api/v1/jobs?search={job}", SIGNED_IN),
    ("GET /api/v1/jobs?workspace=lab&pool=bench&user=owner&array={array}&group_arrays=true", SIGNED_IN),
    ("POST /api/v1/jobs", MEMBER, {"yaml": "run: work"}),
    ("POST /api/v1/jobs", WORKS_IN_LAB, {"yaml": "run: work", "workspace": "lab"}),
    ("POST /api/v1/jobs", WORKS_IN_LAB, {"yaml": "run: work", "pool": "bench"}),
    ("POST /api/v1/jobs", (401, 403, 400, OK, OK, OK, 401, OK), {"yaml": "run: work", "after": ["{job}"]}),
    ("POST /api/v1/jobs/cancel", OWNS, {"job_ids": ["{job}"]}),
    ("POST /api/v1/jobs/cancel", OWNS, {"job_ids": ["{array}"]}),
    ("POST /api/v1/jobs/cancel", (401, 403, 404, 404, OK, OK, 401, OK), {"name": "hidden"}),
    ("POST /api/v1/jobs/cancel", ADMIN, {"all_users": True}),
    ("POST /api/v1/jobs/cancel", IS_OWNER, {"user": "owner", "dry_run": True}),
    ("POST /api/v1/jobs/hold", (401, 403, 404, 404, OK, OK, 401, OK), {"array": "{array}"}),
    ("POST /api/v1/jobs/retry", OWNS, {"job_ids": ["{ended}"]}),
    ("POST /api/v1/jobs/priority", OWNS, {"job_ids": ["{array}"], "priority": 5}),
    ("POST /api/v1/jobs/hold", OWNS, {"job_ids": ["{array}"]}),
    ("POST /api/v1/jobs/release", OWNS, {"job_ids": ["{array}"]}),
    ("GET /api/v1/jobs/{job}/why", SEES_LAB),
    ("GET /api/v1/limits", SIGNED_IN),
    ("PATCH /api/v1/limits", ADMIN, {"workspace": "lab", "max_gpus": 4}),
    ("PUT /api/v1/pools/bench/preemption", OWNS, {"enabled": True}),
    ("POST /api/v1/jobs/wait", SEES_LAB, {"job_ids": ["{job}"], "timeout": 0}),
    ("GET /api/v1/jobs/{job}", SEES_LAB),
    ("GET /api/v1/arrays/{array}", SEES_LAB),
    ("GET /api/v1/jobs/{job}/events", SEES_LAB),
    ("GET /api/v1/jobs/{ended}/logs", SEES_LAB),
    ("GET /api/v1/jobs/{ended}/logs/range", SEES_LAB),
    ("GET /api/v1/jobs/{ended}/logs/search?text=output", SEES_LAB),
    ("GET /api/v1/uploads/{digest}", SIGNED_IN),
    ("PUT /api/v1/uploads/{unused}", MEMBER, "a part"),
    ("POST /api/v1/uploads/{digest}", (401, 403, 409, 409, OK, 409, 401, OK)),
    ("POST /api/v1/uploads/chunks/missing", MEMBER, "x" * 32),
    ("PUT /api/v1/uploads/chunks", MEMBER, ""),
    ("POST /api/v1/uploads/snapshots/{unused}", (401, 403, 409, 409, 409, 409, 401, 409)),
    ("GET /api/v1/agent/uploads/{digest}", WORKER),
    ("POST /api/v1/agent/uploads/{digest}/chunks/read", WORKER, ""),
    ("POST /api/v1/agent/uploads/{digest}/chunks/check", WORKER, ""),
    ("POST /api/v1/agent/commits/{allocation}/{commit}", WORKER),
    ("GET /api/v1/jobs/{job}/outputs", SEES_LAB),
    ("DELETE /api/v1/jobs/{ended}/outputs", OWNS),
    ("GET /api/v1/jobs/{job}/outputs.tar", SEES_LAB),
    ("GET /api/v1/jobs/{job}/outputs/file?path=hidden", SEES_LAB),
    ("GET /api/v1/jobs/{array}/outputs/members", SEES_LAB),
    ("GET /api/v1/jobs/{job}/snapshots", SEES_LAB),
    ("POST /api/v1/jobs/{job}/outputs/{output}/chunks/read", SEES_LAB, ""),
    ("GET /api/v1/agent/outputs/{allocation}", WORKER),
    ("POST /api/v1/agent/outputs/{allocation}", WORKER, {"digest": "{output}", "kind": "settled"}),
    ("POST /api/v1/agent/outputs/{allocation}/round", (*WORKER[:6], 400, 401)),  # The lab's task has one node.
    ("POST /api/v1/agent/outputs/{allocation}/status", WORKER, {"error": "why"}),
    ("POST /api/v1/agent/outputs/{allocation}/chunks/missing", WORKER, ""),
    ("PUT /api/v1/agent/outputs/{allocation}/chunks", WORKER, ""),
    ("POST /api/v1/agent/outputs/{allocation}/chunks/read", WORKER, ""),
    ("GET /api/v1/volumes", SIGNED_IN),
    ("POST /api/v1/volumes", WORKS_IN_LAB, {"name": "new", "workspace": "lab"}),
    ("POST /api/v1/volumes", ADMIN, {"name": "new", "path": "/mnt"}),
    ("GET /api/v1/volumes/hidden/losses", OWNS),
    ("DELETE /api/v1/volumes/hidden", OWNS),
    ("GET /api/v1/storage", SIGNED_IN),
    ("GET /api/v1/storage/hidden/losses", OWNS),
    ("DELETE /api/v1/storage/hidden?purge=true", OWNS),
    ("GET /api/v1/pools", SIGNED_IN),
    ("POST /api/v1/pools", WORKS_IN_LAB, {"name": "new", "workspace": "lab"}),
    ("GET /api/v1/pools/bench", SEES_LAB),
    ("PUT /api/v1/pools/bench", NAME_IS_TAKEN, {"yaml": POOL_FILE}),
    ("PUT /api/v1/pools/bench", OWNS, {"workers": 1}),
    ("POST /api/v1/pools/bench/rollback", OWNS),
    ("GET /api/v1/pools/bench/losses", OWNS),
    ("GET /api/v1/pools/bench/workers/rig/losses", OWNS),
    ("DELETE /api/v1/pools/bench?force=true", OWNS),
    ("PUT /api/v1/pools/bench/shared-paths", ADMIN_OF_LAB, {"paths": ["/tmp/data"]}),
    ("PUT /api/v1/pools/bench/health-check", OWNS, {"script": "true"}),
    ("GET /api/v1/pools/bench/events", SEES_LAB),
    ("GET /api/v1/pools/bench/tokens", OWNS),
    ("POST /api/v1/pools/bench/tokens", OWNS_IN_PERSON),
    ("DELETE /api/v1/pools/bench/tokens/{join_token}", OWNS),
    ("GET /api/v1/pools/bench/workers/rig/logs", SEES_LAB),
    ("GET /api/v1/drain", ADMIN),
    ("POST /api/v1/drain", ADMIN),
    ("POST /api/v1/undrain", ADMIN),
    ("GET /api/v1/pools/bench/drain", SEES_LAB),
    ("POST /api/v1/pools/bench/drain", OWNS, {"reason": "new disks"}),
    ("POST /api/v1/pools/bench/undrain", OWNS),
    ("GET /api/v1/pools/bench/workers/rig/drain", SEES_LAB),
    ("POST /api/v1/pools/bench/workers/rig/drain", OWNS),
    ("POST /api/v1/pools/bench/workers/rig/undrain", OWNS),
    ("DELETE /api/v1/pools/bench/workers/rig", OWNS),
    ("GET /api/v1/infra", SIGNED_IN),
    ("POST /api/v1/infra", ADMIN, {"yaml": "new:\n  hosts: [127.0.0.1]"}),
    ("PUT /api/v1/infra/new", ADMIN, {"kind": "ssh", "options": {"hosts": ["127.0.0.1"]}}),
    ("POST /api/v1/infra/local/check", ADMIN),
    ("DELETE /api/v1/infra/idle", ADMIN),
    ("DELETE /api/v1/foreign-machines/skyweb-0-1", ADMIN),
    ("GET /api/v1/infra-kinds", SIGNED_IN),
    ("GET /api/v1/gpus", SIGNED_IN),
    ("PUT /api/v1/pools/default/stands-for", ADMIN, {"names": ["gcp"]}),
    ("POST /api/v1/jobs/dry-run", WORKS_IN_LAB, {"yaml": "run: work", "pool": "bench"}),
    ("GET /api/v1/usage?by=user,workspace,pool", SIGNED_IN),
    ("GET /api/v1/usage.csv?workspace=lab&pool=bench&user=owner", SIGNED_IN),
    ("GET /api/v1/prices", SIGNED_IN),
    ("POST /api/v1/prices", ADMIN, {"pool": "bench", "hourly": 2}),
    ("GET /api/v1/me", SIGNED_IN),
    ("PUT /api/v1/me/password", PERSON, {"old_password": PASSWORD, "password": NEW_PASSWORD}),
    ("GET /api/v1/users", ADMIN),
    ("POST /api/v1/users", ADMIN, {"username": "new"}),
    ("GET /api/v1/users.csv", ADMIN),
    ("POST /api/v1/users.csv", ADMIN, "username\nnew\n"),
    ("GET /api/v1/users/owner", IS_OWNER),
    ("PATCH /api/v1/users/owner", OWNS_ACCOUNT, {"email": "owner@team.test"}),
    ("PATCH /api/v1/users/owner", ADMIN, {"role": "admin"}),
    ("DELETE /api/v1/users/owner", ADMIN),
    ("PUT /api/v1/users/owner/password", ADMIN, {"password": NEW_PASSWORD}),
    ("DELETE /api/v1/users/owner/lockouts", ADMIN),
    ("GET /api/v1/workspaces", SIGNED_IN),
    ("POST /api/v1/workspaces", ADMIN, {"name": "new"}),
    ("GET /api/v1/workspaces/lab", SEES_LAB),
    ("PATCH /api/v1/workspaces/lab", ADMIN, {"private": False}),
    ("DELETE /api/v1/workspaces/spare", ADMIN),
    ("PUT /api/v1/workspaces/lab/members/outsider", ADMIN),
    ("DELETE /api/v1/workspaces/lab/members/owner", ADMIN),
    ("GET /api/v1/tokens", PERSON),
    ("GET /api/v1/tokens?all_users=true", ADMIN),
    ("POST /api/v1/tokens", OWNS_ACCOUNT, {"name": "new", "user": "owner"}),
    ("POST /api/v1/tokens/{token}/rotate", OWNS_TOKEN),
    ("DELETE /api/v1/tokens/{token}", OWNS_TOKEN),
    ("GET /api/v1/secrets", SIGNED_IN),
    ("PUT /api/v1/secrets/LAB_KEY", OWNS_IN_PERSON, {"value": "new", "workspace": "lab"}),
    ("PUT /api/v1/secrets/global.KEY", ADMIN, {"value": "new"}),
    ("DELETE /api/v1/secrets/LAB_KEY?workspace=lab", OWNS_IN_PERSON),
    ("GET /api/v1/schedules", SIGNED_IN),
    ("POST /api/v1/schedules", (*WORKS_IN_LAB[:7], 403), {"yaml": "run: work", "cron": "@daily", "pool": "bench"}),
    ("GET /api/v1/schedules/{schedule}", SEES_LAB),
    ("PATCH /api/v1/schedules/{schedule}", OWNS, {"paused": True}),
    ("PATCH /api/v1/schedules/{schedule}", OWNS_IN_PERSON, {"paused": False}),
    ("PATCH /api/v1/schedules/{schedule}", OWNS_IN_PERSON, {"cron": "@hourly", "name": "renamed"}),
    ("GET /api/v1/schedules/{schedule}/losses", OWNS),
    ("DELETE /api/v1/schedules/{schedule}", OWNS),
    ("GET /api/v1/destinations", SIGNED_IN),
    ("PUT /api/v1/destinations/hidden", ADMIN, {"url": "http://127.0.0.1/", "secret": "s" * 16}),
    ("POST /api/v1/destinations/hidden/test", ADMIN),
    ("GET /api/v1/destinations/hidden/losses", ADMIN),
    ("DELETE /api/v1/destinations/hidden", ADMIN),
    ("GET /api/v1/audit", ADMIN),
    # The `sky` client's calls have a table of their own, in skycompat/test_access.py.
    ("GET /sky/api/health", ANYONE),
    (f"POST /sky/auth/authorize?code_challenge={'a' * 43}", SIGNED_IN),
    ("GET /sky/dashboard", SIGNED_IN),
    ("GET /sky/dashboard/jobs?property=pool&value=bench", SIGNED_IN),
    ("GET /sky/dashboard/jobs/{job}", SIGNED_IN),
    # Sockets
    ("SOCKET /ws/jobs/{job}/logs", LOG_SOCKET),
    ("SOCKET /ws/agent", AGENT_SOCKET),
    # Pages
    ("GET /metrics", SIGNED_IN),
    ("GET /agent.pyz", ANYONE),
    ("GET /static/skyweb/skyweb.css", ANYONE),
    ("GET /login/", ANYONE),
    ("POST /login/", ANYONE, {"username": "bystander", "password": PASSWORD}),
    ("GET {link}", ANYONE),
    ("POST /login/cli/{unused}/", SIGNED_IN),
    ("POST /logout/", ANYONE),
    ("GET /admin/", CONSOLE),
    ("GET /admin/login/", ADMIN),
    ("POST /admin/logout/", ANYONE),
    ("GET /admin/password_change/", SIGNED_IN),
    ("GET /", SIGNED_IN),
    ("GET /jobs/", SIGNED_IN),
    ("GET /jobs/?search=hidden&workspace=lab&pool=bench&user=owner", SIGNED_IN),
    ("GET /jobs/?array={array}", SEES_LAB),
    ("GET /jobs/{array}/", SIGNED_IN),
    ("GET /jobs/{job}/", SEES_LAB),
    ("POST /jobs/cancel/", OWNS, {"job": "{job}"}),
    ("POST /jobs/retry/", OWNS, {"job": "{ended}"}),
    ("POST /jobs/priority/", OWNS, {"job": "{array}", "priority": "5"}),
    ("POST /jobs/hold/", OWNS, {"job": "{array}"}),
    ("POST /jobs/release/", OWNS, {"job": "{array}"}),
    ("GET /limits/", SIGNED_IN),
    ("POST /limits/?for=each+user", ADMIN, LIMIT_FORM | {"max_gpus": "4"}),
    ("POST /pools/bench/shared-paths/", ADMIN_OF_LAB, {"form": "share", "paths": "/tmp/data", "initial-paths": ""}),
    ("POST /pools/bench/preemption/", OWNS, {"preemption": "on"}),
    ("GET /jobs/{ended}/retry/", OWNS),
    ("POST /jobs/{ended}/retry/", OWNS, {"start": "fresh"}),
    ("GET /jobs/{ended}/rerun/", OWNS),
    ("POST /jobs/{ended}/rerun/", OWNS, {"yaml": "run: again"}),
    ("GET /schedules/", SIGNED_IN),
    ("GET /schedules/new/", MEMBER),
    (
        "POST /schedules/new/",
        (401, 403, 403, OK, OK, OK),
        {"yaml": "run: a", "pool": "bench", "cron": "@daily", "time_zone": "UTC", "overlap": "skip", "missed": "once"},
    ),
    ("GET /schedules/{schedule}/", SEES_LAB),
    ("GET /schedules/{schedule}/edit/", OWNS),
    ("POST /schedules/{schedule}/edit/", OWNS, SCHEDULE_FORM | {"cron": "@hourly"}),
    ("POST /schedules/{schedule}/pause/", OWNS),
    ("POST /schedules/{schedule}/resume/", OWNS),
    ("POST /schedules/{schedule}/delete/", OWNS),
    ("GET /destinations/", SIGNED_IN),
    (
        "POST /destinations/",
        ADMIN,
        {"form": "destination", "name": "new", "url": "http://127.0.0.1/", "secret": "s" * 16},
    ),
    ("GET /destinations/hidden/edit/", ADMIN),
    ("POST /destinations/hidden/edit/", ADMIN, DESTINATION_FORM | {"secret": "t" * 16}),
    ("POST /destinations/hidden/test/", ADMIN),
    ("POST /destinations/hidden/delete/", ADMIN),
    ("GET /launch/", MEMBER),
    ("POST /launch/", (401, 403, 403, OK, OK, OK), {"yaml": "run: work", "pool": "bench"}),
    ("POST /read-file/", (401, 400, 400, 400, 400, 400)),
    ("GET /pools/", SIGNED_IN),
    ("POST /pools/_create/", WORKS_IN_LAB, {"form": "create", "name": "new", "workspace": "lab"}),
    ("GET /pools/_apply/", MEMBER),
    ("GET /pools/bench/", SEES_LAB),
    ("GET /pools/bench/events/", SEES_LAB),
    ("GET /pools/bench/workers/rig/events/", SEES_LAB),
    ("POST /pools/bench/edit/", OWNS, POOL_EDIT),
    ("POST /pools/bench/resize/", OWNS, {"form": "resize", "workers": 1, "initial-workers": 7}),
    ("POST /pools/bench/rollback/", OWNS, {"to": 1}),
    ("POST /pools/bench/down/", OWNS),
    ("GET /pools/bench/join/", OWNS),
    ("POST /pools/bench/join/", OWNS),
    ("POST /pools/bench/tokens/{join_token}/revoke/", OWNS),
    ("GET /pools/bench/workers/rig/", SEES_LAB),
    ("POST /pools/_drain/", ADMIN, {"form": "drain"}),
    ("POST /pools/_undrain/", ADMIN),
    ("POST /pools/bench/drain/", OWNS, {"form": "drain", "reason": "new disks", "at": "+2h"}),
    ("POST /pools/bench/undrain/", OWNS),
    ("POST /pools/bench/workers/rig/drain/", OWNS, {"form": "drain"}),
    ("POST /pools/bench/workers/rig/undrain/", OWNS),
    ("POST /pools/bench/workers/rig/remove/", OWNS),
    ("GET /usage/", SIGNED_IN),
    ("GET /usage/price/?pool=bench", ADMIN),
    (
        "POST /usage/price/?pool=bench",
        ADMIN,
        {"form": "price", "hourly": 2, "initial-hourly": "", "initial-per_gpu": "False"},
    ),
    ("GET /volumes/", SIGNED_IN),
    ("POST /volumes/", (401, 403, 403, OK, OK, OK), {"form": "volume", "name": "new", "workspace": "lab"}),
    ("POST /volumes/hidden/delete/", OWNS),
    ("GET /jobs/{job}/outputs/", SEES_LAB),
    ("POST /jobs/{ended}/outputs/delete/", OWNS),
    ("POST /storage/hidden/delete/", OWNS),
    ("GET /account/", SIGNED_IN),
    ("GET /users/", ADMIN),
    ("POST /users/", ADMIN, {"form": "user", "username": "new", "role": "admin"}),
    ("GET /users/owner/", ADMIN),
    ("POST /users/owner/", ADMIN, USER_FORM | {"role": "admin", "is_active": "on"}),
    ("POST /users/owner/remove/", ADMIN),
    ("POST /users/owner/unlock/", ADMIN),
    ("GET /workspaces/", SIGNED_IN),
    ("GET /infra/", SIGNED_IN),
    ("GET /infra/_add/ssh/", ADMIN),
    ("POST /infra/_add/ssh/", ADMIN, {"form": "add-ssh", "name": "new", "hosts": "127.0.0.1"}),
    ("GET /infra/idle/edit/", ADMIN),
    ("POST /infra/idle/edit/", ADMIN, INFRA_EDIT),
    ("POST /infra/local/check/", ADMIN),
    ("POST /infra/idle/remove/", ADMIN),
    ("POST /infra/_foreign/skyweb-0-1/remove/", ADMIN),
    ("POST /infra/_map/", ADMIN, {"form": "map", "pool": "default", "names": "gcp", "initial-names": ""}),
    ("POST /workspaces/", ADMIN, {"form": "workspace", "name": "new", "allowed_infra": "any"}),
    ("GET /workspaces/lab/", SEES_LAB),
    ("POST /workspaces/lab/", (401, 403, 404, 403, 403, OK), WORKSPACE_FORM | {"allowed_infra": "any"}),
    ("POST /workspaces/spare/delete/", ADMIN),
    ("GET /tokens/", SIGNED_IN),
    ("POST /tokens/{token}/rotate/", OWNS_TOKEN),
    ("POST /tokens/{token}/revoke/", OWNS_TOKEN),
    ("GET /secrets/", SIGNED_IN),
    ("POST /secrets/", ADMIN, {"form": "secret", "name": "KEY", "place": "global", "value": "new"}),
    ("POST /secrets/LAB_KEY/delete/", OWNS_IN_PERSON, {"workspace": "lab"}),
    ("GET /settings/", ADMIN),
]
PAGE_PARAMETERS = {
    "/jobs/": ["status", "cursor", "label"],
    "/jobs/{job}/": ["log"],
    "/launch/": ["example"],
    "/login/": ["next"],
    "/usage/": ["by", "since", "until", "label", "time_zone", "page"],
    "/usage/price/": ["pool"],
    "/jobs/{job}/outputs/": ["snapshot", "folder", "search", "page"],
}
RANDOM = re.compile(r"[0-9A-Za-z]{32,}")  # CSRF tokens and idempotency keys.


@pytest.fixture
def access(world, settings, tmp_path, monkeypatch):
    async def on_the_tests_thread(threads, function, *arguments):
        return await sync_to_async(function)(*arguments)

    async def admit(hello):
        return (await on_the_tests_thread(None, admit_agents, [hello], world.now))[0]

    settings.UPLOAD_DIR = tmp_path
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    for module in (log_consumer, consumer):
        monkeypatch.setattr(module, "on_thread", on_the_tests_thread)
    monkeypatch.setattr(consumer, "hub", lambda: Mock(admit=admit))
    monkeypatch.setattr("pools.providers.local.require_local_server", Mock())  # It would connect to port 8000.
    monkeypatch.setattr(log_consumer.LogConsumer, "_send_frames", AsyncMock())
    return AccessSetup(world)


def test_every_route_has_a_row():
    covered = set()
    for line, *_ in ROWS:
        method, path = line.partition("?")[0].split()
        path = path.format_map(defaultdict(lambda: 1, link="/login/link/x/", array="A1", unused="0" * 64))
        if method == "SOCKET":
            covered.add(next(str(one.pattern) for one in sockets.urlpatterns if one.pattern.match(path[1:])))
        else:
            route = resolve(path).route
            covered |= {route, f"{method} {route}"}
    operations = {f"{method} api/v1/{route.pattern}" for route in api.urls[0] for method in methods_of(route.callback)}
    others = {route for route, console in routes_under(get_resolver()) if not console}
    assert len(operations) > 50
    assert (operations | others | {str(one.pattern) for one in sockets.urlpatterns}) - covered == set()


@pytest.mark.slow
@pytest.mark.both_databases
def test_each_route_admits_only_whom_its_row_names(access):
    access.create_lab()
    failures = []
    for line, expected, *body in ROWS:
        method, path = line.split()
        for actor, by_cookie, wanted in _credentials_to_try(method, path, expected):
            response = _send(access, actor, by_cookie, line, *body)
            status = OK if response.status < 400 else response.status
            # A form that is shown again, with nothing saved, has been refused.
            is_form = method == "POST" and not path.startswith("/api/")
            if is_form and response.status == OK and not response.wrote and 'id="confirm"' not in response.text:
                status = 403
            if status != wanted or (wanted != OK and response.wrote):
                failures.append(
                    f"{line} as {actor}{' by cookie' * by_cookie}: {status}, not {wanted}: {response.text[:200]}"
                )
    assert not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.both_databases
def test_an_outsider_gets_the_same_answers_whether_or_not_the_lab_exists(access, monkeypatch):
    def responses():
        return [
            (line, response.status, RANDOM.sub("", response.text))
            for line, expected, *body in ROWS
            if (line.startswith("GET") or expected[2] != OK) and expected is not NAME_IS_TAKEN
            for response in [_send(access, "outsider", True, line, *body)]
        ]

    # Freeze the time. Creating the lab advances the clock, and pages that show an age would then differ.
    monkeypatch.setattr("django.utils.timezone.now", lambda now=access.world.now: now)
    usage = shutil.disk_usage("/")
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)  # `/metrics` shows the free space.
    with rolled_back():
        access.create_lab()
        with_lab = responses()
    for one, other in zip(with_lab, responses(), strict=True):
        assert one == other


def test_a_shared_worker_does_not_name_a_private_job(access):
    access.create_lab()
    running = submit(access.callers["owner"], Launch("run: work", workspace="lab")).job_ids[0]
    submit(access.callers["owner"], Launch("run: work", pool="default", workspace="lab"))  # Waits for the whole worker.
    access.world.settle()
    for path in ("/api/v1/pools/default", "/pools/default/", "/pools/default/workers/shared/"):
        named = re.compile(rf'"used_by": \[[^]]*\b{running}\b|/jobs/{running}/|reserved for job|"held_for": \d')
        assert named.search(access.request("teammate", True, "GET", path).text)
        assert not named.search(access.request("outsider", True, "GET", path).text)


def test_every_page_of_the_admin_console_refuses_non_admins(access):
    paths = [re.sub(r"<[^>]+>", "1", f"/{route}") for route, console in routes_under(get_resolver()) if console]
    paths = [path for path in paths if "(?P" not in path and resolve(path).namespace == admin.site.name]
    assert len(paths) > 20
    for path in paths:
        assert {access.request("owner", True, method, path).status for method in ("GET", "POST")} == {401}, path


@pytest.mark.slow
def test_no_odd_value_in_an_address_or_a_form_gets_a_server_error(access):
    """Schemathesis fuzzes only the API. This tries a few awkward values in every parameter of every row."""
    access.create_lab()
    failures = []
    for (line, _, *body), odd in product(ROWS, ["\x00", "9" * 30, "²", "..", "x" * 300]):
        method, path = line.split()
        form = body[0] if body and isinstance(body[0], dict) else {}
        parts = list(re.finditer(r"{\w+}|(?<=[/=])(bench|rig|lab|owner|hidden|LAB_KEY|skyweb)\b", path))
        variants = [(path[: part.start()] + quote(odd) + path[part.end() :], form) for part in parts]
        variants += [(path, form | {name: odd}) for name in form]
        if method == "GET" and not path.startswith("/api/"):
            variants += [
                (f"{path.partition('?')[0]}?{name}={quote(odd)}", form) for name in PAGE_PARAMETERS.get(path, ())
            ]
        for address, fields in variants if method != "SOCKET" else ():
            if access.request("admin", True, method, address, fields).status >= 500:
                failures.append(f"{method} {address[:80]} {fields!r:.80}")
    assert not failures, "\n".join(failures)


def _send(access, actor, by_cookie, line, body=None):
    method, path = line.split()
    if method == "SOCKET":
        return access.open_socket(actor, by_cookie, path)
    return access.request(actor, by_cookie, method, path, body)


def _credentials_to_try(method, path, expected):
    """Yields (actor, by_cookie, expected status). People use a cookie, and also a token if the route accepts one."""
    takes_tokens = method == "SOCKET" or path.startswith(("/api/", "/metrics"))
    for column, actor in enumerate(ACTORS):
        if actor in PEOPLE:
            yield actor, True, 401 if path == "/api/v1/logout" else expected[column]
        if takes_tokens or actor not in PEOPLE:
            yield actor, False, expected[column if takes_tokens else 0]
