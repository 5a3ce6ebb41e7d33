"""A pool's secrets are its author's, and end with the author's account."""

from pools.models import PoolVersion
from users.models import Secret, User

SHARED = (f"{Secret.Scope.WORKSPACE}.", f"{Secret.Scope.GLOBAL}.")


def are_withdrawn(version: PoolVersion) -> bool:
    """A reference without a scope may have meant a personal secret, so only one with a shared scope outlasts them."""
    references = version.spec.tasks[0].secrets.values() if version.sealed_secrets else ()
    if all(reference and reference.startswith(SHARED) for reference in references):
        return False
    return User.objects.filter(id=version.author_id).exclude(removed_at=None).exists()
