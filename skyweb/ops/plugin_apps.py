"""Serves plugins' Django apps: mounts their routes, enforces their access rules, and adds their links to pages."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from django.apps import apps
from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import URLResolver, include, path
from django.utils.deprecation import MiddlewareMixin
from django.utils.module_loading import module_has_submodule
from ninja import Router

from skyweb.base import plugins
from skyweb.base.web.middleware import API_PREFIX
from skyweb.base.web.pages import error_page
from users.access import Caller
from users.models import User
from users.signin.authentication import authenticate_request


def pages() -> list[URLResolver]:
    return [
        path(f"plugins/{app.label}/", include((urls, app.label)))
        for app, urls in _import_from_apps("urls", "urlpatterns")
    ]


def router() -> Router:
    combined = Router()
    for app, part in _import_from_apps("api", "router"):
        combined.add_router(f"/plugins/{app.label}", part, tags=[app.label])
    return combined


def prefix_of(module: str) -> str:
    """Returns the prefix that makes a plugin's OpenAPI operation ids unique, or "" for skyweb's own modules."""
    app = apps.get_containing_app_config(module)
    return f"plugin_{app.label}_" if isinstance(app, plugins.App) else ""


class Guard(MiddlewareMixin):
    """Enforces each plugin's `App.access`. It matches on the route, so no decorator on a view can bypass a rule."""

    def process_view(self, request: HttpRequest, *view: Any) -> HttpResponse | None:
        assert request.resolver_match
        route = f"/{request.resolver_match.route}"
        is_api = route.startswith(API_PREFIX)
        under = f"{API_PREFIX if is_api else '/'}plugins/"
        if not (app := next((one for one in _apps() if f"{route}/".startswith(f"{under}{one.label}/")), None)):
            return None
        rule = f"{'GET' if request.method == 'HEAD' else request.method} {route}"
        if not (caller := authenticate_request(request) if is_api else _signed_in(request)):
            status, detail = 401, f"Sign in first: `skyweb login` for the API, or {settings.LOGIN_URL} in a browser."
        elif rule not in app.access:
            status, detail = 403, f"Plugin {app.label} has no access rule for `{rule}`, so nobody may use it."
        elif not app.access[rule](caller):
            status, detail = 403, f"Plugin {app.label} does not let you do this."
        else:
            return None
        return JsonResponse({"detail": detail}, status=status) if is_api else error_page(request, status, detail)


def context(request: HttpRequest) -> dict[str, Any]:
    """A context processor that lists the plugin apps whose main page the user may see, for their links and scripts."""
    caller = _signed_in(request)
    rules = [(app, app.access.get(f"GET /plugins/{app.label}/")) for app in _apps()]
    return {"plugin_apps": [app for app, rule in rules if caller and rule and rule(caller)]}


def _signed_in(request: HttpRequest) -> Caller | None:
    user = getattr(request, "user", None)  # An error page may be rendered before authentication has run.
    return Caller(user) if isinstance(user, User) else None


def _apps() -> list[plugins.App]:
    return [config for config in apps.get_app_configs() if isinstance(config, plugins.App)]


def _import_from_apps(module: str, attribute: str) -> Iterator[tuple[plugins.App, Any]]:
    """Yields each plugin app that has this submodule, with the submodule's `attribute`."""
    for app in _apps():
        if module_has_submodule(app.module, module):
            with plugins.as_plugin_error(f"The app {app.label} ({app.name}.{module})"):
                part = getattr(import_module(f"{app.name}.{module}"), attribute)
            yield app, part
