"""Copying a server's state while it runs.

The tables are read in one snapshot, and the files after it. A log only grows, so it has all that the snapshot knows of.
A save removes the files of the one before, so each job's output is read later, together with its manifests.
One that began after the snapshot is left out: its task will run again, and must start empty.
"""

import fcntl
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from django.conf import settings

from jobs.models import Output
from skyweb import __version__
from skyweb.base import restore_state
from skyweb.base.db import schema
from skyweb.base.errors import Refused
from skyweb.ops.backup import file_format, tables
from skyweb.ops.backup.file_format import Header, Table, Writer
from skyweb.protocol import Phase

KEYS = ("encryption.key", "signing.key")
OUTPUTS = "jobs_output"
SESSIONS = "django_session"  # Left out: whoever read one in a backup could use it on the server.
LINKS, STAGING = ".backup", ".restore"
PART_BYTES = 4 << 20


def back_up(path: Path, with_key: bool = False, database_only: bool = False) -> Counter[str]:
    """Returns how many of each thing it holds, and how many files were `missing` from the home."""
    with ExitStack() as stack:
        stack.enter_context(alone(settings.HOME, f"A backup or a restore is already running in {settings.HOME}."))
        for left in (settings.UPLOAD_DIR / LINKS, settings.OUTPUT_DIR / LINKS, settings.HOME / STAGING):
            shutil.rmtree(left, ignore_errors=True)  # By a backup or a restore that was killed.
        downtime = restore_state.downtime_id()  # Before the snapshot, so that it covers all that the snapshot lacks.
        uploads = stack.enter_context(_links_in(settings.UPLOAD_DIR))
        with tables.snapshot():
            header = _header(database_only, downtime)
            for upload in () if database_only else settings.UPLOAD_DIR.glob("*.tar.gz"):
                _link(upload, uploads)
            writer = stack.enter_context(file_format.create(path, header))
            for name in KEYS * with_key:
                writer.add_file(f"keys/{name}", settings.HOME / name)
            for name, table in header.tables.items():
                if name != SESSIONS and (database_only or name != OUTPUTS):
                    _add_rows(writer, f"{name}/", tables.select(name, table.columns))
            counts = Counter(job=tables.run("SELECT COUNT(*) FROM jobs_job")[0][0])
            if database_only:
                return counts
            last_output, last_allocation = (_top(name) for name in (OUTPUTS, "jobs_allocation"))
            # These may run again from the start, so their logs must too. An agent that has one sends it again.
            unstarted = {row[0] for row in tables.select("jobs_allocation", ["id"], f"observed = {Phase.ASSIGNED:d}")}
        for log in settings.LOG_DIR.glob("*/*"):
            allocation = int(stem) if (stem := log.name.partition(".")[0]).isdecimal() else 0
            if allocation <= last_allocation and allocation not in unstarted and log.is_file():
                kept = writer.add_file(f"logs/{log.parent.name}/{log.name}", log)
                counts["log"] += kept and log.suffix == ".log"
        writer.stop_compressing()
        counts["upload"] = sum(writer.add_file(f"uploads/{upload.name}", upload) for upload in uploads.iterdir())
        for job_id in _jobs_with_outputs(last_output):
            counts.update(_add_output(writer, job_id, last_output, header.tables[OUTPUTS].columns))
        return counts


@contextmanager
def alone(path: Path, complaint: str) -> Iterator[None]:
    lock = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(complaint) from None
        yield
    finally:
        os.close(lock)


def _header(database_only: bool, downtime: str) -> Header:
    schema.pending()  # An older database is fine, as between an upgrade and its `migrate`.
    if OUTPUTS not in (names := tables.names()):
        raise Refused("The database holds no skyweb. Set SKYWEB_HOME and SKYWEB_DATABASE_URL as the server has them.")
    return Header(
        format=file_format.FORMAT,
        version=__version__,
        made_at=time.time(),
        migrations=schema.applied(),
        tables={name: Table(columns=tables.columns(name), last_id=tables.last_id(name)) for name in sorted(names)},
        database_only=database_only,
        downtime=downtime,
        worker_folder=str((settings.HOME / "worker").resolve()),
    )


def _add_rows(writer: Writer, prefix: str, rows: Iterable[tuple[Any, ...]]) -> None:
    """In parts, since tar needs each size beforehand."""
    part, number = bytearray(), 0
    for row in rows:
        if len(part) > PART_BYTES:
            writer.add(f"tables/{prefix}{number:06}.jsonl", bytes(part))
            part, number = bytearray(), number + 1
        part += tables.line_of(row)
    if part:
        writer.add(f"tables/{prefix}{number:06}.jsonl", bytes(part))


def _top(table: str) -> int:
    return tables.run(f"SELECT MAX(id) FROM {table}")[0][0] or 0


def _jobs_with_outputs(last_output: int) -> Iterator[int]:
    saved = Output.objects.filter(id__lte=last_output).order_by("task__job_id").values_list("task__job_id", flat=True)
    after = 0
    while batch := list(saved.filter(task__job__gt=after).distinct()[:1000]):
        yield from batch
        after = batch[-1]


def _add_output(writer: Writer, job_id: int, last_output: int, columns: list[str]) -> dict[str, int]:
    own = f"task_id IN (SELECT id FROM jobs_task WHERE job_id = {job_id}) AND id <= {last_output} ORDER BY id"
    with _links_in(settings.OUTPUT_DIR) as links:
        rows = earlier = None
        missing = 0
        # A file is missing for good only if no save has come in between.
        while rows is None or (missing and rows != earlier):
            earlier, rows = rows, list(tables.select(OUTPUTS, columns, own))
            digests = {one for row in rows for one in Output(manifest=row[columns.index("manifest")]).digests}
            missing = sum(not _link(settings.OUTPUT_DIR / str(job_id) / digest, links) for digest in digests)
        _add_rows(writer, f"{OUTPUTS}/{job_id}-", rows)
        for digest in digests:
            writer.add_file(f"outputs/{job_id}/{digest}", links / digest)
    return {"output": bool(rows), "missing": missing}


@contextmanager
def _links_in(folder: Path) -> Iterator[Path]:
    """A place for hard links, which keep a file that is removed while the backup runs."""
    (links := folder / LINKS).mkdir()
    try:
        yield links
    finally:
        shutil.rmtree(links)


def _link(path: Path, links: Path) -> bool:
    with suppress(FileExistsError, FileNotFoundError):
        os.link(path, links / path.name)
    return (links / path.name).exists()
