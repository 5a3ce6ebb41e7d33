"""The URLs under /sky. Handlers are imported on the first call, to save memory on a server with no `sky` users."""

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import redirect
from django.urls import path, re_path, reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_http_methods
from django.views.generic import RedirectView


@csrf_exempt  # No CSRF token is needed, because these calls never authenticate by the browser's session.
@login_not_required
def call(request: HttpRequest, path: str) -> HttpResponseBase:
    from skyweb.skycompat import routes

    return routes.dispatch(request, path)


@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def authorize(request: HttpRequest) -> HttpResponseBase:
    from skyweb.skycompat import signin

    return signin.authorize(request)


def larger_body_limit(head: HttpRequest) -> int:
    """Returns the most bytes allowed in a request's body, given only its headers. 0 means the usual limit."""
    if head.path_info != "/sky/upload_v2":
        return 0
    from skyweb.skycompat import uploads

    return uploads.chunk_size_limit(head)


def job_list(request: HttpRequest) -> HttpResponseBase:
    by_pool = request.GET.get("property") == "pool"
    return redirect(reverse("jobs", query={"pool": request.GET.get("value", "")} if by_pool else None))


urlpatterns = [
    path("auth/authorize", authorize, name="sky-authorize"),
    path("dashboard/jobs/<int:job_id>", RedirectView.as_view(pattern_name="job")),
    re_path(r"^(?:dashboard/jobs|jobs/dashboard)$", job_list),
    re_path(r"^(?:dashboard/?)?$", RedirectView.as_view(pattern_name="overview")),
    path("<path:path>", call),
]
