"""Serving under the path of SKYWEB_PUBLIC_URL, such as /ml/queue. `request.path` has it, and `path_info` does not."""

from collections.abc import Sequence

from django.conf import settings
from django.urls import get_script_prefix, reverse


def without_prefix(path: str) -> str:
    """Requests may come without the prefix: from a proxy that strips it, and from the server's own machine."""
    prefix = settings.URL_PREFIX
    return path.removeprefix(prefix) or "/" if f"{path}/".startswith(f"{prefix}/") else path


def with_prefix(path: str) -> str:
    return settings.URL_PREFIX + without_prefix(path)


def route_path(route: str, urlconf: str, args: Sequence[object]) -> str:
    """Like `reverse`, but returns a path to append to the server's URL, which already ends with the prefix."""
    return "/" + reverse(route, urlconf, args).removeprefix(get_script_prefix())
