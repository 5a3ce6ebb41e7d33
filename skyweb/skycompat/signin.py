"""Authenticates the `sky` client: by a bearer token, a password in the server's URL, or `sky api login`'s cookie."""

import base64
import hashlib
import json
import re
import time
from contextlib import suppress
from datetime import timedelta

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.utils import timezone
from django.utils.crypto import salted_hmac

from skyweb.base.database import writing
from skyweb.base.errors import NotFound, Refused
from skyweb.skycompat import versions
from users.access import Caller, caller_of
from users.models import Token, User
from users.passwords.check import check_password
from users.signin import sessions
from users.tokens.issue import SKY_LOGIN_NAME, digest_of, new_secret
from users.tokens.verify import bearer_token, caller_for_token
from users.web.client_address import throttled_address

COOKIE = "skyweb_sky_token"
# How long an approved `sky api login` can fetch its token. The client polls for the same time.
CLAIM_WINDOW = timedelta(minutes=5)
PASSWORD_CACHE_SECONDS = 300
# Basic auth sends the password with every call, and hashing it is slow, so successful checks are cached.
# HMAC of the address and credentials -> (user id, password hash, expiry by time.monotonic). An entry counts only while
# the hash is still the user's, so a password change voids it.
_password_cache: dict[str, tuple[int, str, float]] = {}


def user_id(owner_id: int) -> str:
    """Returns a user's id as the client shows it, in place of SkyPilot's user hash."""
    return f"u{owner_id:07}"


def credential_of(request: HttpRequest) -> str:
    """Returns the token or password that the request carries."""
    return bearer_token(request) or _basic_auth(request)[1] or request.COOKIES.get(COOKIE, "")


def authenticate(request: HttpRequest) -> Caller | None:
    """Returns the caller, or None. Streams call this repeatedly, so that they end when the credentials are revoked."""
    username, password = _basic_auth(request)
    if not password:
        return caller_for_token(secret) if (secret := credential_of(request)) else None
    # The cache key includes the client's IP address. Otherwise an attacker whose address is locked out could test
    # unlimited guesses against the entries that other addresses cached.
    key, now = _hmac(f"{throttled_address(request)} {username}:{password}"), time.monotonic()
    known_id, known_hash, expires = _password_cache.get(key, (0, "", 0))
    user = User.objects.filter(id=known_id, password=known_hash, is_active=True).first() if now < expires else None
    if user is None:
        try:
            user = check_password(request, username, password)
        except Refused:
            return None
        if len(_password_cache) > 10_000:
            _password_cache.clear()
    _password_cache[key] = user.id, user.password, now + PASSWORD_CACHE_SECONDS
    return Caller(user)


def health(request: HttpRequest) -> HttpResponse:
    """Returns 200 even without credentials. After a 401, the client would not learn the version or offer a login."""
    caller, headers = authenticate(request), versions.headers_for(request)
    return JsonResponse(
        {
            "status": "healthy" if caller else "needs_auth",
            "api_version": headers[versions.API_HEADER],
            "version": headers[versions.RELEASE_HEADER],
            "commit": "skyweb",
            "user": caller and {"id": user_id(caller.user.id), "name": caller.user.username},
        }
    )


def authorize(request: HttpRequest) -> HttpResponse:
    """The page on which a signed-in user approves a `sky api login`."""
    challenge = request.GET.get("code_challenge", "")
    if not re.fullmatch(r"[A-Za-z0-9_-]{43}", challenge):
        raise Refused("This link is incomplete. Copy the whole link that `sky api login` printed.")
    if approved := request.method == "POST":
        # Store the token with a placeholder digest that matches no secret. `claim_token` later gives it a real secret.
        sessions.create_login_token(request, caller_of(request), _hmac(challenge), "browser, for the sky client")
    return render(request, "users/signin/approve.html", {"command": "sky api login", "approved": approved})


def claim_token(request: HttpRequest) -> HttpResponse:
    """Gives the token of an approved `sky api login` to the client that started the login, once.

    The approval link holds only a hash of `code_verifier` (PKCE), so someone who sees the link cannot get the token.
    """
    hashed = hashlib.sha256(request.GET.get("code_verifier", "").encode()).digest()
    digest = _hmac(base64.urlsafe_b64encode(hashed).decode().rstrip("="))
    approved, secret = (
        Token.objects.filter(digest=digest, created_at__gt=timezone.now() - CLAIM_WINDOW),
        new_secret(),
    )
    if token := approved.first():
        with writing(wake=None):
            if approved.update(digest=digest_of(secret), name=SKY_LOGIN_NAME):
                grant = {"v": 1, "user": user_id(token.user_id), "cookies": {COOKIE: secret}}
                return JsonResponse({"token": base64.b64encode(json.dumps(grant).encode()).decode()})
    raise NotFound("Nobody has approved this sign-in yet.")


def _basic_auth(request: HttpRequest) -> tuple[str, str]:
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            pair = base64.b64decode(encoded)
            try:
                text = pair.decode()
            except UnicodeError:  # The client sends UTF-8 with uploads, and Latin-1 with its other calls.
                text = pair.decode("latin-1")
            username, _, password = text.partition(":")
            if "\0" not in text:
                return username, password
    return "", ""


def _hmac(text: str) -> str:
    return salted_hmac("sky sign-in", text, algorithm="sha256").hexdigest()
