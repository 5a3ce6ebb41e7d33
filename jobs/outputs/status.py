"""What agents say about their saves and restores, and how the job's owner learns of it."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.conf import settings
from django.db import OperationalError
from django.utils import timezone

from jobs.models import Allocation, Event, Job, Output, Task, UnsavedOutput
from jobs.notifications import outbox
from jobs.outputs import holds, unsaved
from jobs.states import Status
from jobs.storage import chunks
from pools.workers.join import printable
from skyweb.base.database import writing
from skyweb.protocol import SaveAdvice, SaveStatus
from skyweb.sizes import size_text
from skyweb.snapshots.transfer import MAX_PUT_BYTES

DETACH_AFTER = 5  # Seconds that a cancelled job waits for its last save.
TELL_COST_AFTER = 60  # Seconds of a last save's wait for disk space, after which a rented machine gets a deadline.
PROGRESS_INTERVAL = 10  # The fewest seconds between two writes of a node's progress.
PROGRESS_LIFETIME = 30  # Seconds for which progress is shown.
MAX_NOTICES = 1000  # For each task, since an agent may name another file in each.
DISK_FULL = "the server's disk is full, so saves wait until an admin frees space"


class State(NamedTuple):
    error: str = ""  # Why the latest save failed, or what it waits for.
    progress: str = ""  # A sentence about the long transfers under way.


def report(node: Allocation, said: SaveStatus) -> SaveAdvice:
    task = node.task
    assert task
    if said.total and not said.is_restore:
        holds.sending(task.job.lineage, node.id)
    # On a full disk the database may not be writable. The agent needs the advice anyway, and says the rest again.
    with contextlib.suppress(OperationalError, OSError):
        if said.error:
            note_failure(task, said.error)
        if said.error or said.last_for is not None:
            _note_behind(task, node, said.total)
        _note_progress(task, node, said)
    if said.notice:
        notice(task, said.notice)
    waited = said.last_for or 0
    if task.job.cancel_requested_at:
        return SaveAdvice(detach=waited >= DETACH_AFTER)
    return SaveAdvice(detach=waited >= TELL_COST_AFTER and _is_wait_over(node, waited, said.total))


def note_failure(task: Task, why: str) -> None:
    """Records why a task's output is not saved. The owner is told only of the first failure since the last save."""
    why = printable(why, 500).rstrip(".")
    if Output.objects.filter(task=task, error=why).exists():
        return
    with writing(wake=None):
        output, _ = Output.objects.get_or_create(task=task)
        if not output.error:
            message = f"$SKYWEB_OUTPUT could not be saved: {why}. Its earlier snapshots are kept."
            event = Event.objects.create(job_id=task.job_id, task=task, at=timezone.now(), message=message)
            outbox.announce_failed_save(task.job, event)
        Output.objects.filter(id=output.id).update(error=why)


def note_saved(task: Task) -> None:
    """Clears the task's failure and progress. Call it in the transaction that publishes a snapshot."""
    output, _ = Output.objects.get_or_create(task=task)
    if output.error:
        Event.objects.create(job_id=task.job_id, task=task, at=timezone.now(), message="$SKYWEB_OUTPUT is saved again.")
    if output.error or output.progress or output.behind:
        Output.objects.filter(id=output.id).update(error="", progress={}, behind={})


def notice(task: Task, text: str) -> None:
    """Adds an event to the task's job, unless the task has that event already."""
    text, notices = printable(text, 1000), Event.objects.filter(job=task.job_id, task=task, status="")
    with writing(wake=None):
        if notices.count() < MAX_NOTICES and not notices.filter(message=text).exists():
            Event.objects.create(job_id=task.job_id, task=task, at=timezone.now(), message=text)


def of_job(job: Job, tasks: Iterable[Task] | None = None) -> State:
    """Pass the job's tasks with their outputs selected, to save a query."""
    tasks = job.tasks.select_related("output").order_by("stage") if tasks is None else tasks
    rows = [task.output for task in tasks if hasattr(task, "output")]
    error = next((row.error for row in rows if row.error), "")
    # This needs no write, so it shows even when the disk has no room left for the database.
    with contextlib.suppress(FileNotFoundError):
        if not error and job.status == Status.RUNNING and chunks.is_short_of_space(settings.OUTPUT_DIR):
            error = DISK_FULL
    transfers = [one for row in rows for one in _recent(row.progress).values()]
    sentences = []
    for is_restore, verb in ((True, "Restoring"), (False, "Saving")):
        if found := [one for one in transfers if one["is_restore"] == is_restore]:
            done, total = (size_text(sum(one[key] for one in found)) for key in ("done", "total"))
            sentences.append(f"{verb} its output: {done} of {total}.")
    return State(error, " ".join(sentences))


def _is_wait_over(node: Allocation, waited: float, size: int) -> bool:
    """Whether a rented machine's last save has waited for disk space for as long as such a machine is kept.

    Until then, this tells the job's owner that deadline and the cost, once.
    """
    if not chunks.is_short_of_space(settings.OUTPUT_DIR, MAX_PUT_BYTES):
        return False
    assert node.worker
    if not (row := unsaved.new_record(node, node.worker, waited, now := timezone.now())).rented:
        return False
    if not UnsavedOutput.objects.filter(pk=node.id).exists():
        with contextlib.suppress(OperationalError, OSError), writing(wake=None):
            unsaved.keep_in_place(row, size, "the server's disk is full", now)
    return waited >= settings.UNSAVED_MACHINE_KEPT


def _note_behind(task: Task, node: Allocation, size: int) -> None:
    """Records that the node has files which the server lacks, so that its machine is kept if it falls silent."""
    outputs, key = Output.objects.filter(task=task), str(node.id)
    known = (outputs.values_list("behind", flat=True).first() or {}).get(key)
    if known is None or (size and not known):
        with writing(wake=None):
            outputs.update(behind=Output.objects.get_or_create(task=task)[0].behind | {key: size})


def _note_progress(task: Task, node: Allocation, said: SaveStatus) -> None:
    outputs, key, is_under_way = Output.objects.filter(task=task), str(node.id), 0 <= said.done < said.total < 1 << 63
    last = _recent(outputs.values_list("progress", flat=True).first() or {}).get(key)
    if last and is_under_way and last["is_restore"] == said.is_restore and time.time() - last["at"] < PROGRESS_INTERVAL:
        return
    if last or is_under_way:
        with writing(wake=None):
            progress = _recent(Output.objects.get_or_create(task=task)[0].progress)
            progress[key] = {"is_restore": said.is_restore, "done": said.done, "total": said.total, "at": time.time()}
            if not is_under_way:
                del progress[key]
            outputs.update(progress=progress)


def _recent(progress: dict[str, Any]) -> dict[str, Any]:
    return {key: one for key, one in progress.items() if time.time() - one["at"] < PROGRESS_LIFETIME}
