"""Authenticates API requests and WebSockets: by token, by a trusted proxy's header, or by cookie, in that order."""

from importlib import import_module
from io import BytesIO
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest
from ninja.errors import HttpError
from ninja.security import HttpBearer, SessionAuth

from skyweb.base.errors import Forbidden, Refused
from users.access import Caller, caller_of
from users.models import User
from users.signin import proxy
from users.tokens.verify import bearer_token, caller_for_token


class BearerToken(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> Caller | None:
        return caller_for_token(token.strip())


class BrowserSession(SessionAuth):
    def __call__(self, request: HttpRequest) -> Any:
        # Skip the CSRF check for an anonymous request, so that it gets a 401, not a 403. Ignore the cookie if a token
        # was sent, so that a revoked token fails even in a signed-in browser.
        if bearer_token(request) or not request.user.is_authenticated:
            return None
        try:
            return super().__call__(request)
        except HttpError:
            raise Forbidden("CSRF check failed. With a cookie, send X-CSRFToken from one of skyweb's pages.") from None

    def authenticate(self, request: HttpRequest, key: str | None) -> Caller | None:
        return caller_of(request) if isinstance(request.user, User) else None


def authenticate_socket(scope: dict[str, Any]) -> Caller | None:
    """Returns a WebSocket's caller, or None. It is cheap enough to repeat while the socket is open.

    Without a token, the Origin header must name this server. Browsers send cookies with any site's WebSocket, so
    another site could otherwise read logs as the user.
    """
    request = ASGIRequest({**scope, "method": "GET"}, BytesIO())
    proxy.apply_trusted_headers(request)
    return authenticate_request(request) if bearer_token(request) or _is_from_our_page(request) else None


def authenticate_request(request: HttpRequest) -> Caller | None:
    """Returns the caller, or None. Nothing is cached, so an open stream can call this again to notice a sign-out."""
    if token := bearer_token(request):
        return caller_for_token(token)
    try:
        user = proxy.user_from_header(request) or _session_user(request)
    except Refused:
        return None
    return Caller(user) if isinstance(user, User) else None


def _session_user(request: HttpRequest) -> object:
    """Reloads the session from the database, because `request.session` would not show a later sign-out."""
    fresh = HttpRequest()
    key = request.COOKIES.get(settings.SESSION_COOKIE_NAME)
    fresh.session = import_module(settings.SESSION_ENGINE).SessionStore(key)
    return auth.get_user(fresh)


def _is_from_our_page(request: HttpRequest) -> bool:
    origin, host = request.META.get("HTTP_ORIGIN", "").lower(), request.META.get("HTTP_HOST", "").lower()
    allowed = [settings.PUBLIC_ORIGIN, *([] if settings.BEHIND_TLS else [f"http://{host}", f"https://{host}"])]
    return bool(origin) and origin in allowed
