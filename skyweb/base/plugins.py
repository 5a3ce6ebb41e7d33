"""What installed packages offer by entry point. Nothing is searched for or imported until it is asked for by name."""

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

# Each kind's group of entry points, and what they must point at.
KINDS = {
    "provider": ("skyweb.providers", "pools.providers.base.Provider"),
    "policy": ("skyweb.policies", ""),
    "log store": ("skyweb.log_stores", "jobs.log_stores.base.LogStore"),
    "app": ("skyweb.apps", "skyweb.base.plugins.App"),
}
CHECKOUT = Path(__file__).resolve().parents[2]
NAME = re.compile(r"[a-z][a-z0-9_]{0,19}")  # It goes into pins, addresses and the names of variables.


class PluginError(ImproperlyConfigured):
    """Names the plugin, and says what to do."""


class App(AppConfig):
    """Its `urls.urlpatterns` are served under /plugins/LABEL/, and its `api.router` under /api/v1/plugins/LABEL/."""

    link = ""  # The text of a link to its first page, for those who may see that page.
    script = ""  # A static file, which every page loads for the same people.
    # "METHOD /route" -> whether a users.access.Caller may use it. A route with no rule is refused to all.
    access: Mapping[str, Callable[[Any], bool]] = {}

    def import_models(self) -> None:
        with as_plugin_error(f"The app {self.label} ({self.name}.models)"):
            super().import_models()


@cache
def discover(kind: str) -> dict[str, list[EntryPoint]]:
    """Those with no `dist` are skyweb's own, in a checkout, which may not be installed or may have changed since."""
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
    """For INSTALLED_APPS."""
    config = load("app", name)
    return f"{config.__module__}.{config.__name__}"


@contextmanager
def as_plugin_error(plugin: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"{plugin} cannot be loaded: {type(error).__name__}: {str(error).rstrip('.')}. Update or remove it."
        ) from error


def package_of(point: EntryPoint) -> str:
    return point.dist.name if point.dist else "skyweb"
