"""Carries a new secret, such as a token, from the request that made it to the page that shows it.

The page is reached by a redirect, so a reload shows the same secret and makes no other. The session stores the secret
encrypted, and only the page's address has the key, so neither the database nor a proxy's log reveals it.
"""

import json
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

MINUTES = 10


def redirect_with_secret(request: HttpRequest, secret: Any, route: str, *args: object) -> HttpResponse:
    """Redirects to the named route, where `new_secret` returns `secret`, which may be any JSON value."""
    key = Fernet.generate_key()
    request.session["new_secret"] = Fernet(key).encrypt(json.dumps(secret).encode()).decode()
    return redirect(reverse(route, args=args, query={"new": key.decode()}))


def new_secret(request: HttpRequest) -> Any:
    """Returns the secret that the page's address has the key to, or None."""
    if "new" not in request.GET:
        return None
    try:
        return json.loads(Fernet(request.GET["new"]).decrypt(request.session.get("new_secret", ""), MINUTES * 60))
    except (InvalidToken, ValueError):
        messages.warning(request, f"Only the newest token is shown, for {MINUTES} minutes, where it was made.")
        return None
