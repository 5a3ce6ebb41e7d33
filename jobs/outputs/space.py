"""Measures and frees the space that outputs take on the server's disk."""

import contextlib
from collections.abc import Iterable, Mapping

from django.db.models import Q
from django.utils import timezone

from jobs.models import Event, GangSave, Job, Output, Snapshot, Task
from jobs.models.retention import mark_changed, mark_removed
from jobs.outputs import holds, selection, unsaved
from jobs.outputs.gangs import state as gang_state
from jobs.states import UNFINISHED
from jobs.storage import chunks
from jobs.storage.chunks import Scope
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Forbidden
from users import audit
from users.access import Caller


def delete(caller: Caller, job: Job) -> int:
    """Deletes the outputs of all the job's tasks, and returns the bytes freed. Repeating it changes nothing."""
    require_deletable(caller, job)
    return erase(job.id, caller)


def require_deletable(caller: Caller, job: Job) -> None:
    if not caller.may_change(job.owner_id):
        raise Forbidden(f"Only its owner or an admin may delete the output of job {job.id}.")
    if job.status in UNFINISHED:
        raise Conflict(f"Job {job.id} has not ended, and may need its output. Wait, or cancel it.")


def erase(job_id: int, by: Caller | None = None) -> int:
    """Deletes a job's outputs and returns the bytes freed. What another try of the job shares with it stays.

    `by` is the caller to record in the audit log and the job's events. Retention passes none, and records the removal
    itself.
    """
    job, now = Job.objects.get(id=job_id), timezone.now()
    lineage = job.lineage
    with Scope.of_outputs(lineage).locked():
        size_before = _size_of_lineage(lineage)
        with writing(wake=None):
            on_workers = unsaved.kept(job=job_id)
            has_any = Q(snapshots__isnull=False) | Q(id__in=on_workers.values("allocation__task"))
            saved = Task.objects.filter(has_any, job=job_id, output=None).distinct()
            Output.objects.bulk_create([Output(task=task) for task in saved])
            unsaved.close(on_workers, unsaved.Outcome.DISCARDED, now, by.user.username if by else "")
            if Snapshot.objects.filter(task__job=job_id).delete()[0]:
                record_change(job, but_itself=True)
            GangSave.objects.filter(task__job=job_id).delete()
            present = Output.objects.filter(task__job=job_id, deleted_at=None)
            if present.update(deleted_at=now, size=0, error="", progress={}) and by:
                mark_removed("outputs", [job_id], with_notice=False)
                audit.record(by, "output.delete", f"job {job_id}")
                Event.objects.create(job_id=job_id, at=now, message=f"{by.user} deleted its output.")
        holds.end_fetches(lineage, job_id)
        for allocation_id in job.allocations.values_list("id", flat=True):
            holds.save_ended(lineage, allocation_id)
        # What a download is still reading counts too, since it is freed when that ends.
        return max(sweep_locked(lineage), size_before - _size_of_lineage(lineage))


def make_room(task: Task) -> int:
    """Deletes the snapshots that the task can do without, for a disk that is short. Returns how many they were."""
    lineage = task.job.lineage
    with Scope.of_outputs(lineage).locked():
        found = list(task.snapshots.order_by("id"))
        if spare := {one.id for one in found} - {one.id for one in selection.kept(found, 1)}:
            with writing(wake=None):
                task.snapshots.filter(id__in=spare).delete()
                record_change(task.job)
        sweep_locked(lineage)
    return len(spare)


def sweep(lineage: int, grace: float = 0) -> int:
    with Scope.of_outputs(lineage).locked():
        return sweep_locked(lineage, grace)


def sweep_due() -> None:
    """Frees what abandoned saves have sent, and the deleted snapshots that downloads no longer hold."""
    for lineage in holds.due():
        sweep(lineage)


def sweep_locked(lineage: int, grace: float = 0) -> int:
    """Deletes the chunks that nothing needs, and returns the bytes freed. The caller holds the scope's lock."""
    scope, snapshots = Scope.of_outputs(lineage), list(Snapshot.objects.filter(lineage=lineage))
    # The holds are read after the rows, because a reader checks for its row after it has taken its hold.
    holds.forget_expired(lineage)
    held = holds.live(lineage)
    if held.saving_for is not None:
        grace = max(grace, held.saving_for + 1)
    roots = other_roots(lineage).union(*(one.roots for one in snapshots))
    keep = chunks.reachable(scope, roots | held.snapshots)
    freed = chunks.sweep(scope, keep, grace)
    if changed := _changed_sizes(sizes_by_task(scope, snapshots)):
        with writing(wake=None):
            record_sizes(changed)
    holds.note_sweep(lineage, has_spared=bool(held.snapshots - roots) or held.saving_for is not None)
    return freed


def other_roots(lineage: int) -> set[str]:
    """Returns the digests of the manifests that must stay although no Snapshot names them."""
    return gang_state.roots(lineage)


def sizes_by_task(scope: Scope, snapshots: Iterable[Snapshot]) -> dict[int, int]:
    """Returns the bytes that each task's snapshots take on disk. A shared chunk counts for its first task only."""
    found = dict(sorted(selection.by_task(snapshots).items()))
    roots = ({digest for one in own for digest in one.roots} for own in found.values())
    return dict(zip(found, chunks.own_sizes(scope, roots), strict=True))


def record_change(job: Job, but_itself: bool = False) -> None:
    """Makes retention measure the job's ended tries again. Call it in the transaction that changes their snapshots."""
    if job.ended_at or job.origin_id or job.latest_try_id:
        tries = Job.objects.filter(Q(id=job.lineage) | Q(origin=job.lineage)).exclude(ended_at=None)
        mark_changed("outputs", [key for key in tries.values_list("id", flat=True) if key != job.id or not but_itself])
    with contextlib.suppress(OSError):  # The mark serves only if this process dies before it sweeps.
        Scope.of_outputs(job.lineage).mark_unswept()


def _size_of_lineage(lineage: int) -> int:
    return sum(sizes_by_task(Scope.of_outputs(lineage), Snapshot.objects.filter(lineage=lineage)).values())


def _changed_sizes(sizes: Mapping[int, int]) -> dict[int, int]:
    recorded = dict(Output.objects.filter(task__in=sizes).values_list("task", "size"))
    return {task_id: size for task_id, size in sizes.items() if recorded.get(task_id, 0) != size}


def record_sizes(sizes: Mapping[int, int]) -> None:
    for task_id, size in sizes.items():
        Output.objects.update_or_create(task_id=task_id, defaults={"size": size})
