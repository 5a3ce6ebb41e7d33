from django.contrib import admin
from django.contrib.auth.decorators import login_not_required
from django.urls import URLPattern, URLResolver, include, path, re_path

from pools.workers import download
from skyweb import protocol
from skyweb.api import api
from skyweb.base.web import file_editor, static
from skyweb.ops import metrics


def _with_own_sign_in(urls: tuple[list[URLPattern | URLResolver], str, str]) -> object:
    """The API answers a stranger with 401 itself, not with the way to the sign-in page."""
    for pattern in urls[0]:
        assert isinstance(pattern, URLPattern)
        login_not_required(pattern.callback)
    return urls


urlpatterns = [
    path("api/v1/", _with_own_sign_in(api.urls)),  # type: ignore[call-overload]
    path("", include("users.signin.urls")),  # Ahead of the admin, whose sign-in it replaces.
    path("metrics", metrics.show, name="metrics"),
    path("admin/", admin.site.urls),
    path("sky/", include("skyweb.skycompat.urls")),
    path(protocol.AGENT_BUNDLE.lstrip("/"), download.download, name="agent-bundle"),
    re_path(r"^static/(?P<name>.+)$", static.serve, name="static"),
    path("", include("users.urls")),
    path("", include("pools.urls")),
    path("", include("jobs.urls")),
    path("", include("skyweb.ops.plugins")),
    path("read-file/", file_editor.read_file, name="read-file"),
]
