"""A pool version's secrets belong to its author, and are withdrawn when the author is removed."""

from collections.abc import Mapping
from dataclasses import replace

from pools.models import Pool, PoolVersion
from skyweb.base.wording import listed
from skyweb.spec.values import Parsed, Spec
from users.access import Caller
from users.models import Secret, User
from users.secrets.references import stored_secrets

SHARED_SCOPES = (f"{Secret.Scope.WORKSPACE}.", f"{Secret.Scope.GLOBAL}.")


def are_withdrawn(version: PoolVersion) -> bool:
    """Whether the version may hold personal secrets of a removed user: its author, or one in `secrets_from`.

    Any secret counts as personal unless the pool file refers to it with a workspace or global scope.
    """
    references = version.spec.tasks[0].secrets.values() if version.sealed_secrets else ()
    if all(reference and reference.startswith(SHARED_SCOPES) for reference in references):
        return False
    return User.objects.filter(id__in=[version.author_id, *version.secrets_from]).exclude(removed_at=None).exists()


def with_values(parsed: Parsed, values: Mapping[str, str]) -> Parsed:
    """Returns the pool file as if these secrets had been given with `--secret`."""
    task = parsed.spec.tasks[0]
    spec = replace(parsed.spec, tasks=(replace(task, secrets=task.secrets | dict.fromkeys(values)),))
    return replace(parsed, spec=spec, secret_values=(parsed.secret_values[0] | dict(values),))


def describe_exposed(caller: Caller, pool: Pool, spec: Spec) -> list[str]:
    """Returns a warning if applying `spec` puts personal secrets of the caller into another user's pool."""
    if not pool.owner or pool.owner == caller.user or pool.owner.removed_at:
        return []
    found = stored_secrets(caller, pool.workspace, spec).values()
    names = sorted({secret.name for secret in found if secret.scope == Secret.Scope.PERSONAL})
    warning = (
        f"Your personal secret {listed(names, 50)} goes into pool {pool}, where its owner {pool.owner} can read it."
    )
    return [warning] if names else []
