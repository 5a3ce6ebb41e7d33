"""What every page shares: a view calls an action, and a refusal reaches the user without any code of its own."""

from collections.abc import Callable
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect, HttpResponseClientRefresh

from skyweb.base.errors import Refused
from skyweb.spec import SpecError

HEADINGS = {403: "Not allowed", 404: "Not found"}


def server_url(request: HttpRequest) -> str:
    return settings.PUBLIC_URL or request.build_absolute_uri("/").rstrip("/")


def back(request: HttpRequest, fallback_route: str = "overview", *args: object) -> HttpResponse:
    """Redirects to the page that the form was on, or to the named route if the request has no usable Referer."""
    return HttpResponseRedirect(_page_before(request) or reverse(fallback_route, args=args))


def cleaned(form: forms.Form) -> dict[str, Any]:
    """For input that has no form on the page to show its errors in, such as a query string."""
    if not form.is_valid():
        raise Refused(" ".join(f"{name}: {errors[0]}" for name, errors in form.errors.items()))
    return form.cleaned_data


def error_page(request: HttpRequest, status: int, detail: str) -> HttpResponse:
    if _is_htmx(request):  # app.js shows the text above the page, which stays as it is.
        return HttpResponse(detail, status=status, content_type="text/plain; charset=utf-8")
    context = {"heading": HEADINGS.get(status, "That did not work"), "detail": detail}
    return render(request, "error.html", context, status=status)


class RefusalMiddleware:
    """Shows a refused form as a message on the page that it came from, and any other refusal as a page."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        response = self.get_response(request)
        if _is_htmx(request) and isinstance(response, HttpResponseRedirect):
            # Left alone, htmx would follow it and put a whole page inside this one.
            signed_out = response.url.startswith(settings.LOGIN_URL)
            if not signed_out:
                return HttpResponseClientRedirect(response.url)
            if request.method == "GET":
                return HttpResponseClientRefresh()
            return error_page(request, 401, "You are signed out. Sign in from another tab to keep what you typed here.")
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, Refused | SpecError):
            return None
        if request.method == "POST" and not _is_htmx(request) and _page_before(request):
            messages.error(request, str(error))
            return back(request)
        return error_page(request, error.status if isinstance(error, Refused) else 400, str(error))


def _is_htmx(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


def _page_before(request: HttpRequest) -> str | None:
    referer = request.headers.get("Referer", "")
    return referer if url_has_allowed_host_and_scheme(referer, {request.get_host()}) else None
