"""Who is calling: by token, by the cookie that a browser's approval gives, or by the password in the address."""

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
from users import tokens
from users.access import Caller, caller_of
from users.models import Token, User
from users.signin import sessions
from users.signin.addresses import throttled_address
from users.signin.passwords import check_password

COOKIE = "skyweb_sky_token"
TO_CLAIM = timedelta(minutes=5)  # As long as the client polls.
REMEMBER_SECONDS = 300
# A password comes with every call, and checking one is slow on purpose. Keyed hash -> user id, their hash, until when.
_checked: dict[str, tuple[int, str, float]] = {}


def user_id(owner_id: int) -> str:
    return f"u{owner_id:07}"


def credential_of(request: HttpRequest) -> str:
    """The token or the password that the call came with."""
    return tokens.bearer_token(request) or _basic(request)[1] or request.COOKIES.get(COOKIE, "")


def identify(request: HttpRequest) -> Caller | None:
    """A stream asks again and again, so that it ends with its credentials."""
    username, password = _basic(request)
    if not password:
        return tokens.caller_with(secret) if (secret := credential_of(request)) else None
    # By address too, or a stranger who is locked out could go on guessing against what is remembered.
    key, now = _keyed(f"{throttled_address(request)} {username}:{password}"), time.monotonic()
    known_id, known_hash, until = _checked.get(key, (0, "", 0))
    user = User.objects.filter(id=known_id, password=known_hash, is_active=True).first() if now < until else None
    if user is None:
        try:
            user = check_password(request, username, password)
        except Refused:
            return None
        if len(_checked) > 10_000:
            _checked.clear()
    _checked[key] = user.id, user.password, now + REMEMBER_SECONDS
    return Caller(user)


def health(request: HttpRequest) -> HttpResponse:
    """A stranger gets 200 too: a 401 would hide the version, and the client would not offer the browser."""
    caller, told = identify(request), versions.headers_for(request)
    return JsonResponse(
        {
            "status": "healthy" if caller else "needs_auth",
            "api_version": told[versions.API_HEADER],
            "version": told[versions.RELEASE_HEADER],
            "commit": "skyweb",
            "user": caller and {"id": user_id(caller.user.id), "name": caller.user.username},
        }
    )


def authorize(request: HttpRequest) -> HttpResponse:
    challenge = request.GET.get("code_challenge", "")
    if not re.fullmatch(r"[A-Za-z0-9_-]{43}", challenge):
        raise Refused("This address is cut short. Copy the whole of what `sky api login` printed.")
    if approved := request.method == "POST":
        # No secret has this digest, so the token is of no use until it is claimed.
        sessions.start_token(request, caller_of(request), _keyed(challenge), "browser, for the sky client")
    return render(request, "users/signin/approve.html", {"command": "sky api login", "approved": approved})


def claim(request: HttpRequest) -> HttpResponse:
    """Gives the approved token, once, to the one who knows what the challenge is the hash of."""
    hashed = hashlib.sha256(request.GET.get("code_verifier", "").encode()).digest()
    digest = _keyed(base64.urlsafe_b64encode(hashed).decode().rstrip("="))
    approved, secret = (
        Token.objects.filter(digest=digest, created_at__gt=timezone.now() - TO_CLAIM),
        tokens.new_secret(),
    )
    if token := approved.first():
        with writing(wake=None):
            if approved.update(digest=tokens.digest_of(secret), name="sky api login"):
                grant = {"v": 1, "user": user_id(token.user_id), "cookies": {COOKIE: secret}}
                return JsonResponse({"token": base64.b64encode(json.dumps(grant).encode()).decode()})
    raise NotFound("Nobody has approved this sign-in yet.")


def _basic(request: HttpRequest) -> tuple[str, str]:
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            pair = base64.b64decode(encoded)
            try:
                text = pair.decode()
            except UnicodeError:  # The client's calls use Latin-1, and its uploads UTF-8.
                text = pair.decode("latin-1")
            username, _, password = text.partition(":")
            if "\0" not in text:
                return username, password
    return "", ""


def _keyed(text: str) -> str:
    return salted_hmac("sky sign-in", text, algorithm="sha256").hexdigest()
