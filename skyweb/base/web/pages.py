"""Helpers for page views, and the middleware that every page relies on."""

from collections.abc import Callable

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.utils.cache import patch_vary_headers
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect, HttpResponseClientRefresh

from skyweb.base.errors import Refused
from skyweb.base.web import confirmation
from skyweb.base.web.admin import is_admin_page
from skyweb.base.web.reader_zone import reader_zone
from skyweb.base.web.template_filters import html_with_code
from skyweb.spec import SpecError

HEADINGS = {403: "Not allowed", 404: "Not found"}


def server_url(request: HttpRequest) -> str:
    return settings.PUBLIC_URL or request.build_absolute_uri("/").rstrip("/")


def redirect_back(request: HttpRequest, fallback_route: str = "overview", *args: object) -> HttpResponse:
    """Redirects to the page that the form was on, or to the named route if that is unknown."""
    return HttpResponseRedirect(_form_page(request) or reverse(fallback_route, args=args))


def error_page(request: HttpRequest, status: int, detail: str) -> HttpResponse:
    if _is_htmx(request):  # app.js shows this text as a message, and leaves the page unchanged.
        return HttpResponse(detail, status=status, content_type="text/plain; charset=utf-8")
    context = {"heading": HEADINGS.get(status, "That did not work"), "detail": detail}
    return render(request, "error.html", context, status=status)


class PageMiddleware:
    """Shows refusals and questions, sets the reader's time zone, and keeps pages out of the browser's cache."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        with reader_zone(request):
            response = self.get_response(request)
            if is_admin_page(request) and _is_html(response):
                response.content = html_with_code(response.text)
        if _is_htmx(request) and isinstance(response, HttpResponseRedirect):
            response = _htmx_redirect(request, response.url)
        if _is_html(response):
            # Back would otherwise show a stale page, or the partial one that htmx fetched from the same address.
            response.setdefault("Cache-Control", "no-store")
            patch_vary_headers(response, ["HX-Request"])
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, confirmation.Unconfirmed):
            return confirmation.ask(request, error.question, _form_page(request) or reverse("overview"))
        if not isinstance(error, Refused | SpecError):
            return None
        if request.method == "POST" and not _is_htmx(request) and _form_page(request):
            messages.error(request, str(error))
            return redirect_back(request)
        return error_page(request, error.status if isinstance(error, Refused) else 400, str(error))


def _htmx_redirect(request: HttpRequest, url: str) -> HttpResponse:
    """htmx would follow a plain redirect, and swap the whole target page into part of the current one."""
    if not url.startswith(reverse("login")):
        return HttpResponseClientRedirect(url)
    if request.method == "GET":
        return HttpResponseClientRefresh()
    return error_page(request, 401, "You are signed out. Sign in from another tab to keep what you typed here.")


def _is_html(response: HttpResponse) -> bool:
    return response.get("Content-Type", "").startswith("text/html")


def _is_htmx(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


def _form_page(request: HttpRequest) -> str | None:
    url = request.POST.get(confirmation.FORM_PAGE) or request.headers.get("Referer", "")
    return url if url.isprintable() and url_has_allowed_host_and_scheme(url, {request.get_host()}) else None
