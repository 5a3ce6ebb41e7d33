"""How the API and the pages show tokens."""

from datetime import datetime

from typing_extensions import TypedDict

from users.models import Token


class TokenOut(TypedDict):
    id: int
    name: str
    user: str
    status: str
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None
    parent_id: int | None


class NewTokenOut(TokenOut):
    token: str
    warnings: list[str]


def token_out(token: Token) -> TokenOut:
    return {
        "id": token.id,
        "name": token.name,
        "user": token.user.username,
        "status": token.status,
        "created_at": token.created_at,
        "expires_at": token.expires_at,
        "last_used_at": token.last_used_at,
        "parent_id": token.parent_id,
    }
