"""A pool's line of versions: adding one, and going back to an earlier one.

The callers in apply.py check the permissions, hold the write lock and save the pool.
"""

from dataclasses import replace
from datetime import timedelta

from cryptography.fernet import InvalidToken
from django.db.models import Q, QuerySet
from django.utils import timezone

from pools import hookspecs
from pools.models import Pool, PoolVersion, Worker
from pools.secrets import are_withdrawn
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from users.access import Caller
from users.encryption import unseal

Fate = PoolVersion.Fate


def save(pool: Pool, version: PoolVersion) -> str:
    """Makes an applied file the pool's version, and returns the text for the pool's event.

    A version that would build the same workers is updated instead, if it is current and works, or is still in use.
    """
    current = pool.version
    if same := stand_in(pool, version):
        _copy_file(version, same)
        return f"Kept {current}" if same == current else go_back(pool, same)
    if current:
        current.serves_up_to = pool.highest_version
        current.health_check, current.health_interval = pool.health_check, pool.health_interval
        current.fate = "" if current.id == pool.serving_version_id else Fate.SKIPPED
        current.save()
    pool.highest_version += 1
    version.pool, version.number = pool, pool.highest_version
    version.save()
    _make_current(pool, version)
    return f"Applied {version}"


def stand_in(pool: Pool, version: PoolVersion) -> PoolVersion | None:
    """The stored version that `save` would use instead of adding this one."""
    if not (current := pool.version):
        return None
    inputs = _worker_inputs(version)
    if _worker_inputs(current) == inputs:
        return current if not current.failures and _may_stand_for(current, version) else None
    same = (one for one in _earlier_in_use(pool) if _worker_inputs(one) == inputs and _may_stand_for(one, version))
    return next(same, None)


def stored_uploads(pool: Pool, uploads: dict[str, str]) -> dict[str, str] | None:
    """The uploads of a version in use that differ from these at most in their times. Call it outside the write lock."""
    in_use = [pool.version, *_earlier_in_use(pool)] if pool.version else []
    return next((version.uploads for version in in_use if hookspecs.same_files(version.uploads, uploads)), None)


def secrets_of(version: PoolVersion) -> dict[str, str]:
    """The values of the version's secrets, by name. Empty if they cannot be decrypted."""
    try:
        return unseal(version.sealed_secrets)[0] if version.sealed_secrets else {}
    except InvalidToken:
        return {}


def default_target(pool: Pool) -> PoolVersion | None:
    """The version that a rollback goes to: the last before the current one that served, or else the one just before."""
    earlier = _earlier(pool)
    return earlier.exclude(fate=Fate.SKIPPED).first() or earlier.first()


def rollback_target(pool: Pool, number: int | None) -> PoolVersion:
    """Returns the earlier version with that number, or else the default one. Raises Refused if there is none."""
    if not pool.version:
        raise Refused(f"Pool {pool} has no file, so it has no earlier version to go back to.")
    if not (default := default_target(pool)):
        raise Refused(
            f"Pool {pool} is at {pool.version}, and has no earlier version to go back to."
            f" To change it, apply a file: `skyweb pool apply -p {pool} FILE`."
        )
    if found := default if number is None else _earlier(pool).filter(number=number).first():
        return found
    choices = listed(_earlier(pool).values_list("number", flat=True), 10)
    raise Refused(f"Pool {pool} is at {pool.version}, and cannot go back to {number}. Its earlier versions: {choices}.")


def go_back(pool: Pool, version: PoolVersion) -> str:
    """Makes an earlier version current and abandons those after it. Returns the text for the pool's event."""
    outcome = f"Rolled back from {pool.version} to {version}"
    later = pool.versions.filter(number__gt=version.number)
    later.update(fate=Fate.ABANDONED, serves_up_to=None)
    pool.serving_version = pool.versions.filter(fate="").order_by("number").last()
    version.fate, version.failures = "", 0
    version.serves_up_to = version.health_check = version.health_interval = None
    version.save()
    _make_current(pool, version)
    return outcome


def _earlier(pool: Pool) -> QuerySet[PoolVersion]:
    """The versions that the pool can go back to, newest first."""
    number = pool.version.number if pool.version else 0
    return pool.versions.filter(number__lt=number).exclude(fate=Fate.ABANDONED).order_by("-number")


def _earlier_in_use(pool: Pool) -> QuerySet[PoolVersion]:
    has_workers = Q(id__in=pool.workers.filter(state=Worker.State.READY).values("version"))
    return _earlier(pool).filter(has_workers | Q(id=pool.serving_version_id))


def _make_current(pool: Pool, version: PoolVersion) -> None:
    """Sets the pool's version. If it withdraws a right, the old workers that have that right take no more jobs."""
    # The times must rise even if the clock stands still or was set back.
    earliest = pool.version_since + timedelta(microseconds=1) if pool.version_since else version.created_at
    pool.version, pool.version_since = version, max(timezone.now(), earliest)
    in_use = pool.workers.exclude(state=Worker.State.GONE).values("version")
    for old in pool.versions.filter(id__in=in_use, serves_up_to__isnull=False):
        if old.has_real_home > version.has_real_home or old.allows_any_run_options > version.allows_any_run_options:
            old.serves_up_to = None
            old.save(update_fields=["serves_up_to"])


def _copy_file(source: PoolVersion, row: PoolVersion) -> None:
    row.yaml, row.spec_json, row.mode = source.yaml, source.spec_json, source.mode
    row.foreseen_rooms, row.sources = source.foreseen_rooms, source.sources
    row.save()


def _may_stand_for(stored: PoolVersion, applied: PoolVersion) -> bool:
    # What a version may open depends on its author's role, so an admin's file must not keep a member as the author.
    if applied.opens_account and Caller(stored.author).is_admin != Caller(applied.author).is_admin:
        return False
    return not are_withdrawn(stored)


def _worker_inputs(version: PoolVersion) -> object:
    """The parts of a version that shape its workers, for comparing two versions.

    The task's name is left out: it defaults to the file's name, and renaming a file should not replace workers.
    """
    secrets = secrets_of(version) or version.sealed_secrets
    return replace(version.spec.tasks[0], name=""), version.home, version.infra, version.uploads, secrets
