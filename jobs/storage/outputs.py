"""Stores jobs' outputs.

Each job has a folder of files named by digest. Each task has a manifest in the database, which maps the paths in its
output to those files. A save first collects its files in `incoming/ALLOCATION_ID`, and takes effect only when its
manifest is committed.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

from django.conf import settings
from django.utils import timezone

from jobs.models import Allocation, Event, Job, Output, Task
from jobs.models.retention import mark_removed, require_not_removed
from jobs.models.storage import Saved
from jobs.states import UNFINISHED
from pools.models import Worker
from pools.workers.join import printable
from skyweb import archive
from skyweb.base import restore_state
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused, TooLarge
from skyweb.protocol import LIVE, OUTPUT_PIECE
from users import audit
from users.access import Caller

MAX_ENTRIES = 20_000
_DIGEST = re.compile("[0-9a-f]{64}")
Chunks = Generator[bytes, None, None]


class NotWanted(Refused):
    """The allocation has ended or been replaced by a later attempt, so the server refuses its output."""

    status = 410


def inherits(task: Task) -> bool:
    """Returns whether the task starts with the output of an earlier stage or attempt."""
    return bool(task.stage or task.attempt_count > 1) and _latest(task).pk is not None


def of_job(job: Job, task: str | None = None) -> list[tuple[str, Output]]:
    """Returns the job's outputs, each with its path prefix in a download.

    A group has an output for each task. For a pipeline, only the latest stage's output is returned, because it began as
    a copy of the previous stage's.
    """
    found = list(Output.objects.filter(task__job=job).select_related("task").order_by("task__stage"))
    if job.ended_at and not found:
        require_not_removed(job.id, "outputs")
    if task is not None:
        stages = list(job.tasks.order_by("stage"))
        named = [one for one in stages if one.name == task] or [one for one in stages if str(one.stage) == task]
        if not named:
            raise NotFound(f"Job {job.id} has no task {task!r}. `skyweb jobs show {job.id}` lists its tasks.")
        return [("", output)] if (output := _latest(named[0])).pk else []
    if found and job.submission.spec.kind == "group":
        return [(f"{output.task.name}/", output) for output in found]
    return [("", output) for output in found[-1:]]


def as_tar(job: Job, task: str | None) -> Chunks:
    """Streams the output as a tar. It reads temporary hard links, so that a save cannot delete a file mid-download."""

    def chunks() -> Chunks:
        try:
            with (links / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield b""
                yield from archive.tar(entries)
        finally:
            shutil.rmtree(links, ignore_errors=True)

    with _locked(job.id) as folder:
        if not (found := of_job(job, task)):
            raise NotFound(f"Job {job.id} has no saved output. A job saves what it writes in $SKYWEB_OUTPUT.")
        links, entries = Path(tempfile.mkdtemp(prefix="reading-", dir=folder)), []
        for prefix, output in found:
            for digest in output.digests:
                with contextlib.suppress(FileExistsError), _expecting_files():
                    os.link(folder / digest, links / digest)
            entries += [_entry(prefix + name, saved, links) for name, saved in output.entries.items()]
        return _started(chunks())


def one_file(job: Job, task: str | None, path: str) -> tuple[int, Chunks]:
    def chunks() -> Chunks:
        with file:
            yield b""
            yield from iter(lambda: file.read(1 << 20), b"")

    for prefix, output in of_job(job, task):
        saved = output.entries.get(path[len(prefix) :]) if path.startswith(prefix) else None
        if saved and _is_file(saved):
            with _expecting_files():
                file = (_folder(job.id) / saved.content).open("rb")
            return saved.size, _started(chunks())
    raise NotFound(f"The output of job {job.id} has no such file.")


def delete(caller: Caller, job: Job) -> int:
    """Deletes the outputs of all the job's tasks, and returns the bytes freed. Repeating it changes nothing."""
    if not caller.may_change(job.owner_id):
        raise Forbidden(f"Only its owner or an admin may delete the output of job {job.id}.")
    if job.status in UNFINISHED:
        raise Conflict(f"Job {job.id} has not ended, and may need its output. Wait, or cancel it.")
    size = erase(job.id, caller)
    _sweep_incoming()
    return size


def erase(job_id: int, by: Caller | None = None) -> int:
    """Deletes a job's outputs and returns the bytes freed.

    `by` is the caller to record in the audit log and the job's events. Retention passes none, and records the removal
    itself.
    """
    with _locked(job_id) as folder:
        with writing(wake=None):
            if Output.objects.filter(task__job=job_id).delete()[0] and by:
                mark_removed("outputs", [job_id], with_notice=False)
                audit.record(by, "output.delete", f"job {job_id}")
                Event.objects.create(job_id=job_id, at=timezone.now(), message=f"{by.user} deleted its output.")
        size = size_of(job_id)
        _sweep(folder, job_id)
    return size


def size_of(job_id: int) -> int:
    with contextlib.suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in _folder(job_id).iterdir() if _DIGEST.fullmatch(path.name))
    return 0


def node_on(worker: Worker, allocation_id: int) -> Allocation:
    """Returns the worker's allocation, provided that it is live and belongs to its task's latest attempt."""
    node = worker.allocations.select_related("attempt", "task__job__submission").filter(id=allocation_id).first()
    if not node:
        raise NotFound("This worker has no such allocation.")
    if not (node.task and node.attempt) or node.observed not in LIVE or node.attempt.number < node.task.attempt_count:
        raise NotWanted("Only the output of a task's latest attempt is kept.")
    return node


def terms(node: Allocation) -> dict[str, object]:
    """Returns what an agent needs to save an output: the interval, the limits, and the digests that the server has.

    The agent skips the files with those digests, so an interrupted save can resume.
    """
    _sweep_incoming()
    held = _latest(node.task).digests | {path.name for path in _incoming(node).glob("?" * 64)}
    limits = {"max_bytes": settings.MAX_OUTPUT_BYTES, "max_entries": MAX_ENTRIES, "too_large": _too_large()}
    return {
        "interval": settings.OUTPUT_INTERVAL,
        "held": list(held),
        "restored_at": restore_state.restored_at(),
        **limits,
    }


def receive(node: Allocation, body: bytes) -> None:
    incoming = _incoming(node)
    incoming.mkdir(parents=True, exist_ok=True)
    if sum(path.stat().st_size for path in incoming.iterdir()) > settings.MAX_OUTPUT_BYTES:
        shutil.rmtree(incoming)
        raise Conflict("Unfinished saves have exceeded the output size limit. Start the save again.")
    rest = memoryview(body)
    while len(rest) >= OUTPUT_PIECE.size:
        digest, size, offset, length = OUTPUT_PIECE.unpack_from(rest)
        data, rest = rest[OUTPUT_PIECE.size :][:length], rest[OUTPUT_PIECE.size + length :]
        whole, partial = incoming / digest.hex(), incoming / f"{digest.hex()}.part"
        if whole.exists():
            continue
        if offset > (partial.stat().st_size if partial.exists() else 0):
            raise Conflict("An earlier piece of a file is missing.")
        with partial.open("r+b" if offset else "w+b") as file:
            file.seek(offset)
            file.write(data)
            if file.tell() >= size:
                file.seek(0)
                if hashlib.file_digest(file, "sha256").digest() != digest:
                    partial.unlink()
                    raise Conflict("A file does not match its digest.")
                os.fsync(file.fileno())
                partial.replace(whole)


def commit(node: Allocation, changed: dict[str, Saved], removed: list[str]) -> None:
    """Applies one node's changes to its task's manifest, so that all the task's nodes build one output together."""
    assert node.task and node.worker
    for name, saved in changed.items():
        is_valid = 0 <= saved.mode < 1 << 16 and abs(saved.mtime) < 1e18
        is_valid = is_valid and (not _is_file(saved) or bool(_DIGEST.fullmatch(saved.content)))
        if problem := archive.entry_problem(_entry(name, saved, Path())) if is_valid else "is malformed":
            raise Refused(f"{name[:100]!a} {problem}")
    with _locked(node.task.job_id) as folder:
        try:
            for name, saved in changed.items():
                if _is_file(saved):
                    with contextlib.suppress(FileNotFoundError):
                        (_incoming(node) / saved.content).replace(folder / saved.content)
                    if not (folder / saved.content).exists():
                        raise Conflict("A file of this save has not arrived.")
                changed[name] = saved._replace(size=(folder / saved.content).stat().st_size if _is_file(saved) else 0)
            entries = _merged(_latest(node.task).entries, changed, set(removed))
            size = sum(saved.size for saved in entries.values())
            if size > settings.MAX_OUTPUT_BYTES or len(entries) > MAX_ENTRIES:
                raise TooLarge(_too_large())
            _sync(folder)
            fields = {"manifest": json.dumps(entries), "size": size, "error": "", "attempt": node.task.attempt_count}
            with writing(wake=None):
                node_on(node.worker, node.id)
                Output.objects.update_or_create(task=node.task, defaults=fields | {"saved_at": timezone.now()})
        finally:
            shutil.rmtree(_incoming(node), ignore_errors=True)
            _sweep(folder, node.task.job_id)


def note_failure(node: Allocation, why: str) -> None:
    assert node.task and node.worker
    why = printable(why, 500)
    message = f"$SKYWEB_OUTPUT could not be saved from worker {node.worker}: {why}. The last complete save is kept."
    # Delete the files of the failed save, which may be what filled the disk.
    shutil.rmtree(_incoming(node), ignore_errors=True)
    with writing(wake=None):
        latest = _latest(node.task)
        inherited = {name: getattr(latest, name) for name in ("manifest", "size", "attempt", "saved_at")}
        Output.objects.update_or_create(task=node.task, defaults=inherited | {"error": why})
        Event.objects.create(job_id=node.task.job_id, task=node.task, at=timezone.now(), message=message)


def _started(chunks: Chunks) -> Chunks:
    """Runs `chunks` to its first, empty chunk. A generator that never started would skip its cleanup when dropped."""
    next(chunks)
    return chunks


def _latest(task: Task | None) -> Output:
    """Returns the task's own output, or else the latest from an earlier pipeline stage, or else a blank `Output()`."""
    assert task
    stages = {"task__stage" if task.job.submission.spec.kind == "group" else "task__stage__lte": task.stage}
    return Output.objects.filter(task__job=task.job_id, **stages).order_by("task__stage").last() or Output()


def _merged(before: dict[str, Saved], changed: dict[str, Saved], removed: set[str]) -> dict[str, Saved]:
    """Applies changes to a manifest. If two nodes saved a file and a folder with one name, the later save wins."""

    def parents(name: str) -> Iterator[str]:
        return (name[: slash.start()] for slash in re.finditer("/", name))

    folders = {parent for name in changed for parent in parents(name)}
    gone = removed | {name for name in folders & before.keys() if not stat.S_ISDIR(before[name].mode)}
    entries = {name: saved for name, saved in before.items() if name not in gone} | changed
    leaves = {name for name, saved in entries.items() if not stat.S_ISDIR(saved.mode)}
    return {name: entries[name] for name in sorted(entries) if leaves.isdisjoint(parents(name))}


def _sweep(folder: Path, job_id: int) -> None:
    """Removes the job's files that none of its manifests names, and the temporary hard links of finished downloads."""
    keep = {digest for output in Output.objects.filter(task__job=job_id) for digest in output.digests}
    for path in folder.iterdir():
        if path.name in keep or (path.name.startswith("reading-") and _is_being_read(path)):
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _sweep_incoming() -> None:
    """Removes the unfinished saves of all ended attempts, such as those from a lost worker."""
    begun = {int(path.name): path for path in settings.OUTPUT_DIR.glob("incoming/[0-9]*")}
    live = Allocation.objects.filter(id__in=begun, attempt__ended_at=None).values_list("id", flat=True)
    for allocation in begun.keys() - set(live):
        shutil.rmtree(begun[allocation], ignore_errors=True)


def _is_being_read(links: Path) -> bool:
    """Returns whether a download still holds the lock in its folder of hard links.

    The lock is released if the process dies, so the links that a killed server left count as unused.
    """
    with contextlib.suppress(FileNotFoundError), (links / "lock").open("r+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def _locked(job_id: int) -> Iterator[Path]:
    """Locks the job's output folder, and yields its path.

    The lock is on a separate file, because retention removes the folder, and NFS does not share locks on folders.
    """
    (locks := settings.HOME / "output-locks").mkdir(exist_ok=True)
    with (locks / str(job_id % 256)).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder := _folder(job_id)).mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):  # Fails unless the folder is empty.
                folder.rmdir()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _expecting_files() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Conflict("A file of this output has just been replaced, or is missing from the server's disk.") from None


def _folder(job_id: int | None) -> Path:
    return settings.OUTPUT_DIR / str(job_id)


def _incoming(node: Allocation) -> Path:
    return settings.OUTPUT_DIR / "incoming" / str(node.id)


def _is_file(saved: Saved) -> bool:
    return stat.S_ISREG(saved.mode)


def _entry(name: str, saved: Saved, files: Path) -> archive.Entry:
    return archive.Entry(name, f"{files}/{saved.content}", saved.mode, saved.size, saved.mtime, saved.content)


def _too_large() -> str:
    size = settings.MAX_OUTPUT_BYTES / settings.GIB
    return f"it is over the limit of {size:g} GiB or {MAX_ENTRIES:,} entries; keep less in it, or use a bucket"
