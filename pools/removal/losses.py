"""Says what would be lost if workers or a pool went. The dashboard, the admin, the API and the CLI show the same text.

A sentence changes only if the loss does, and names nothing that the caller may not see.
"""

from collections.abc import Collection, Iterator

from django.db.models import QuerySet

from pools import hookspecs
from pools.models import Pool, Volume, Worker
from pools.providers.registry import class_of
from skyweb.base.wording import count, listed
from skyweb.sizes import size_text
from skyweb.spec.values import split_infra
from users.access import Caller, visible_workspaces
from users.hookspecs import schedules_using

MAX_NAMED = 20


def of_workers(caller: Caller, workers: Collection[Worker]) -> list[str]:
    live = [worker for worker in workers if worker.state != Worker.State.GONE]
    return [*_of_volumes(caller, Volume.objects.filter(worker__in=live)), *_of_outputs(caller, live)]


def of_pool(caller: Caller, pool: Pool) -> list[str]:
    volumes = pool.volumes.exclude(worker__state=Worker.State.GONE)
    sentences = [*_of_volumes(caller, volumes), *_of_outputs(caller, pool.workers.exclude(state=Worker.State.GONE))]
    if schedules := schedules_using(caller, "pool", pool.name, pool.workspace):
        sentences.append(" ".join([f"Pool {pool} will take no more jobs.", *schedules]))
    if pool.stands_for:
        sentences.append(f"Jobs that ask for {listed(pool.stands_for)} will no longer be sent to pool {pool}.")
    return sentences


def of_replaced_machines(volume: Volume) -> list[str]:
    """The warning for a volume in a pool that deletes its machines without asking, as when it shrinks."""
    if not (volume.pool and has_disposable_machines(volume.pool.infra)):
        return []
    return [
        f"Pool {volume.pool} deletes its machines when it shrinks or is updated. Unless {volume.path} is a network"
        f" file system, the files of volume {volume} are destroyed with them."
    ]


def has_disposable_machines(infra: str) -> bool:
    return bool(infra) and class_of(split_infra(infra).kind).disposable


def _of_volumes(caller: Caller, volumes: QuerySet[Volume]) -> Iterator[str]:
    live = volumes.filter(removed_at=None)
    visible = live.filter(workspace__in=visible_workspaces(caller)).order_by("name", "id")
    for volume in (named := visible.select_related("workspace", "pool", "worker")[:MAX_NAMED]):
        subject = f"Volume {volume} of workspace {volume.workspace}"
        if volume.cleanup_job:
            yield f"{subject} is still being deleted, so its files may stay on worker {volume.worker}."
        else:
            schedules = schedules_using(caller, "volume", volume.name, volume.workspace)
            yield " ".join([f"{subject} will be lost to jobs.", _fate_of_files(volume), *schedules])
    if others := live.count() - len(named):
        yield f"{count(others, 'other volume' if named else 'volume')}, not listed here, will be lost to jobs."


def _fate_of_files(volume: Volume) -> str:
    pool = volume.pool
    assert pool
    if volume.worker:
        return f"Its files stay on worker {volume.worker}, and it comes back if that machine joins pool {pool} again."
    if has_disposable_machines(pool.infra):
        return f"Its files are destroyed with the rented machines, unless {volume.path} is a network file system."
    return f"Its files stay in {volume.path}, and it comes back if the pool is made again on those machines."


def _of_outputs(caller: Caller, workers: Collection[Worker]) -> Iterator[str]:
    outputs = hookspecs.unsaved_outputs(workers)
    visible = hookspecs.visible_job_ids(caller, {job for job, _ in outputs})
    if visible:
        size = size_text(sum(size for job, size in outputs if job in visible))
        yield f"The unsaved output of job {listed(sorted(visible), MAX_NAMED)} ({size}) will be lost."
    if hidden := {job for job, _ in outputs} - visible:
        yield f"The unsaved output of {count(len(hidden), 'job')} in a private workspace will be lost."
