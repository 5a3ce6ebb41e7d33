"""Converts the uploads and outputs from before snapshots. No other module knows where their files are.

`migrate` runs this after the migrations, which only set the old rows aside, so it uses the current models. For each
upload or job, the new row is committed first, then the old files are deleted, and then the old row. So it can be killed
at any moment, and it needs spare room for only one upload or one job's output. A row whose files are not in this home
stays, since they may be on another machine, and a file without a row stays, since the database may be the wrong one.
"""

import errno
import hashlib
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from django.conf import settings
from django.db.models import F
from django.utils import timezone

from jobs.models import Event, OldOutput, OldUpload, Output, Snapshot, Task, Upload
from jobs.models.retention import mark_changed
from jobs.outputs import space
from jobs.states import EndReason
from jobs.storage import chunks, tars
from jobs.storage.chunks import Scope
from skyweb.base.database import writing
from skyweb.base.errors import Refused
from skyweb.base.wording import count, listed
from skyweb.protocol import SnapshotKind
from skyweb.snapshots.builder import Builder, Index
from skyweb.snapshots.chunks import SnapshotError
from skyweb.snapshots.tree import File

ABSENT = "its files were not in the server's home when the server was upgraded"
PROGRESS_INTERVAL = 5
Item = TypeVar("Item")
Say = Callable[[str], None]
Manifest = dict[str, tuple[int, int, float, str]]  # See `OldOutput.manifest`.


def is_due() -> bool:
    """Returns whether this home has files to convert."""
    return any(_tar(digest).exists() for digest in _digests()) or any(_folder(job).exists() for job in _jobs())


def convert(say: Say, warn: Say) -> None:
    """Converts all that this home has. Raises Refused if the disk fails, and can then be called again."""
    if is_due():
        say("Converting uploads and outputs to snapshots. If this is stopped, the next `migrate` goes on with it.")
        # A job whose output has only folders and links has no files. Those go first, while `is_due` holds.
        jobs = sorted(_jobs(), key=lambda job: _folder(job).exists())
        try:
            shutil.rmtree(settings.OUTPUT_DIR / "incoming", ignore_errors=True)
            shutil.rmtree(settings.HOME / "output-locks", ignore_errors=True)
            for job in _with_progress(jobs, "outputs", say):
                _convert_job(job, warn)
            for digest in _with_progress(_digests(), "uploads", say):
                _convert_upload(digest, warn)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "Free as much space as the largest upload or output takes" if is_full else "Mend that"
            raise Refused(
                f"Cannot convert uploads and outputs: {error}. Nothing is lost. {fix}, and run"
                " `skyweb manage migrate` again."
            ) from error
    _report_absent(warn)


def files(manifests: Iterable[tuple[int, str]]) -> Iterator[Path]:
    """Yields the old files that a backup must hold, given each old output's task id and manifest."""
    yield from settings.UPLOAD_DIR.glob("*.tar.gz")
    for task_id, text in manifests:
        folder = _folder(Task.objects.values_list("job", flat=True).get(id=task_id))
        yield from (folder / digest for digest in _digests_in(json.loads(text)))


def _convert_upload(digest: str, warn: Say) -> None:
    packed, rows = _tar(digest), OldUpload.objects.filter(digest=digest)
    if lacking := list(rows.exclude(owner__in=Upload.objects.filter(digest=digest).values("owner"))):
        if not packed.exists():
            return
        try:
            _store_upload(packed, digest, lacking)
        except SnapshotError:
            kept = _set_aside(packed, settings.UPLOAD_DIR / "damaged")
            warn(f"Upload {digest[:12]} is damaged, so a job that needs it must be launched again. It is in {kept}.")
    packed.unlink(missing_ok=True)
    with writing(wake=None):
        rows.delete()


def _store_upload(packed: Path, digest: str, rows: list[OldUpload]) -> None:
    try:
        found, unpacked_bytes = tars.check(packed, sys.maxsize)
    except OSError as error:
        raise SnapshotError(error) if error.errno == errno.EIO else error from None
    if found != digest:
        raise SnapshotError("The archive does not match its digest.")
    for old in rows:
        upload = Upload(
            owner_id=old.owner_id,
            digest=digest,
            snapshot=tars.to_snapshot(packed, Scope.of_uploads(old.owner_id)),
            packed_bytes=packed.stat().st_size,
            unpacked_bytes=unpacked_bytes,
            created_at=old.created_at,
            used_at=datetime.fromtimestamp(packed.stat().st_mtime, UTC),
        )
        with writing(wake=None):
            upload.save()


def _convert_job(job_id: int, warn: Say) -> None:
    folder, rows = _folder(job_id), OldOutput.objects.filter(task__job=job_id)
    # A task that has a snapshot was converted before a kill, or has saved since. An output that was deleted stays so.
    lacking = rows.filter(task__snapshots=None, task__output__deleted_at=None).select_related("task__job")
    manifests = {old: json.loads(old.manifest) for old in lacking.order_by("task__stage")}
    digests = {digest for entries in manifests.values() for digest in _digests_in(entries)}
    if digests and not folder.exists():
        return
    lost = {digest for digest in digests if not _is_intact(folder / digest)}
    for digest in lost:
        if (folder / digest).exists():
            _set_aside(folder / digest, settings.OUTPUT_DIR / "damaged" / str(job_id))
    for old, entries in manifests.items():
        if problem := _store_output(old, entries, lost):
            warn(f"Job {job_id}: {problem}")
    if folder.exists():
        shutil.rmtree(folder)
    with writing(wake=None):
        rows.delete()
    space.sweep(job_id)  # It records the output's size, and saves retention from sweeping every old job.


def _store_output(old: OldOutput, entries: Manifest, lost: set[str]) -> str:
    """Makes the task's first snapshot. Returns a message if it lacks some files, or else ""."""
    task, scope = old.task, Scope.of_outputs(old.task.job.lineage)
    left_out = {name for name, (mode, _, _, content) in entries.items() if stat.S_ISREG(mode) and content in lost}
    kept = [
        File(name, mode, size, _nanoseconds(mtime), 0, 0, content if stat.S_ISLNK(mode) else "")
        for name, (mode, size, mtime, content) in entries.items()
        if name not in left_out
    ]

    def read(file: File, offset: int, length: int) -> bytes:
        with (_folder(task.job_id) / entries[file.name][3]).open("rb") as source:
            return os.pread(source.fileno(), length, offset)

    digest = Builder(kept, Index(), lambda file: False, with_sha256=True).build(read, scope.store.add)
    kind = SnapshotKind.FINAL if task.end_reason == EndReason.SUCCEEDED else SnapshotKind.MID_WORK
    problem = ""
    if left_out:
        kind = SnapshotKind.UNFINISHED
        problem = (
            f"The server's copy of {listed(map(ascii, sorted(left_out)), 3)} was missing or damaged at its upgrade."
            " The rest of the output is kept, as an unfinished snapshot."
        )
    with scope.locked():
        summary, _ = chunks.require_whole(scope, digest)
        with writing(wake=None):
            Snapshot.objects.create(
                task=task,
                lineage=task.job.lineage,
                attempt=old.attempt,
                kind=kind.value,
                digest=digest,
                size=summary.size,
                files=summary.files,
                created_at=old.saved_at,
            )
            Output.objects.filter(task=task, error=ABSENT).update(error="")
            mark_changed("outputs", [task.job_id])
            if problem:
                Event.objects.create(job_id=task.job_id, task=task, at=timezone.now(), message=problem)
    return problem


def _report_absent(warn: Say) -> None:
    if not (OldOutput.objects.exists() or OldUpload.objects.exists()):
        return
    with writing(wake=None):
        # These are left if a conversion was killed right after it had deleted the last old file.
        OldOutput.objects.filter(task__snapshots__isnull=False).delete()
        OldUpload.objects.filter(owner__uploads__digest=F("digest")).delete()
        Output.objects.filter(task__in=OldOutput.objects.values("task"), error="").update(error=ABSENT)
    jobs, digests = _jobs(), _digests()
    lacking = [f"the outputs of {count(len(jobs), 'job')} ({listed(jobs, 3)})"] * bool(jobs)
    lacking += [count(len(digests), "upload")] * bool(digests)
    if lacking:
        warn(
            f"{settings.HOME} lacks {listed(lacking)}, which were therefore not converted. Before jobs need them, run"
            " `skyweb manage migrate` where the files are, or after copying them here."
        )


def _with_progress(items: list[Item], noun: str, say: Say) -> Iterator[Item]:
    said_at = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if done == len(items) or time.monotonic() > said_at + PROGRESS_INTERVAL:
            say(f"  {done:,} of {len(items):,} {noun}")
            said_at = time.monotonic()


def _is_intact(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == path.name
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno == errno.EIO:
            return False
        raise


def _set_aside(path: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return path.replace(folder / path.name)


def _nanoseconds(seconds: float) -> int:
    whole, part = divmod(seconds, 1)
    return int(whole) * 10**9 + round(part * 10**9) if abs(seconds) < 1 << 33 else 0


def _digests_in(entries: Manifest) -> set[str]:
    return {content for mode, _, _, content in entries.values() if stat.S_ISREG(mode)}


def _digests() -> list[str]:
    return list(OldUpload.objects.order_by("digest").values_list("digest", flat=True).distinct())


def _jobs() -> list[int]:
    return list(OldOutput.objects.order_by("task__job_id").values_list("task__job_id", flat=True).distinct())


def _tar(digest: str) -> Path:
    return settings.UPLOAD_DIR / f"{digest}.tar.gz"


def _folder(job_id: int) -> Path:
    return settings.OUTPUT_DIR / str(job_id)
