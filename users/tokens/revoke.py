"""Revokes tokens, together with the tokens and join tokens that were created with them."""

from collections import defaultdict
from collections.abc import Iterable

from django.utils import timezone

from users import hookspecs
from users.models import Token

# SQLite limits the parameters of a statement. Without batches, a token with enough descendants could not be revoked.
BATCH_SIZE = 10_000


def revoke_tokens(ids: Iterable[int], keep: int | None = None) -> int:
    """Revokes these tokens and their descendants, except `keep`, and returns the count. Call it inside `writing`."""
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
        return set(found)  # The usual case, which must not hold the write lock while every token is read.
    # Read all the parents at once. Rotation makes long chains, and a query for each level would be slow. So would a
    # recursive query, for which PostgreSQL may scan the table at each level.
    children = defaultdict(list)
    for token_id, parent_id in Token.objects.exclude(parent=None).values_list("id", "parent_id"):
        children[parent_id].append(token_id)
    for token_id in found:  # The list grows as the loop finds children.
        found += children.pop(token_id, ())
    return set(found)
