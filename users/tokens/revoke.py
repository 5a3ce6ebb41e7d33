"""Revokes tokens, together with everything that was created with them."""

from collections.abc import Iterable

from django.utils import timezone

from skyweb.base.db import sql
from users import usage


def with_descendants(ids: Iterable[int]) -> set[int]:
    """Those ids, and the ids of all that was made with them, at any depth."""
    family = """WITH RECURSIVE family (id) AS (
        SELECT id FROM users_token WHERE id IN %s
        UNION SELECT made.id FROM users_token made JOIN family ON made.parent_id = family.id
    ) SELECT id FROM family"""
    return {token_id for (token_id,) in sql.values(family, list(ids))}


def revoke_tokens(ids: Iterable[int], keep: int | None = None) -> int:
    """With the tokens and join tokens made with them, but for `keep`. Call it inside `writing`. Gives a count."""
    ended = {token_id for token_id in with_descendants(ids) if token_id != keep}
    now = timezone.now()
    usage.revoke_join_tokens(ended)
    statement = "UPDATE users_token SET revoked_at = %s WHERE id IN %s AND revoked_at IS NULL RETURNING id"
    return len(sql.values(statement, now, ended))
