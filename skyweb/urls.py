"""The root URLconf: the API, Django admin, and each app's pages."""

from django.contrib import admin
from django.contrib.auth.decorators import login_not_required
from django.urls import URLPattern, URLResolver, include, path, re_path

from pools.workers import download
from skyweb import protocol
from skyweb.api import api
from skyweb.base.web import file_editor, static
from skyweb.ops import metrics


def _without_login_redirect(urls: tuple[list[URLPattern | URLResolver], str, str]) -> object:
    """Exempts the API from LoginRequiredMiddleware, so that it answers 401 instead of redirecting."""
    for pattern in urls[0]:
        assert isinstance(pattern, URLPattern)
        login_not_required(pattern.callback)
    return urls


urlpatterns = [
    path("api/v1/", _without_login_redirect(api.urls)),  # type: ignore[call-overload]
    path("", include("users.signin.urls")),  # Before the admin, to replace its sign-in and sign-out views.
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
