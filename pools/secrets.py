"""A pool version's secrets belong to its author, and are withdrawn when the author is removed."""

from pools.models import PoolVersion
from users.models import Secret, User

SHARED_SCOPES = (f"{Secret.Scope.WORKSPACE}.", f"{Secret.Scope.GLOBAL}.")


def are_withdrawn(version: PoolVersion) -> bool:
    """Whether the version's author has been removed, and the version may hold personal secrets of theirs.

    Any secret counts as personal unless the pool file refers to it with a workspace or global scope.
    """
    references = version.spec.tasks[0].secrets.values() if version.sealed_secrets else ()
    if all(reference and reference.startswith(SHARED_SCOPES) for reference in references):
        return False
    return User.objects.filter(id=version.author_id).exclude(removed_at=None).exists()
