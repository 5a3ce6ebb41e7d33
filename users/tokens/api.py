"""The API's routes for tokens."""

from datetime import timedelta

from django.http import HttpRequest
from ninja import Field, Query, Router, Status

from skyweb.base.errors import Refused
from skyweb.base.web.fields import Body, Id, Text
from skyweb.base.web.paging import Paging, list_of
from users.access import caller_of, get_user, visible_tokens
from users.tokens import actions
from users.tokens.replies import NewTokenOut, TokenOut, token_out

router = Router(tags=["tokens"])


class TokenIn(Body):
    name: Text
    user: Text | None = Field(None, description="Only an admin may name another user.")
    expires_in: float | None = Field(None, ge=1, le=actions.MAX_LIFETIME.total_seconds(), description="Seconds.")


@router.get("/tokens", response=list_of("tokens", TokenOut))
def list_tokens(
    request: HttpRequest, paging: Query[Paging], user: Text | None = None, all_users: bool = False
) -> object:
    """Lists your tokens that are not revoked, newest first. An admin may list another user's, or all users'."""
    caller = caller_of(request)
    found = visible_tokens(caller).filter(revoked_at=None)
    if user and all_users:
        raise Refused("Give either user or all_users.")
    if all_users:
        caller.require_admin("list all users' tokens")
    else:
        found = found.filter(user=get_user(caller, user) if user else caller.user)
    return paging.page("tokens", found, lambda page: list(map(token_out, page)))


@router.post("/tokens", response={201: NewTokenOut})
def create_token(request: HttpRequest, body: TokenIn) -> Status[NewTokenOut]:
    """Creates a token. Its secret is shown only in this response.

    The new token expires and is revoked with the token that creates it, unless that token came from a person's sign-in.
    """
    lifetime = timedelta(seconds=body.expires_in) if body.expires_in else None
    return _new_token_response(actions.create_token(caller_of(request), body.name, body.user, lifetime))


@router.post("/tokens/{int:token_id}/rotate", response={201: NewTokenOut})
def rotate_token(request: HttpRequest, token_id: Id) -> Status[NewTokenOut]:
    """Revokes the token, and creates another with the same name and lifetime."""
    return _new_token_response(actions.rotate_token(caller_of(request), token_id))


@router.delete("/tokens/{int:token_id}", response=TokenOut)
def revoke_token(request: HttpRequest, token_id: Id) -> TokenOut:
    """Revokes the token, and the tokens and browser sessions that were created with it."""
    return token_out(actions.revoke_token(caller_of(request), token_id))


def _new_token_response(issued: actions.Issued) -> Status[NewTokenOut]:
    return Status(201, {**token_out(issued.token), "token": issued.secret, "warnings": issued.warnings})
