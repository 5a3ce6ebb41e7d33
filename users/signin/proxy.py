"""Reads a trusted proxy's headers: the client's address, whether it used TLS, and optionally its username."""

import logging
import re
from datetime import timedelta
from functools import lru_cache
from urllib.parse import urlsplit

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.utils import timezone
from django.utils.crypto import constant_time_compare

from skyweb.base.database import writing
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.web.middleware import API_PREFIX, Respond
from skyweb.base.web.pages import error_page
from users import usernames
from users.accounts.actions import create_sso_user
from users.models import User, fold
from users.signin import sessions
from users.web.client_address import parse_address

logger = logging.getLogger(__name__)

# The keys of request.META under which `apply_trusted_headers` stores the proxy's values. A client cannot forge them,
# because its headers all get the prefix HTTP_.
SCHEME, PROXY_USERNAME = "skyweb.scheme", "skyweb.proxy_username"
# A user named by the proxy's header gets a sign-in entry in the audit log at most this often.
NEW_VISIT_AFTER = timedelta(hours=12)


def forwarded_headers_middleware(respond: Respond) -> Respond:
    """Applies X-Forwarded headers from a trusted proxy, and logs a warning if they come from any other peer."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if (
            apply_trusted_headers(request)
            or not {"HTTP_X_FORWARDED_FOR", "HTTP_X_FORWARDED_PROTO"} & request.META.keys()
        ):
            return respond(request)
        advice = _warn_once(request.META.get("REMOTE_ADDR", ""))
        response = respond(request)
        if (
            response.status_code == 301
            and settings.SECURE_SSL_REDIRECT
            and _last_forwarded(request, "PROTO") == "https"
        ):
            # Show the advice instead of redirecting to HTTPS. The browser already uses HTTPS, to a proxy whose headers
            # are not trusted, so the redirect would loop forever.
            return HttpResponse(advice, status=400, content_type="text/plain")
        return response

    return middleware


def user_header_middleware(respond: Respond) -> Respond:
    """Sets `request.user` to the user whom the proxy names, overriding any cookie.

    No session is created, so signing out at the proxy also signs the user out of skyweb.
    """

    def middleware(request: HttpRequest) -> HttpResponseBase:
        try:
            if user := user_from_header(request):
                request.user = user
        except Refused as error:
            if request.path_info.startswith(API_PREFIX):
                return JsonResponse({"detail": str(error)}, status=error.status)
            return error_page(request, error.status, str(error))
        return respond(request)

    return middleware


def apply_trusted_headers(request: HttpRequest) -> bool:
    """Copies the proxy's headers into `request.META` if the peer is a trusted proxy, and returns whether it is.

    The peer must be in SKYWEB_TRUSTED_PROXIES, and send SKYWEB_PROXY_SECRET if that is set. Otherwise any client could
    claim any address or username.
    """
    proxy, meta = settings.PROXY, request.META
    if not proxy.networks or not _is_proxy(meta.get("REMOTE_ADDR", "")):
        return False
    if proxy.secret and not constant_time_compare(meta.get("HTTP_X_SKYWEB_PROXY_SECRET", ""), proxy.secret):
        return False
    # Each proxy appends its peer's address to X-Forwarded-For. Read from the right, and stop at the first address that
    # is not a trusted proxy, because that client could have forged everything to the left of it.
    for hop in reversed(meta.get("HTTP_X_FORWARDED_FOR", "").split(",")):
        if not (address := parse_address(hop)):
            break
        meta["REMOTE_ADDR"] = str(address)
        if not _is_proxy(hop):
            break
    if scheme := _last_forwarded(request, "PROTO"):
        meta[SCHEME] = "https" if scheme in ("https", "wss") else "http"
        if settings.PUBLIC_URL:
            meta["HTTP_HOST"] = urlsplit(settings.PUBLIC_URL).netloc
    if proxy.user_header:
        # The value is still UTF-8 read as Latin-1, so a plain `strip` would cut the last byte off a letter such as `à`.
        meta[PROXY_USERNAME] = meta.get(f"HTTP_{proxy.user_header.upper().replace('-', '_')}", "").strip(" \t")
    return True


def user_from_header(request: HttpRequest) -> User | None:
    """Returns the user whom the proxy names, creating the account if needed. Raises Refused if they may not sign in."""
    if not (header := request.META.get(PROXY_USERNAME)):
        return None
    try:
        name = header.encode("latin-1").decode()
    except UnicodeError:
        name = header
    # Repeated headers are joined with commas, so a comma may mean that the client has added a header of its own.
    if "," in name or re.search(r"[\x00-\x1f]", name):
        raise Forbidden(f"The proxy must send one name in {settings.PROXY.user_header}, and drop the client's own.")
    if not (user := _account_of(name)):
        with writing(wake=None):
            user = _account_of(name) or create_sso_user(_new_username(name))
    sessions.require_can_sign_in(user)
    if not user.last_login or timezone.now() - user.last_login > NEW_VISIT_AFTER:
        sessions.record_sign_in(request, user, "proxy")
    return user


def _account_of(name: str) -> User | None:
    """Returns the account that was made for this name, or that has this very name. A look-alike's does not count."""
    made_name = fold(usernames.with_digest(name))
    found = {user.folded_name: user for user in User.objects.filter(folded_name__in=[made_name, fold(name)])}
    namesake = found.get(fold(name))
    # A username with a `~` was made by skyweb, for someone else.
    is_theirs = namesake and "~" not in name and usernames.is_same(name, namesake.username)
    return found.get(made_name) or (namesake if is_theirs else None)


def _new_username(name: str) -> str:
    stored = User.normalize_username(name)
    can_be_kept = "~" not in name and usernames.is_valid(stored) and usernames.is_same(name, stored)
    is_free = not User.objects.filter(folded_name=fold(stored)).exists()
    return name if can_be_kept and is_free else usernames.with_digest(name)


def _is_proxy(text: str) -> bool:
    address = parse_address(text)
    return address is not None and any(address in network for network in settings.PROXY.networks)


def _last_forwarded(request: HttpRequest, name: str) -> str:
    return request.META.get(f"HTTP_X_FORWARDED_{name}", "").rpartition(",")[2].strip().lower()


@lru_cache(maxsize=100)
def _warn_once(peer: str) -> str:
    """Logs and returns a warning that the proxy at `peer` is not trusted. The cache stops repeats in the log."""
    advice = (
        f"skyweb does not trust the proxy at {peer}. If it is yours, list it in SKYWEB_TRUSTED_PROXIES,"
        " and have it send SKYWEB_PROXY_SECRET if that is set."
    )
    logger.warning(advice)
    return advice
