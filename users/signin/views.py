"""The pages for signing in and out, and for approving a command-line login."""

import re
from urllib.parse import unquote

from django import forms
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_GET, require_http_methods, require_POST

from skyweb.base.errors import Refused
from skyweb.client.login import approval_code
from users.access import caller_of
from users.passwords.check import MAX_TYPED_PASSWORD, Throttled, check_password
from users.signin import sessions
from users.signin.links import redeem_sign_in_link


class PasswordForm(forms.Form):
    username = forms.CharField(max_length=255)
    password = forms.CharField(max_length=MAX_TYPED_PASSWORD, strip=False)


@login_not_required
@never_cache
@sensitive_post_parameters()
@require_http_methods(["GET", "HEAD", "POST"])
def sign_in(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return redirect(next_path(request)) if request.user.is_authenticated else sign_in_page(request)
    form = PasswordForm(request.POST)
    if not form.is_valid():
        return sign_in_page(request, "Enter your username and password.")
    try:
        user = check_password(request, **form.cleaned_data)
    except Refused as error:
        return sign_in_page(request, error, status=error.status if isinstance(error, Throttled) else 200)
    sessions.start_session(request, user, "password")
    return redirect(next_path(request))


@login_not_required
@never_cache
@require_GET  # Refuse HEAD, so that a chat app's link preview does not use up the one-time link.
def sign_in_by_link(request: HttpRequest, secret: str) -> HttpResponse:
    if caller := redeem_sign_in_link(secret):
        sessions.start_session(request, caller.user, "link", caller.parent_token_id)
    elif not request.user.is_authenticated:
        return sign_in_page(
            request, "That link has been used or has expired. `skyweb dashboard` prints a new one.", 403
        )
    return redirect("overview")


@login_not_required
@require_POST
def sign_out(request: HttpRequest) -> HttpResponse:
    sessions.end_session(request)
    return redirect("login")


@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def approve_command_line(request: HttpRequest, digest: str) -> HttpResponse:
    """Approves a `skyweb login --browser`. The URL has only the token's digest, so it reveals no secret."""
    if approved := request.method == "POST":
        sessions.create_login_token(request, caller_of(request), digest, "browser, for a token")
    return render(request, "users/signin/approve.html", {"code": approval_code(digest), "approved": approved})


@login_not_required
def admin_sign_in(request: HttpRequest) -> HttpResponse:
    """Replaces Django admin's login form, so that every password goes through the throttled `check_password`."""
    if not request.user.is_authenticated:
        return redirect_to_login(next_path(request, "admin:index"))
    caller_of(request).require_admin("open the admin console")
    return redirect(next_path(request, "admin:index"))


def sign_in_page(
    request: HttpRequest, error: object = "", status: int = 200, next_page: str | None = None
) -> HttpResponse:
    context = {"error": error, "next": next_page or next_path(request), "has_sso": bool(settings.OIDC)}
    return render(request, "users/signin/login.html", context, status=status)


def next_path(request: HttpRequest, default_route: str = "overview") -> str:
    """Returns where to go after signing in. Only a path within skyweb is accepted, to prevent an open redirect."""
    path = request.POST.get("next") or request.GET.get("next", "")
    is_local = path.isprintable() and url_has_allowed_host_and_scheme(path, allowed_hosts=None)
    segments = re.split(r"[/\\]", unquote(re.split("[?#]", path)[0]).strip())
    is_within = path.startswith(f"{settings.URL_PREFIX}/") and ".." not in segments
    return path if is_local and is_within else reverse(default_route)
