"""The users and objects of the access tests, and a way to send one request as any actor and roll it back."""

import inspect
import io
import json
import re
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from gzip import compress
from hashlib import sha256

import pytest
from asgiref.sync import async_to_sync
from channels.routing import URLRouter
from django.conf import settings
from django.contrib import admin
from django.db import connection, transaction
from django.test import Client
from django.urls import URLResolver

from jobs.actions.submit import Launch, submit
from jobs.models.storage import Storage
from jobs.notifications.actions import set_destination
from jobs.queue.actions import set_held
from jobs.schedules.actions import Timing, create_schedule
from jobs.sockets import urlpatterns as socket_routes
from jobs.storage import uploads
from pools.actions import create_join_token, create_pool
from pools.apply import apply_pool
from pools.infra.actions import save_infra
from pools.models import ForeignMachine, Pool
from pools.volumes.actions import NewVolume, create_volume
from skyweb import protocol
from tests.support.outputs import save
from tests.support.pages import agree
from users.models import Role
from users.secrets.actions import set_secret
from users.signin.links import create_sign_in_link
from users.tokens.actions import create_token
from users.tokens.issue import issue_token, new_secret
from users.workspaces.actions import create_workspace

PEOPLE = ("viewer", "outsider", "teammate", "owner", "admin")
ACTORS = ("anonymous", *PEOPLE, "worker", "job")
PASSWORD = "correct horse"
CHANGE = re.compile(r'(INSERT (OR IGNORE )?INTO|UPDATE|DELETE FROM) "?(jobs|pools|users)_(?!token" SET "last_used_at)')


@dataclass
class Response:
    status: int  # A redirect to the sign-in page counts as 401.
    text: str
    wrote: bool = False


class AccessSetup:
    """`viewer`, `teammate` and `owner` are members of the private workspace `lab`. `owner` owns everything in it."""

    def __init__(self, world):
        self.world = world
        self._handler = Client().handler  # Each new client would load the middleware again.
        self.callers = {name: world.user(name) for name in ("outsider", "teammate", "owner", "bystander")}
        self.callers |= {"admin": world.admin, "viewer": world.user("viewer", Role.VIEWER)}
        for caller in self.callers.values():
            caller.user.set_password(PASSWORD)
            caller.user.save()
        self.tokens = {name: issue_token(self.callers[name].user, "own") for name in PEOPLE}
        self.cookies = {name: _session_of(self.callers[name].user) for name in PEOPLE}
        for name in ("rack", "idle"):
            save_infra(world.admin, "ssh", name, {"hosts": ["127.0.0.1"]})  # Nothing here runs a provider.
        ForeignMachine.objects.create(infra="ssh/rack", host="127.0.0.1", name="skyweb-0-1")
        create_workspace(world.admin, "spare")
        world.join("shared")
        world.submit(caller=self.callers["outsider"])
        self.names = {"link": create_sign_in_link(self.callers["bystander"].user), "unused": "0" * 64}

    def create_lab(self):
        world, owner = self.world, self.callers["owner"]
        create_workspace(world.admin, "lab", private=True, members=["viewer", "teammate", "owner"])
        set_secret(owner, "LAB_KEY", "hidden value", "lab")
        create_pool(owner, "bench", "lab")
        agent, digest = world.join("rig", "bench"), _upload(owner)
        ended = world.submit("name: hidden\nrun: work", owner, "bench")
        agent.end(ended, exit_code=1, output=b"hidden output\n")
        launch = Launch("name: hidden\nworkdir: .\nrun: work", pool="bench", uploads={".": digest}, num_jobs=2)
        array = submit(owner, launch)
        set_held(owner, array.job_ids[-1:], True)
        world.settle()
        snapshot = save(array.job_ids[0], {"hidden": ""})
        self.names |= {"allocation": agent.running[0].id, "commit": "c" * 40, "output": snapshot.digest}
        lab = create_volume(owner, NewVolume("hidden", pool="bench")).workspace
        Storage.objects.create(name="hidden", url="s3://hidden", workspace=lab, owner=owner.user)
        Pool.objects.filter(name="bench").update(infra="ssh/rack")
        apply_pool(owner, "bench", "pool: {workers: 1}\nenvs: {A: b}")  # So that it has a version to go back to.
        apply_pool(owner, "bench", "pool: {workers: 1}")  # So that it has a size to change.
        self.tokens |= {"worker": agent.hello.token, "job": world.job_token(array.job_ids[0])}
        self.names |= {"job": array.job_ids[0], "ended": ended, "array": array.array, "digest": digest}
        self.names["join_token"] = create_join_token(owner, Pool.objects.get(name="bench"), "http://testserver").id
        self.names["token"] = create_token(owner, "hidden").token.id
        self.names["schedule"] = create_schedule(owner, launch, Timing("@daily"))[0].id
        set_destination(world.admin, "hidden", "http://127.0.0.1/", "s" * 16, "lab")  # No test sends to it.

    def request(self, actor, by_cookie, method, path, body=None):
        client = Client(raise_request_exception=False)
        client.handler = self._handler
        if by_cookie:
            client.cookies[settings.SESSION_COOKIE_NAME] = self.cookies[actor]
        headers = {"Authorization": f"Bearer {self.tokens[actor]}"} if actor in self.tokens and not by_cookie else {}
        path, statements = path.format(**self.names), []
        body = self.fill_in_names(body)
        with (
            rolled_back(),
            connection.execute_wrapper(lambda run, sql, *rest: statements.append(sql) or run(sql, *rest)),
        ):
            if method == "POST" and not path.startswith("/api/"):
                asked = client.post(path, body, headers=headers)
                # A question may reveal what would be lost, so it counts as admitting the actor.
                if (reply := agree(asked)).status_code in (403, 404):
                    reply = asked
            else:
                data = body if isinstance(body, str) else json.dumps(body or {})
                reply = client.generic(method, path, data, "application/json", headers=headers)
        goes_to = reply.get("Location", "")
        status = 401 if re.match(r"(/admin)?/login/\?next=", goes_to) else reply.status_code
        # A stream reads the database on other threads, which cannot see this test's transaction.
        return Response(
            status,
            goes_to + ("" if reply.streaming else reply.content.decode(errors="replace")),
            any(map(CHANGE.match, statements)),
        )

    def open_socket(self, actor, by_cookie, path):
        """Opens a WebSocket. The agents' socket authenticates by its first message, so the token is also sent there."""
        token = "" if by_cookie else self.tokens.get(actor, "")
        cookie = f"{settings.SESSION_COOKIE_NAME}={self.cookies[actor]}" if by_cookie else ""
        headers = {
            "host": "testserver",
            "origin": "http://testserver",
            "cookie": cookie,
            "authorization": f"Bearer {token}",
        }
        scope = {"type": "websocket", "path": path.format(**self.names), "query_string": b""}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        incoming, sent = [{"type": "websocket.connect"}], []
        if path == protocol.AGENT_SOCKET:
            hello = protocol.Hello(token or new_secret(), "newcomer", 1, 1, [], token, "newcomer.test")
            incoming.append({"type": "websocket.receive", "text": protocol.encode(hello)})

        async def receive():
            if incoming:
                return incoming.pop(0)
            raise ConnectionResetError

        async def send(message):
            sent.append(message)

        with rolled_back(), pytest.raises(ConnectionResetError):
            async_to_sync(URLRouter(socket_routes))(scope, receive, send)
        return Response(403 if sent[-1]["type"] == "websocket.close" else 200, repr(sent))

    def fill_in_names(self, body):
        if isinstance(body, dict):
            return {name: self.fill_in_names(value) for name, value in body.items()}
        if isinstance(body, list):
            return [self.fill_in_names(value) for value in body]
        return body.format(**self.names) if isinstance(body, str) else body


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def routes_under(resolver, prefix=""):
    """Yields each route, and whether it belongs to Django admin."""
    for entry in resolver.url_patterns:
        route = prefix + str(entry.pattern).removeprefix("^") if prefix else str(entry.pattern)
        if isinstance(entry, URLResolver):
            yield from (
                (one, console or entry.namespace == admin.site.name) for one, console in routes_under(entry, route)
            )
        else:
            yield route, False


def methods_of(view):
    path_view = inspect.getclosurevars(view).nonlocals.get("self") if inspect.isfunction(view) else None
    return [method for operation in path_view.operations for method in operation.methods] if path_view else []


def _session_of(user):
    client = Client()
    client.force_login(user)
    return client.session.session_key


def _upload(caller):
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as packed:
        packed.addfile(tarfile.TarInfo("hidden.py"))
    digest = sha256(tar.getvalue()).hexdigest()
    uploads.receive(caller, digest, 0, compress(tar.getvalue()))
    uploads.complete(caller, digest)
    return digest
