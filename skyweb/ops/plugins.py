"""The API routes and the page that list the installed plugins and the status of the log stores."""

import json
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import path
from ninja import Field, Router, Schema

from jobs.log_stores import registry as log_stores
from pools.models import LOCAL, Infra
from skyweb import __version__
from skyweb.base import plugins
from skyweb.ops import plugin_apps
from users.access import Caller, caller_of

router = Router(tags=["server"])
router.add_router("", plugin_apps.router())


class PluginOut(Schema):
    name: str
    kind: str = Field(description="provider, policy, log store or app.")
    package: str
    version: str
    commit: str | None = Field(description="The git commit that it was built from, or null if that is unknown.")
    in_use: bool | None = Field(description="Only for admins.")
    error: str | None = Field(description="Why it cannot be loaded. Only for admins.")


class PluginList(Schema):
    plugins: list[PluginOut]


class LogStoreList(Schema):
    log_stores: list[log_stores.LogStoreStatus]


@router.get("/plugins", response=PluginList)
def list_plugins(request: HttpRequest) -> PluginList:
    """Lists the plugins that are installed on the server, including skyweb's own."""
    return PluginList(plugins=installed(caller_of(request)))


@router.get("/log-stores", response=LogStoreList)
def list_log_stores(request: HttpRequest) -> LogStoreList:
    """Lists the configured log stores, with each one's backlog and last error. For admins."""
    return LogStoreList(log_stores=log_stores.statuses(caller_of(request)))


def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    return render(request, "ops/plugins.html", {"stores": log_stores.statuses(caller), "plugins": installed(caller)})


urlpatterns = [path("plugins/", show, name="plugins"), *plugin_apps.pages()]


def installed(caller: Caller) -> list[PluginOut]:
    used = {
        "provider": [LOCAL, *Infra.objects.values_list("kind", flat=True)],
        "policy": [settings.ADMIN_POLICY.lower()],
        "log store": settings.LOG_STORES,
        "app": settings.PLUGIN_APPS,
    }
    return [
        PluginOut(
            name=name,
            kind=kind,
            package=plugins.package_of(point),
            version=point.dist.version if point.dist else __version__,
            commit=_commit(point.dist) if point.dist else _git_head(plugins.CHECKOUT),
            in_use=name in used[kind] if caller.is_admin else None,
            error=_error(kind, name) if caller.is_admin else None,
        )
        for kind in plugins.KINDS
        for name, points in sorted(plugins.discover(kind).items())
        for point in points
    ]


def _error(kind: str, name: str) -> str | None:
    try:
        plugins.load(kind, name)
    except plugins.PluginError as error:
        return str(error)
    return None


def _commit(package: Distribution) -> str | None:
    """Returns the package's commit: from pip's record, an editable checkout, or a version such as 1.2+g0123abc."""
    with suppress(ValueError, KeyError):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            return _git_head(Path(unquote(urlsplit(origin["url"]).path)))
        return origin["vcs_info"]["commit_id"]
    return match[1] if (match := re.search(r"\+g([0-9a-f]{7,40})", package.version)) else None


@cache
def _git_head(checkout: Path) -> str | None:
    try:
        command = ["git", "-C", str(checkout), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
