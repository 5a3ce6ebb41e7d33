"""What the dashboard and Django admin ask before they change a pool or a worker in a way that loses something."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime

from pools import hookspecs, in_force, versions
from pools.apply import Draft, require_live
from pools.maintenance.actions import describe_replaced, own_drain
from pools.maintenance.coverage import Scope
from pools.models import DEFAULT_POOL, JoinToken, Pool, PoolVersion, Volume, Worker
from pools.removal import losses
from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.confirmation import Question
from skyweb.base.wording import count, listed
from users.access import Caller


def ask_to_apply(caller: Caller, pool: Pool, draft: Draft) -> Question:
    """Its `losses` are empty if the draft changes neither the workers nor any setting."""
    before, after = in_force.spec_in_force(pool), draft.spec
    changes = [
        f"{setting.label} changes from {setting.describe(old)} to {setting.describe(new)}."
        for setting, (old, new) in in_force.differences(before, after).items()
        if pool.infra or (setting.section != "resources" and setting != in_force.SIZE)
    ]
    old, new = (spec.tasks[0].envs | dict.fromkeys(spec.tasks[0].secrets) for spec in (before, after))
    if gone := [name for name in old if name not in new]:
        changes.append(f"The pool will no longer set {listed(gone, 50)}.")
    if changed := [name for name in old if new.get(name, old[name]) != old[name]]:
        changes.append(f"A new value replaces that of {listed(changed, 50)}.")
    changes += draft.exposures
    same = versions.stand_in(pool, draft.version)
    is_replaced = not same or same != pool.version
    if is_replaced:
        changes += _of_changed_secrets(pool.version, draft.version)
        if pool.version:
            changes.append(f"{f'Version {same.number}' if same else 'A new version'} replaces {pool.version}.")
        changes.append(_how_workers_change(pool))
    assert after.pool
    if is_replaced or after.pool.max_workers < pool.max_workers:
        changes += _of_volume_holders(caller, pool, are_all_removed=is_replaced or not after.pool.max_workers)
    notes = _finishing(_workers(pool)) if is_replaced else ["No worker is replaced."]
    return Question(f"Apply this file to pool {pool}?", "Apply", changes, notes)


def ask_to_roll_back(caller: Caller, pool: Pool, to: int | None = None) -> Question:
    target = versions.rollback_target(require_live(pool), to)
    lost = [f"Version {pool.version and pool.version.number} is abandoned. To return to it, apply its file again."]
    if pool.health_check and target.health_check not in (None, pool.health_check):
        lost.append(f"The health check {in_force.quoted(pool.health_check)} gives way to that of {target}.")
    lost += [_how_workers_change(pool), *_of_volume_holders(caller, pool, are_all_removed=True, spared=target)]
    return Question(f"Roll pool {pool} back to {target}?", "Roll back", lost, _finishing(_workers(pool)))


def ask_to_resize(caller: Caller, pool: Pool, workers: int) -> Question | None:
    """Returns None if the pool only grows."""
    lost = []
    if pool.min_workers < pool.max_workers:
        lost.append(f"It no longer scales from {in_force.size_text(pool.min_workers, pool.max_workers)}.")
    if workers < max(pool.size, pool.min_workers):
        lost.append("The workers that are over that size are removed, idle ones first, with what is only on them.")
        lost += _of_volume_holders(caller, pool, are_all_removed=not workers)
    title = f"Resize pool {pool} to {count(workers, 'worker')}?"
    return Question(title, "Resize", lost, _finishing(_workers(pool))) if lost else None


def ask_to_bring_down(caller: Caller, pool: Pool, purge: bool = False) -> Question:
    if pool.name == DEFAULT_POOL:
        raise Refused("The pool `default` cannot be brought down. Remove its workers instead.")
    if pool.removed_at:
        raise Conflict(f"Pool {pool} is down already.")
    jobs = hookspecs.unfinished_job_ids(pool)
    lost = ["Its workers are removed, and its file and settings are forgotten.", *losses.of_pool(caller, pool)]
    if jobs:
        lost.append("Its running and waiting jobs are ended.")
    if purge:
        lost.append("Machines that cannot be reached are forgotten. They may go on running, and costing money.")
    notes = [f"It has {count(len(_workers(pool)), 'worker')} and {count(len(jobs), 'unfinished job')} now."]
    return Question(f"Bring down pool {pool}?", "Bring down", lost, notes)


def ask_to_remove_workers(caller: Caller, workers: Sequence[Worker]) -> Question:
    if gone := [worker.name for worker in workers if worker.state == Worker.State.GONE]:
        raise Conflict(f"Worker {listed(gone)} is gone.")
    is_one, jobs = len(workers) == 1, _jobs_by_worker(workers)
    lost = losses.of_workers(caller, workers)
    if unreachable := [worker.name for worker in workers if worker.lost_at and worker.id in jobs]:
        subject = "It" if is_one else f"Worker {listed(unreachable, losses.MAX_NAMED)}"
        lost.append(
            f"{subject} cannot be reached. Its jobs may start again elsewhere, so be sure that they no longer run."
        )
    if len(jobs) > len(unreachable):
        lost.append(f"{'Its' if is_one else 'Their'} running jobs are stopped, and queued again.")
    notes = [f"{'It runs' if is_one else 'They run'} {count(len(set().union(*jobs.values())), 'job')} now."]
    if any(worker.infra for worker in workers):
        notes.append("Its pool may make another in its place." if is_one else "Their pools may make others.")
    if not all(worker.infra for worker in workers):
        notes.append(
            f"{'Its machine' if is_one else 'A machine that was joined by hand'} needs a join token to return."
        )
    if is_one:
        return Question(f"Remove worker {workers[0]} of pool {workers[0].pool}?", "Remove", lost, notes)
    by_pool = defaultdict(list)
    for worker in workers:
        by_pool[worker.pool.name].append(worker.name)
    names = [f"Pool {pool} loses {listed(sorted(own), len(own))}." for pool, own in sorted(by_pool.items())]
    return Question(f"Remove these {len(workers):,} workers?", "Remove", [*lost, *names], notes)


def ask_to_drain(
    caller: Caller, scope: Scope, evict: bool = True, reason: str = "", at: datetime | None = None
) -> Question:
    """Its `losses` are empty if the drain stops no job and undoes nothing of an earlier drain."""
    earlier = own_drain(scope)
    jobs = _count_jobs([scope] if isinstance(scope, Worker) else _workers(scope))
    lost = describe_replaced(earlier, evict, reason, at) if earlier else []
    evicts_already = earlier and earlier.evict and at == (None if earlier.in_force else earlier.starts_at)
    if evict and not evicts_already and (at or jobs):
        lost.append(f"The jobs that are running {'then' if at else 'now'} are stopped, and queued again.")
    if scope is None and not earlier:
        lost.append(f"No job starts in any pool{' from then on' if at else ''}, until the drain is lifted.")
    subject = f"worker {scope}" if isinstance(scope, Worker) else f"pool {scope}" if scope else "every pool"
    return Question(f"Drain {subject}?", "Drain", lost, [f"It runs {count(jobs, 'job')} now."])


def ask_to_revoke(caller: Caller, token: JoinToken) -> Question:
    lost, notes = ["No more machines can join with it."], ["Workers that have joined with it stay in the pool."]
    return Question(f"Revoke join token {token.id} of pool {token.pool}?", "Revoke", lost, notes)


def _how_workers_change(pool: Pool) -> str:
    if pool.infra:
        return "Its workers are replaced, and what is only on them is lost."
    return "Each worker runs `setup` again when it is idle, which ends the processes of the earlier one."


def _of_changed_secrets(before: PoolVersion | None, after: PoolVersion) -> list[str]:
    if not before:
        return []
    old, new = (versions.secrets_of(one) for one in (before, after))
    changed = [name for name in old if new.get(name, old[name]) != old[name]]
    return [f"A new value replaces that of the secret {listed(changed, 50)}."] if changed else []


def _of_volume_holders(
    caller: Caller, pool: Pool, are_all_removed: bool, spared: PoolVersion | None = None
) -> list[str]:
    """What is lost when the scheduler retires workers. It waits for unsaved outputs, but not for volumes."""
    volumes = Volume.objects.filter(pool=pool, removed_at=None)
    made = pool.workers.exclude(infra="").filter(id__in=volumes.values("worker"))
    lost = losses.of_workers(caller, list(made.exclude(version=spared) if spared else made))
    lost = lost if are_all_removed else [f"If its worker is among those removed: {one}" for one in lost]
    shared = volumes.filter(worker=None).select_related("pool").order_by("name")[: losses.MAX_NAMED]
    return lost + [sentence for volume in shared for sentence in losses.of_replaced_machines(volume)]


def _finishing(workers: Collection[Worker]) -> list[str]:
    jobs = count(_count_jobs(workers), "job")
    return [f"It has {count(len(workers), 'worker')} and runs {jobs} now. Running jobs finish where they are."]


def _workers(pool: Pool | None) -> list[Worker]:
    return list((pool.workers if pool else Worker.objects).exclude(state=Worker.State.GONE).only("id", "pool"))


def _count_jobs(workers: Collection[Worker]) -> int:
    return len(set().union(*_jobs_by_worker(workers).values()))


def _jobs_by_worker(workers: Collection[Worker]) -> dict[int, set[int | None]]:
    jobs = defaultdict(set)
    for worker_id, kind, job_id in hookspecs.work_on([worker.id for worker in workers]) if workers else ():
        if kind == hookspecs.Work.JOB:
            jobs[worker_id].add(job_id)
    return jobs
