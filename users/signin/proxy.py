"""What a trusted proxy says of a request: the client's address, whether it used TLS, and perhaps who it is."""

import logging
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
from users.accounts.actions import enrol
from users.models import User, fold
from users.signin import sessions
from users.web.client_address import address_in

logger = logging.getLogger(__name__)

# Keys of request.META. A client's headers all arrive there under HTTP_, so no client can set these.
SCHEME, VOUCHED_NAME = "skyweb.scheme", "skyweb.vouched_name"
NEW_VISIT_AFTER = timedelta(hours=12)


def forwarded_headers_middleware(respond: Respond) -> Respond:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        if (
            apply_trusted_headers(request)
            or not {"HTTP_X_FORWARDED_FOR", "HTTP_X_FORWARDED_PROTO"} & request.META.keys()
        ):
            return respond(request)
        advice = _advise_once(request.META.get("REMOTE_ADDR", ""))
        response = respond(request)
        if response.status_code == 301 and settings.SECURE_SSL_REDIRECT and _last(request, "PROTO") == "https":
            return HttpResponse(advice, status=400, content_type="text/plain")  # Or the browser would go in circles.
        return response

    return middleware


def user_header_middleware(respond: Respond) -> Respond:
    """The proxy's word holds for one request and beats a cookie, so signing out there signs out here."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        try:
            if user := user_from_header(request):
                request.user = user
        except Refused as error:
            if request.path.startswith(API_PREFIX):
                return JsonResponse({"detail": str(error)}, status=error.status)
            return error_page(request, error.status, str(error))
        return respond(request)

    return middleware


def apply_trusted_headers(request: HttpRequest) -> bool:
    proxy, meta = settings.PROXY, request.META
    if not proxy.networks or not _is_proxy(meta.get("REMOTE_ADDR", "")):
        return False
    if proxy.secret and not constant_time_compare(meta.get("HTTP_X_SKYWEB_PROXY_SECRET", ""), proxy.secret):
        return False
    # Each proxy appends whom it heard from. Left of the first stranger, the list is that stranger's word.
    for hop in reversed(meta.get("HTTP_X_FORWARDED_FOR", "").split(",")):
        if not (address := address_in(hop)):
            break
        meta["REMOTE_ADDR"] = str(address)
        if not _is_proxy(hop):
            break
    if scheme := _last(request, "PROTO"):
        meta[SCHEME] = "https" if scheme in ("https", "wss") else "http"
        if settings.PUBLIC_URL:
            meta["HTTP_HOST"] = urlsplit(settings.PUBLIC_URL).netloc
    if proxy.user_header:
        meta[VOUCHED_NAME] = meta.get(f"HTTP_{proxy.user_header.upper().replace('-', '_')}", "").strip()
    return True


def user_from_header(request: HttpRequest) -> User | None:
    """Raises Refused for a name that may not sign in. A name that is new gets an account."""
    if not (header := request.META.get(VOUCHED_NAME)):
        return None
    try:
        name = header.encode("latin-1").decode()
    except UnicodeError:
        name = header
    if "," in name or not name.isprintable():  # Two headers arrive as one, with a comma.
        raise Forbidden(f"The proxy must send one name in {settings.PROXY.user_header}, and drop the client's own.")
    named = User.objects.filter(folded_name=fold(name))
    if not (user := named.first()):
        with writing(wake=None):
            user = named.first() or enrol(name)
    sessions.require_person(user)
    if not user.last_login or timezone.now() - user.last_login > NEW_VISIT_AFTER:
        sessions.note_sign_in(request, user, "proxy")
    return user


def _is_proxy(text: str) -> bool:
    address = address_in(text)
    return address is not None and any(address in network for network in settings.PROXY.networks)


def _last(request: HttpRequest, name: str) -> str:
    return request.META.get(f"HTTP_X_FORWARDED_{name}", "").rpartition(",")[2].strip().lower()


@lru_cache(maxsize=100)
def _advise_once(peer: str) -> str:
    advice = (
        f"skyweb does not trust the proxy at {peer}. If it is yours, list it in SKYWEB_TRUSTED_PROXIES,"
        " and have it send SKYWEB_PROXY_SECRET if that is set."
    )
    logger.warning(advice)
    return advice
