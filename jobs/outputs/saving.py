"""Publishes the snapshots that agents save. A save counts only once the server durably holds all of its chunks."""

from collections.abc import Callable
from copy import copy

from django.conf import settings

from jobs.models import Allocation, Output, Snapshot, Task
from jobs.outputs import holds, limits, logs, selection, space, status
from jobs.storage import chunks
from jobs.storage.chunks import Scope
from pools.models import Worker
from skyweb.base.database import writing
from skyweb.base.errors import NotFound, Refused, TooLarge
from skyweb.protocol import OutputTerms, SnapshotKind
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import DIGEST

# A snapshot replaces an earlier one only if its kind is at least as safe to start from.
_SAFETY: dict[str, int] = {
    SnapshotKind.UNFINISHED: 0,
    SnapshotKind.MID_WORK: 1,
    SnapshotKind.SETTLED: 2,
    SnapshotKind.FINAL: 2,
    SnapshotKind.REQUESTED: 3,
}


class NotWanted(Refused):
    """A later attempt exists, or the output has been deleted."""

    status = 410


def node_on(worker: Worker, allocation_id: int) -> Allocation:
    """Returns the worker's allocation, provided that its output is wanted. It may have ended."""
    node = worker.allocations.select_related("attempt", "task__job__submission").filter(id=allocation_id).first()
    if not node:
        raise NotFound("This worker has no such allocation.")
    _require_wanted(node, node.task)
    return node


def task_of(node: Allocation) -> Task:
    assert node.task
    return node.task


def terms(node: Allocation) -> OutputTerms:
    task = task_of(node)
    found = OutputTerms(settings.OUTPUT_INTERVAL, nodes=task.job.submission.spec.tasks[task.stage].num_nodes)
    if start := selection.start_of(task):
        found.start, found.start_kind = start.start_digest, SnapshotKind(start.kind)
    if rooms := list(filter(None, (limits.of_task(), limits.of_lineage(task.job)))):
        found.max_bytes, found.too_large = min(rooms)
    return found


def publish(
    node: Allocation,
    digest: str,
    kind: SnapshotKind,
    whole: str = "",
    also: Callable[[], None] = lambda: None,
    replaces_unfinished: bool = False,
    is_result: bool = False,
) -> None:
    """Makes a snapshot the newest of the node's task, and deletes those that are no longer kept.

    `whole` is as in `protocol.Save`. `also` is called in the transaction. Repeating a call adds no snapshot.
    `replaces_unfinished` deletes the attempt's earlier UNFINISHED snapshot. `is_result` says that the task has
    succeeded with this snapshot, so that all its others may give way to a quota.
    """
    task = task_of(node)
    lineage = task.job.lineage
    with Scope.of_outputs(lineage).locked():
        try:
            saves = [(whole, SnapshotKind.MID_WORK)] if whole and kind == SnapshotKind.UNFINISHED else []
            added = [checked(node, *save) for save in (*saves, (digest, kind))]
            _publish(node, added, also, replaces_unfinished, is_result)
        except (TooLarge, NotWanted):
            holds.save_ended(lineage, node.id)
            space.sweep_locked(lineage)
            raise
        holds.save_ended(lineage, node.id)
        space.sweep_locked(lineage)


def checked(node: Allocation, digest: str, kind: SnapshotKind) -> Snapshot:
    """Returns a new row for a snapshot, after checking that the server has all of it and that it is allowed."""
    task, room = task_of(node), limits.of_task()
    scope = Scope.of_outputs(task.job.lineage)
    if not DIGEST.fullmatch(digest):
        raise Refused("The snapshot's digest is malformed.")
    found, _ = chunks.require_whole(scope, digest)
    if found.entries == 1 and manifest.read(scope.store, digest)[0].name == ".":
        raise Refused("An output must be a folder.")
    if room and found.size > room.size:
        raise TooLarge(room.too_large)
    fields = {"lineage": task.job.lineage, "attempt": task.attempt_count, "size": found.size, "files": found.files}
    return Snapshot(task=task, digest=digest, kind=kind.value, **fields)


def _publish(
    node: Allocation, added: list[Snapshot], also: Callable[[], None], replaces_unfinished: bool, is_result: bool
) -> None:
    task = task_of(node)
    scope = Scope.of_outputs(task.job.lineage)
    stored = list(Snapshot.objects.filter(lineage=task.job.lineage).order_by("id"))
    rows = [copy(one) for one in stored]
    own, others = [one for one in rows if one.task_id == task.id], [one for one in rows if one.task_id != task.id]
    if replaces_unfinished:
        own = [one for one in own if _identity(one)[1:] != (SnapshotKind.UNFINISHED, task.attempt_count, None)]
    if not (own and _identity(own[-1]) == _identity(added[-1])):
        for snapshot in added:
            own = _with(scope, own, snapshot)
    own = selection.kept(own, settings.KEEP_SNAPSHOTS)
    _update_logs(scope, task, own, others)
    sizes, size_before = space.sizes_by_task(scope, others + own), 0
    if (room := limits.of_lineage(task.job)) and sum(sizes.values()) > room.size:
        own = selection.kept(own, 1)
        sizes = space.sizes_by_task(scope, others + own)
        if is_result and sum(sizes.values()) > room.size:
            own = own[-1:]
            sizes = space.sizes_by_task(scope, others + own)
        size_before = sum(space.sizes_by_task(scope, stored).values())
    with writing(wake=None):
        _require_wanted(node, task := Task.objects.select_related("job").get(id=task.id))
        # The quota is read again under the lock, because an array's jobs save at once. An output that does not grow is
        # saved even over the quota, which an admin may have lowered.
        if room and (room := limits.of_lineage(task.job)) and sum(sizes.values()) > max(room.size, size_before):
            raise TooLarge(room.too_large)
        _write(stored, others + own)
        space.record_sizes(sizes)
        space.record_change(task.job)
        status.note_saved(task)
        also()


def _with(scope: Scope, own: list[Snapshot], new: Snapshot) -> list[Snapshot]:
    """Adds a snapshot to a task's. It replaces the one before if only logs differ, so logs push no checkpoint out."""
    is_unfinished = new.kind == SnapshotKind.UNFINISHED
    last = next((one for one in reversed(own) if (one.kind == SnapshotKind.UNFINISHED) == is_unfinished), None)
    if not last or (is_unfinished and last.carried_from) or _SAFETY[new.kind] < _SAFETY[last.kind]:
        return [*own, new]
    if not logs.is_only_change(scope.store, last.digest, new.digest):
        return [*own, new]
    if last is own[-1] and last.attempt == new.attempt and not last.carried_from:
        new.id = last.id  # So the id that a user has just read stays valid.
    return [*(one for one in own if one is not last), new]


def _update_logs(scope: Scope, task: Task, own: list[Snapshot], others: list[Snapshot]) -> None:
    """Gives the snapshot that the next attempt starts from the logs of the newest one."""
    for snapshot in own:
        snapshot.with_newer_logs = ""
    start = selection.own_start(own)
    if not start and task.stage and (inherited := selection.start_of(task)):
        start = next((one for one in others if one.id == inherited.id), None)
    if start and start is not own[-1] and not (start.kind == SnapshotKind.REQUESTED and start.task_id == task.id):
        start.with_newer_logs = logs.with_newer(scope.store, start.digest, own[-1].digest)


def _write(stored: list[Snapshot], wanted: list[Snapshot]) -> None:
    before = {one.id: (_identity(one), one.with_newer_logs) for one in stored}
    if dropped := before.keys() - {one.id for one in wanted}:
        Snapshot.objects.filter(id__in=dropped).delete()
    for snapshot in wanted:
        if before.get(snapshot.id) != (_identity(snapshot), snapshot.with_newer_logs):
            snapshot.save()


def _identity(snapshot: Snapshot) -> tuple[object, ...]:
    return snapshot.digest, snapshot.kind, snapshot.attempt, snapshot.carried_from


def _require_wanted(node: Allocation, task: Task | None) -> None:
    if not (task and node.attempt) or node.attempt.number < task.attempt_count:
        raise NotWanted("Only the output of a task's latest attempt is kept.")
    if task.ended_at and Output.objects.filter(task__job=task.job_id).exclude(deleted_at=None).exists():
        raise NotWanted("The job's output has been deleted.")
