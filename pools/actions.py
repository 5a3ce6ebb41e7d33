"""Users' changes to pools and workers, except those in apply.py. They only write rows, which the scheduler acts on."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils import timezone

from pools import hookspecs
from pools.access import require_pool_owner
from pools.models import DEFAULT_POOL, LOCAL, Drain, Pool, PoolEvent, Worker
from pools.providers.registry import provider_for
from pools.workers import server_machine
from pools.workers.join import JOIN_TOKEN_LIFETIME, issue_join_token
from skyweb import protocol, shared_paths
from skyweb.addresses import is_loopback
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused
from skyweb.base.wording import count, listed
from skyweb.sizes import size_text
from users import audit
from users.access import Caller, get_workspace
from users.models import DEFAULT_WORKSPACE
from users.tokens.issue import expiry_for

POOL_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")


@dataclass(frozen=True)
class Invitation:
    """A new join token, and the command that uses it to join a machine to the pool."""

    id: int
    token: str
    expires_at: datetime
    join_command: str


def create_pool(caller: Caller, name: str, workspace: str | None = None) -> Pool:
    """Creates an empty pool, which machines join by hand."""
    caller.require_member("make pools")
    if not POOL_NAME.fullmatch(name):
        raise Refused(
            f"{name!r} cannot name a pool. Use up to 63 letters, digits and `-_.`, with a letter first"
            " and a letter or digit last."
        )
    if re.fullmatch("job-[0-9]+", name):
        raise Refused(f"A name like {name} is reserved for a job's own machines. Choose another.")
    with writing():
        if Pool.objects.filter(name=name, removed_at=None).exists():
            raise Conflict(f"The name {name} is taken. Choose another.")
        owning = get_workspace(caller, workspace or DEFAULT_WORKSPACE)
        pool = Pool.objects.create(name=name, owner=caller.user, workspace=owning)
        record_event(caller, pool, "pool.create", "Created.")
    return pool


def set_health_check(caller: Caller, pool: Pool, script: str, interval: float) -> None:
    require_pool_owner(caller, pool)
    with writing():
        if script:
            require_may_set_script(caller, pool)
        Pool.objects.filter(id=pool.id).update(health_check=script, health_interval=interval)
        in_use = pool.workers.exclude(state=Worker.State.GONE).values("version")
        pool.versions.filter(id__in=in_use).update(health_check=None, health_interval=None)
        pool.workers.exclude(unhealthy="").update(unhealthy="")
        record_event(caller, pool, "pool.health", "Health check set." if script else "Health check removed.")


def require_may_set_script(caller: Caller, pool: Pool) -> None:
    """Raises Forbidden for a non-admin if any worker of the pool, now or later, is for admins only."""
    if caller.is_admin:
        return
    on_server_workers = list(pool.workers.filter(on_server=True).exclude(state=Worker.State.GONE))
    is_closed = any(worker.admins_only for worker in on_server_workers if worker.token_digest)
    opens_account = bool(pool.version and pool.version.opens_account)
    if is_closed or ((on_server_workers or pool.infra == LOCAL) and server_machine.admins_only(opens_account)):
        raise Forbidden(server_machine.refusal())
    if pool.infra and provider_for(pool.infra).as_server:
        raise Forbidden(f"Only an admin may set a script on {pool.infra}, where it runs as the server's user.")


def set_shared_paths(caller: Caller, pool: Pool, paths: Iterable[str]) -> None:
    """Replaces the paths that are open to the pool's jobs. Running jobs and setups keep those that they started with.

    Removing is for admins too, because a read-only entry may be all that protects its path.
    """
    caller.require_admin("change the paths that are open to a pool's jobs")
    if pool.job_id:
        raise Refused(f"Pool {pool} holds the machines that were made for one job. Use SKYWEB_SHARED_PATHS for those.")
    try:
        pool.shared_paths = shared_paths.checked(paths)
    except ValueError as error:
        raise Refused(str(error)) from None
    with writing():
        Pool.objects.filter(id=pool.id).update(shared_paths=pool.shared_paths)
        record_event(caller, pool, "pool.paths", f"Shared paths: {', '.join(pool.shared_paths) or 'none'}.")


def set_preemption(caller: Caller, pool: Pool, enabled: bool) -> None:
    require_pool_owner(caller, pool)
    with writing():
        Pool.objects.filter(id=pool.id).update(preemption=enabled)
        record_event(caller, pool, "pool.preemption", f"Preemption is {'on' if enabled else 'off'}.")


def bring_down(
    caller: Caller, pool: Pool, force: bool = False, purge: bool = False, discard_unsaved: bool = False
) -> None:
    """Requests the pool's removal. `force` ends its jobs, and `purge` forgets machines that cannot be reached."""
    require_pool_owner(caller, pool)
    if pool.name == DEFAULT_POOL:
        raise Refused("The pool `default` cannot be brought down. Remove its workers instead.")
    with writing():
        jobs = hookspecs.unfinished_job_ids(pool)
        if jobs and not force:
            raise Conflict(
                f"Pool {pool} has {count(len(jobs), 'unfinished job')}: {listed(jobs, 20)}."
                " Wait for them, cancel them, or pass --force to end them."
            )
        _give_up_unsaved(caller, f"Pool {pool}", list(pool.workers.exclude(state=Worker.State.GONE)), discard_unsaved)
        requested_at = pool.down_requested_at or timezone.now()
        Pool.objects.filter(id=pool.id).update(down_requested_at=requested_at, purge=purge or pool.purge)
        record_event(caller, pool, "pool.down", "Brought down" + f", ending job {listed(jobs)}" * bool(jobs) + ".")


def create_join_token(
    caller: Caller, pool: Pool, server_url: str, lifetime: timedelta = JOIN_TOKEN_LIFETIME
) -> Invitation:
    """The join token expires after `lifetime`, but no later than the API token that creates it."""
    caller.require_own_credentials("make join tokens")
    require_pool_owner(caller, pool)
    if pool.job_id:
        raise Refused(f"Pool {pool} holds the machines that were made for one job, so no other can join it.")
    with writing(wake=None):
        token, secret = issue_join_token(pool, lifetime, created_by=caller.user, parent_id=caller.parent_token_id)
        if (limit := expiry_for(caller, None)) and limit < token.expires_at:
            token.expires_at = limit
            token.save(update_fields=["expires_at"])
        record_event(caller, pool, "pool.token", f"Join token {token.id} made.")
    return Invitation(token.id, secret, token.expires_at, join_command(server_url, pool, secret))


def revoke_join_token(caller: Caller, pool: Pool, token_id: int) -> None:
    """Workers that have already joined with the token stay in the pool."""
    require_pool_owner(caller, pool)
    with writing(wake=None):
        if not pool.join_tokens.filter(id=token_id).update(revoked_at=timezone.now()):
            raise NotFound(f"Pool {pool} has no join token {token_id}.")
        record_event(caller, pool, "pool.token.revoke", f"Join token {token_id} revoked.")


def remove_worker(caller: Caller, worker: Worker, discard_unsaved: bool = False) -> None:
    remove_workers(caller, [worker], discard_unsaved)


def remove_workers(caller: Caller, workers: list[Worker], discard_unsaved: bool = False) -> None:
    """Asks the scheduler to evict the workers' jobs and remove them.

    If a worker is lost, the caller thereby confirms that its jobs are no longer running.
    """
    for worker in workers:
        require_pool_owner(caller, worker.pool)
    rows = Worker.objects.filter(id__in=[worker.id for worker in workers])
    with writing():
        if gone := list(rows.filter(state=Worker.State.GONE).values_list("name", flat=True)):
            raise Conflict(f"Worker {listed(gone)} is gone.")
        _give_up_unsaved(caller, f"Worker {listed(worker.name for worker in workers)}", workers, discard_unsaved)
        rows.update(removal_requested_at=timezone.now(), evict=True)
        # A drain ends with its worker, and spares its successor.
        Drain.objects.filter(worker__in=workers).update(host="")
        for worker in workers:
            record_event(caller, worker.pool, "worker.remove", f"Worker {worker} was asked to go.", worker)


def join_command(server_url: str, pool: Pool, secret: str) -> str:
    folder = f"~/.skyweb-agent/{pool.name}"
    trust = " --allow-http" if server_url.startswith("http://") and not is_loopback(server_url) else ""
    return (
        f"mkdir -p {folder} && curl -fsS {shlex.quote(server_url + protocol.AGENT_BUNDLE)} -o {folder}/agent.pyz &&"
        f" SKYWEB_JOIN_TOKEN={secret} python3 {folder}/agent.pyz --url {shlex.quote(server_url)} --dir {folder}{trust}"
    )


def record_event(caller: Caller, pool: Pool, action: str, message: str, worker: Worker | None = None) -> None:
    """Adds both a pool event and an audit record."""
    PoolEvent.objects.create(pool=pool, worker=worker, actor=caller.user.username, message=message)
    audit.record(caller, action, f"{pool}: {message}")


def _give_up_unsaved(caller: Caller, subject: str, workers: list[Worker], discard: bool) -> None:
    """Discards the outputs that are only on these workers. Without `discard`, raises Conflict if there are any."""
    if not (outputs := hookspecs.unsaved_outputs(workers)):
        return
    size, jobs = size_text(sum(size for _, size in outputs)), listed(sorted({job for job, _ in outputs}), 20)
    if not discard:
        raise Conflict(
            f"{subject} holds the only copy of the output of job {jobs} ({size}), which is not saved yet."
            " Wait until it is, or pass --discard-unsaved to lose it."
        )
    hookspecs.discard_unsaved_outputs(caller, workers)
    audit.record(caller, "output.discard", f"{subject}: the unsaved output of job {jobs}")
