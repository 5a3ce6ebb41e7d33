"""Which existing pools a submission may use, and which of them a task's `infra` pin refers to."""

from contextlib import suppress

from jobs.models import Submission
from pools.access import get_pool_to_launch_in, refuse_job_pool, visible_pools
from pools.models import DEFAULT_POOL, LOCAL, Pool
from pools.providers.registry import is_fixed
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused
from skyweb.spec.values import split_infra
from users.access import Caller
from users.models import Role


def candidate_pools(caller: Caller, submission: Submission) -> list[Pool]:
    """Returns the pool that the submission names, or else every pool that it may use, with `default` first."""
    workspace = submission.workspace
    if submission.named_pool:
        pool = _named_pool(caller, submission)
        if pool.name == DEFAULT_POOL and not workspace.allows_infra("local"):
            raise Forbidden(f"Workspace {workspace} may not use local infra, which includes the pool `default`.")
        if pool.down_requested_at:
            raise Conflict(f"Pool {pool} is being brought down.")
        refuse_job_pool(pool)
        if pool.name != DEFAULT_POOL and pool.workspace_id != submission.workspace_id:
            raise Refused(f"Pool {pool} belongs to workspace {pool.workspace}, not to {submission.workspace}.")
        return [pool]
    visible = visible_pools(Caller(caller.user)).select_related(None).select_related("owner")
    usable = (pool for pool in visible if not pool.down_requested_at and _takes_unnamed_jobs(pool, submission))
    return sorted(usable, key=lambda pool: pool.name != DEFAULT_POOL)


def matches_pin(pool: Pool, pins: set[str]) -> bool:
    """Whether a pin is a name that an admin has mapped to the pool, or names the pool's infra of fixed hosts."""
    infra = LOCAL if pool.name == DEFAULT_POOL else pool.infra.lower()
    kind = split_infra(infra).kind
    names = [*pool.stands_for, *([infra] if pins and is_fixed(kind) else [])]
    return any(
        f"{pin}/".startswith(f"{name}/") or (name.startswith(f"{pin}/") and is_fixed(pin))
        for pin in pins
        for name in names
    )


def _named_pool(caller: Caller, submission: Submission) -> Pool:
    with suppress(NotFound):
        if (pool := get_pool_to_launch_in(caller, submission.named_pool)).id == submission.pool_id:
            return pool
    raise Conflict(
        f"The pool {submission.named_pool} that was named at the launch has been deleted, or you may not use it."
        " Launch or schedule the file again to choose a current pool."
    )


def _takes_unnamed_jobs(pool: Pool, submission: Submission) -> bool:
    """Whether the pool may get a submission that does not name it."""
    if pool.name == DEFAULT_POOL:
        return submission.workspace.allows_infra("local")
    # A pool's owner can read its jobs' code and secrets, so another member's pool gets only the jobs that name it.
    trusted = pool.owner is None or pool.owner.role == Role.ADMIN or pool.owner_id == submission.owner_id
    # An admin who maps cloud or GPU names to a pool (`stands_for`) has chosen to trust it.
    trusted = trusted or bool(pool.stands_for)
    return trusted and pool.workspace_id == submission.workspace_id
