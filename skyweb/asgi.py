"""The web server's entry point: `daphne skyweb.asgi:application`."""

import os
import resource
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "skyweb.settings"
django.setup(set_prefix=False)

from channels.routing import URLRouter  # noqa: E402
from django.conf import settings  # noqa: E402
from django.core.exceptions import ImproperlyConfigured  # noqa: E402
from django.urls import re_path  # noqa: E402

from jobs.agents.hub import hub  # noqa: E402
from jobs.sockets import urlpatterns as socket_routes  # noqa: E402
from skyweb import protocol  # noqa: E402
from skyweb.base import watchdog  # noqa: E402
from skyweb.base.db import schema  # noqa: E402
from skyweb.base.web import daphne_limits, url_prefix  # noqa: E402
from skyweb.base.web.handler import BODY_FILE, Handler  # noqa: E402
from skyweb.skycompat.urls import larger_body_limit  # noqa: E402
from users import policy  # noqa: E402

try:  # Load plugins now. Otherwise a broken one would leave a server that starts but fails every request.
    policy.load()
    if settings.PLUGIN_APPS:
        import_module("skyweb.ops.plugins")
except ImproperlyConfigured as error:
    sys.exit(f"Error: {error}")
# Twisted's reactor is loaded only under Daphne. Elsewhere, importing this module must not need a database.
if reactor := sys.modules.get("twisted.internet.reactor"):
    reactor.callWhenRunning(schema.guard)
    reactor.callWhenRunning(watchdog.start, "web server", restart=lambda: os._exit(1))
    # Start the hub, which records agents' reports, even if no agent connects. The scheduler marks a silent worker as
    # lost only while a hub is listening.
    reactor.callLater(0, hub)
daphne_limits.refuse_bodies_over(settings.DATA_UPLOAD_MAX_MEMORY_SIZE, larger_body_limit)
daphne_limits.refuse_long_lines()
# A launch gives up the interpreter at each of its queries. While another thread computes, as when it checks a large
# manifest, it would wait 5 ms each time to get it back.
sys.setswitchinterval(0.0005)
# Each worker and each log follower holds a socket, and many systems default to a limit of 1,024 open files.
_soft_limit, _hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
with suppress(ValueError, OSError):
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(_soft_limit, min(_hard_limit, 1 << 16)), _hard_limit))


async def refuse_socket(scope: Any, receive: Any, send: Any) -> None:
    await receive()
    await send({"type": "websocket.close"})


http = Handler()
sockets = URLRouter([*socket_routes, re_path("", refuse_socket)])  # type: ignore[arg-type]


async def application(scope: Any, receive: Any, send: Any) -> None:
    # This also overrides the header Daphne-Root-Path, with which any client could set `root_path`.
    scope.update(root_path=settings.URL_PREFIX, path=url_prefix.with_prefix(scope["path"]))
    if scope["type"] == "http":
        scope[BODY_FILE] = daphne_limits.large_body(send)
        daphne_limits.write_in_large_blocks(send)
        try:
            await http(scope, receive, daphne_limits.with_back_pressure(send))
        except Exception:
            daphne_limits.abort_connection(send)
            raise
    elif scope["path"] == settings.URL_PREFIX + protocol.AGENT_SOCKET:
        # Sends to an agent never wait for a slow reader. Otherwise one stalled agent would hold up all the others.
        daphne_limits.allow_large_sends(send)
        daphne_limits.read_in_large_blocks(send)
        await sockets(scope, receive, send)
    else:
        await sockets(scope, receive, daphne_limits.with_back_pressure(send))
