"""Creates, rotates and revokes API tokens for a caller."""

from dataclasses import dataclass
from datetime import timedelta

from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused
from users import audit
from users.access import Caller, get_token, get_user
from users.models import Token, User
from users.tokens.issue import digest_of, new_secret, store_token
from users.tokens.revoke import revoke_tokens, with_descendants

MAX_NAME = 100
MAX_LIFETIME = timedelta(days=3650)
SIGN_IN_ADVICE = "sign in by password or single sign-on first"


@dataclass(frozen=True)
class Issued:
    """A new token with its secret. The secret is not stored, so this is the only chance to show it."""

    token: Token
    secret: str

    @property
    def warnings(self) -> list[str]:
        """Tells the user when the new token has a parent, and so may stop working sooner than they expect."""
        if not (parent := self.token.parent):
            return []
        if parent.revoked_at:
            expiry = f"It expires when token {parent.id} would have: a token cannot extend its life by rotating itself."
            return [f"{expiry} For a full lifetime, {SIGN_IN_ADVICE}."] if parent.expires_at else []
        return [f"It ends with token {parent.id} ({parent.name}), which created it. To avoid that, {SIGN_IN_ADVICE}."]


def create_token(caller: Caller, name: str, username: str | None = None, lifetime: timedelta | None = None) -> Issued:
    caller.require_own_credentials("make tokens")
    name = name.strip()
    if not 1 <= len(name) <= MAX_NAME or not name.isprintable():
        raise Refused(f"name: use 1 to {MAX_NAME} printable characters, to say where the token is used.")
    with writing(wake=None):
        user = caller.user if username is None else get_user(caller, username)
        issued = _issue(caller, user, name, lifetime)
        audit.record(caller, "token.create", _describe(issued.token))
    return issued


def rotate_token(caller: Caller, token_id: int) -> Issued:
    """Revokes a token, and creates another with the same name and lifetime.

    When a token rotates itself, it becomes the parent of the new one. So a thief cannot extend a stolen token by
    rotating it, and revoking the old token again also revokes the new one.
    """
    with writing(wake=None):
        old = get_token(caller, token_id)
        if old.revoked_at:
            raise Conflict(f"Token {old.id} has been revoked. Make a new one.")
        if caller.parent_token_id in with_descendants([old.id]) - {old.id}:
            raise Conflict(
                f"Your token ends with token {old.id}, so rotating that token would revoke both yours and the new one."
                " Sign in to rotate it."
            )
        lifetime = old.expires_at - old.created_at if old.expires_at else None
        is_sign_in = old.is_sign_in and old.user == caller.user and caller.parent_token_id is None
        issued = _issue(caller, old.user, old.name, lifetime, is_sign_in)
        revoke_tokens([old.id], keep=issued.token.id)
        audit.record(caller, "token.rotate", f"{_describe(old)}, replaced by {issued.token.id}")
    return issued


def revoke_token(caller: Caller, token_id: int) -> Token:
    """Revokes a token, and the tokens and sessions created with it. Streams opened with them end within seconds."""
    with writing(wake=None):
        token = get_token(caller, token_id)
        if revoke_tokens([token.id]):
            audit.record(caller, "token.revoke", _describe(token))
        return get_token(caller, token_id)


def _issue(caller: Caller, user: User, name: str, lifetime: timedelta | None, is_sign_in: bool = False) -> Issued:
    if not user.is_active:
        raise Conflict(f"{user} is deactivated, so a token would not work. Activate them first.")
    secret = new_secret()
    return Issued(store_token(caller, user, name, digest_of(secret), lifetime, is_sign_in=is_sign_in), secret)


def _describe(token: Token) -> str:
    return f"{token.id} ({token.name}) of {token.user}"
