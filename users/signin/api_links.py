"""Gives a browser that follows a link into the API, such as an output's, a page where a program gets a JSON error."""

import json

from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.urls import reverse
from django.utils.cache import patch_vary_headers
from django.utils.encoding import iri_to_uri
from django.views.decorators.http import require_safe

from skyweb.base.errors import Refused
from skyweb.base.web.middleware import API_PREFIX, SHOWS_PAGE, Respond
from skyweb.base.web.pages import error_page
from users.tokens.verify import bearer_token


def errors_as_pages(respond: Respond) -> Respond:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        response = respond(request)
        # A 5xx stays JSON, because a page needs the database, which may be what failed.
        if not request.path_info.startswith(API_PREFIX) or not 400 <= response.status_code < 500:
            return response
        if _is_navigation(request) and (page := _page_for(request, response)):
            response, request.META[SHOWS_PAGE] = page, True
        patch_vary_headers(response, ["Accept"])
        return response

    return middleware


@require_safe
def open_link(request: HttpRequest) -> HttpResponse:
    """Opens a link after signing in. A redirect to a download would leave the sign-in form on the screen."""
    if not (link := iri_to_uri(request.GET.get("link", ""))).startswith(reverse("api:api-root")):
        raise Refused("This page opens only links to skyweb's API.")
    response = render(request, "users/signin/open_link.html", {"link": link})
    response["Refresh"] = f"0; url={link}"
    return response


def _is_navigation(request: HttpRequest) -> bool:
    # Browsers send Sec-Fetch-Mode only over HTTPS, and Java's HTTP client accepts text/html, so neither can tell.
    accepts_page = "application/xhtml+xml" in request.headers.get("Accept", "")
    return request.method == "GET" and accepts_page and not bearer_token(request)


def _page_for(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase | None:
    # A route that takes no cookie also answers 401 to a signed-in user, whom the sign-in page would send straight back.
    if response.status_code == 401 and not request.user.is_authenticated:
        return redirect_to_login(reverse("open-link", query={"link": request.get_full_path()}), reverse("login"))
    if not isinstance(response, HttpResponse) or "json" not in response.get("Content-Type", ""):
        return response if response.status_code == 404 else None  # Django has rendered the page for an unknown route.
    match json.loads(response.content or "{}"):
        case {"detail": str(detail)}:  # A plugin's route may return any JSON.
            return error_page(request, response.status_code, detail)
    return None
