"""Revokes tokens, together with the tokens and join tokens that were created with them."""

from collections import defaultdict
from collections.abc import Iterable

from django.utils import timezone

from users import hookspecs
from users.models import Token

# Token ids in one SQL statement. SQLite limits a statement's parameters, and a token may have more descendants.
BATCH_SIZE = 10_000


def revoke_tokens(ids: Iterable[int], keep: int | None = None) -> int:
    """Revokes these tokens and their descendants, except the id `keep`, and returns how many were newly revoked.

    Call this inside a `writing()` transaction, so that no child can be created meanwhile and missed.
    """
    ended = [token_id for token_id in with_descendants(ids) if token_id != keep]
    now, revoked = timezone.now(), 0
    for start in range(0, len(ended), BATCH_SIZE):
        batch = ended[start : start + BATCH_SIZE]
        hookspecs.revoke_join_tokens(batch)
        revoked += Token.objects.filter(id__in=batch, revoked_at=None).update(revoked_at=now)
    return revoked


def with_descendants(ids: Iterable[int]) -> set[int]:
    """Returns `ids` with the ids of their children, grandchildren and so on."""
    found = list(ids)
    if len(found) <= BATCH_SIZE and not Token.objects.filter(parent__in=found).exists():
        # Usually there are no children. Return early, to avoid reading every token while holding the write lock.
        return set(found)
    # Read every (token, parent) pair in one query. Repeated rotation makes long chains of parents, so a query for each
    # generation would be slow. So would a recursive query, for which PostgreSQL may scan the table at each step.
    children = defaultdict(list)
    for token_id, parent_id in Token.objects.exclude(parent=None).values_list("id", "parent_id"):
        children[parent_id].append(token_id)
    for token_id in found:  # The list grows as the loop finds children.
        found += children.pop(token_id, ())
    return set(found)
