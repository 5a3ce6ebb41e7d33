"""Finds and loads plugins by entry point. A plugin is imported only when something asks for it by name."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from django.apps import AppConfig
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from skyweb.base.wording import listed

# For each kind of plugin: its entry-point group, and the dotted path of its base class ("" allows any callable).
KINDS = {
    "provider": ("skyweb.providers", "pools.providers.base.Provider"),
    "policy": ("skyweb.policies", ""),
    "log store": ("skyweb.log_stores", "jobs.log_stores.base.LogStore"),
    "app": ("skyweb.apps", "skyweb.base.plugins.App"),
}
CHECKOUT = Path(__file__).resolve().parents[2]
NAME = re.compile(r"[a-z][a-z0-9_]{0,19}")  # A plugin's name appears in `infra:` values, URLs and variable names.


class PluginError(ImproperlyConfigured):
    """A plugin is missing or cannot be loaded. The message names the plugin and says what to do."""


class App(AppConfig):
    """The base class of a plugin's Django app.

    The app's `urls.urlpatterns` are served under /plugins/LABEL/, and its `api.router` under /api/v1/plugins/LABEL/.
    """

    link = ""  # The text of a navigation link to /plugins/LABEL/, shown to users who may see that page.
    script = ""  # A static file that every page loads for users who may see /plugins/LABEL/.
    # Maps "METHOD /route" to a function that says whether a `Caller` may use it. Nobody may use a route with no rule.
    access: Mapping[str, Callable[[Any], bool]] = {}

    def import_models(self) -> None:
        with as_plugin_error(f"The app {self.label} ({self.name}.models)"):
            super().import_models()


@cache
def discover(kind: str) -> dict[str, list[EntryPoint]]:
    """Returns the entry points of one kind, by name, without importing them.

    When skyweb runs from a source checkout, its own entry points are read from pyproject.toml, since the installed
    metadata may be missing or out of date. Their `dist` is then None.
    """
    group, by_name = KINDS[kind][0], defaultdict(list)
    points = list(entry_points(group=group))
    file = CHECKOUT / "pyproject.toml"
    project = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.is_file() else {}
    if project.get("name") == "skyweb":
        points = [point for point in points if package_of(point) != "skyweb"]
        points += [EntryPoint(name, value, group) for name, value in project["entry-points"].get(group, {}).items()]
    for point in points:
        by_name[point.name].append(point)
    return dict(by_name)


def load(kind: str, name: str) -> Any:
    """Imports and validates the named plugin, and returns its class or function. Raises PluginError."""
    points = discover(kind).get(name, [])
    if not points:
        others = f" There is {listed(sorted(discover(kind)), 20)}." if discover(kind) else ""
        raise PluginError(
            f"No {kind} named {name[:60]!r} is installed.{others} Install its package on the server (again, if its"
            " entry points have changed), and restart."
        )
    if len(points) > 1:
        raise PluginError(f"{listed(sorted(map(package_of, points)))} each have a {kind} named {name}. Uninstall one.")
    base = KINDS[kind][1]
    with as_plugin_error(f"The {kind} {name} of {package_of(points[0])} ({points[0].value})"):
        if not NAME.fullmatch(name):
            raise ValueError("a name has up to 20 small letters, digits and underscores")
        plugin = points[0].load()
        if not (isinstance(plugin, type) and issubclass(plugin, import_string(base)) if base else callable(plugin)):
            raise TypeError(f"it is not a subclass of {base}" if base else "it cannot be called")
        if missing := getattr(plugin, "__abstractmethods__", None):
            raise TypeError(f"it lacks {listed(sorted(missing))}")
    return plugin


def app_path(name: str) -> str:
    """Returns the dotted path of a plugin's `App` class, for INSTALLED_APPS."""
    config = load("app", name)
    return f"{config.__module__}.{config.__name__}"


@contextmanager
def as_plugin_error(plugin: str) -> Iterator[None]:
    """Turns any failure in the block into a PluginError whose message starts with `plugin`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"{plugin} cannot be loaded: {type(error).__name__}: {str(error).rstrip('.')}. Update or remove it."
        ) from error


def package_of(point: EntryPoint) -> str:
    return point.dist.name if point.dist else "skyweb"
