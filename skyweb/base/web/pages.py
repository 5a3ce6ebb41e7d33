"""Helpers for page views, and the middleware that shows an action's refusal to the user."""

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


def redirect_back(request: HttpRequest, fallback_route: str = "overview", *args: object) -> HttpResponse:
    """Redirects to the page that the form was on, or to the named route if the request has no usable Referer."""
    return HttpResponseRedirect(_same_site_referer(request) or reverse(fallback_route, args=args))


def clean_or_refuse(form: forms.Form) -> dict[str, Any]:
    """Returns `cleaned_data`, or raises Refused. For input whose errors no form can show, such as a query string."""
    if not form.is_valid():
        raise Refused(" ".join(f"{name}: {errors[0]}" for name, errors in form.errors.items()))
    return form.cleaned_data


def error_page(request: HttpRequest, status: int, detail: str) -> HttpResponse:
    if _is_htmx(request):  # app.js shows this text as a message, and leaves the page unchanged.
        return HttpResponse(detail, status=status, content_type="text/plain; charset=utf-8")
    context = {"heading": HEADINGS.get(status, "That did not work"), "detail": detail}
    return render(request, "error.html", context, status=status)


class RefusalMiddleware:
    """Turns Refused and SpecError into a message on the page that sent the form, or otherwise into an error page."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        response = self.get_response(request)
        if _is_htmx(request) and isinstance(response, HttpResponseRedirect):
            # htmx would follow a plain redirect, and swap the whole target page into part of the current one.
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
        if request.method == "POST" and not _is_htmx(request) and _same_site_referer(request):
            messages.error(request, str(error))
            return redirect_back(request)
        return error_page(request, error.status if isinstance(error, Refused) else 400, str(error))


def _is_htmx(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


def _same_site_referer(request: HttpRequest) -> str | None:
    referer = request.headers.get("Referer", "")
    return referer if url_has_allowed_host_and_scheme(referer, {request.get_host()}) else None
