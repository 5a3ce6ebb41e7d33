"""The API's routes for signing in and out."""

from typing import Annotated

from django.http import HttpRequest
from ninja import Field, Router, Schema, Status

from skyweb.base.database import writing
from skyweb.base.web.fields import NO_NUL, Body, Text
from skyweb.base.web.pages import server_url
from users import audit
from users.access import Caller, caller_of
from users.passwords.check import MAX_TYPED_PASSWORD, check_password
from users.signin import sessions
from users.signin.authentication import BearerToken
from users.signin.links import create_sign_in_link
from users.tokens.issue import digest_of, new_secret
from users.tokens.verify import bearer_token
from users.web.client_address import describe_origin

router = Router(tags=["sign-in"])


class Credentials(Body):
    username: Text
    password: Annotated[str, Field(max_length=MAX_TYPED_PASSWORD, pattern=NO_NUL)]


class LoginOut(Schema):
    token: str


class LinkOut(Schema):
    url: str


@router.post("/login", auth=None, response=LoginOut)
def log_in(request: HttpRequest, body: Credentials) -> LoginOut:
    """Exchanges a password for a token. Repeated failures get 429."""
    user, secret = check_password(request, body.username, body.password), new_secret()
    sessions.create_login_token(request, Caller(user), digest_of(secret), "password, for a token")
    return LoginOut(token=secret)


@router.post("/logout", auth=BearerToken(), response={204: None})
def log_out(request: HttpRequest) -> Status[None]:
    """Revokes the token that the request is sent with."""
    sessions.revoke_login_token(request, caller_of(request), digest_of(bearer_token(request)))
    return Status(204, None)


@router.post("/login-links", response=LinkOut)
def create_login_link(request: HttpRequest) -> LinkOut:
    """Returns a one-time link that signs a browser in as you."""
    caller = caller_of(request)
    caller.require_own_credentials("sign a browser in")
    sessions.require_can_sign_in(caller.user)
    with writing(wake=None):
        path = create_sign_in_link(caller.user, caller.parent_token_id)
        audit.record(caller, "user.sign-in-link", describe_origin(request))
    return LinkOut(url=server_url(request) + path)
