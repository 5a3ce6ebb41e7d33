"""Writes a backup while the server runs.

The tables are read in one database snapshot, and the files afterwards. Logs only grow, so later copies of them lack
nothing. But saving an output deletes the files of its previous save, so each job's `Output` rows are read after the
snapshot, together with their files. Outputs that were first saved after the snapshot are left out: after a restore
their tasks run again, and must start with an empty output.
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
from django.db.models import Max

from jobs.models import Allocation, Job, Output
from skyweb import __version__
from skyweb.base import restore_state
from skyweb.base.db import schema
from skyweb.base.errors import Refused
from skyweb.ops.backup import file_format, tables
from skyweb.ops.backup.file_format import Header, Table, Writer
from skyweb.protocol import Phase

KEYS = ("encryption.key", "signing.key")
OUTPUTS = "jobs_output"
SESSIONS = "django_session"  # This table is not backed up, since anyone who read a session key could sign in with it.
LINKS_FOLDER, STAGING_FOLDER = ".backup", ".restore"
PART_BYTES = 4 << 20


def back_up(path: Path, with_key: bool = False, database_only: bool = False) -> Counter[str]:
    """Writes a backup to `path`. Returns counts of each "job", "log", "upload", "output" and "missing" output file."""
    with ExitStack() as stack:
        busy = f"A backup or a restore is already running in {settings.HOME}."
        stack.enter_context(exclusive_lock(settings.HOME, busy))
        link_folders = settings.UPLOAD_DIR / LINKS_FOLDER, settings.OUTPUT_DIR / LINKS_FOLDER
        for leftover in (*link_folders, settings.HOME / STAGING_FOLDER):
            shutil.rmtree(leftover, ignore_errors=True)  # A killed backup or restore leaves these behind.
        # Read the id before the database snapshot. If a server writes anything after the snapshot, its start then
        # changes the id, so a restore knows that the backup may lack data.
        downtime = restore_state.downtime_id()
        uploads = stack.enter_context(_hard_link_folder(settings.UPLOAD_DIR))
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
            counts = Counter(job=Job.objects.count())
            if database_only:
                return counts
            last_output, last_allocation = _max_id(Output), _max_id(Allocation)
            # Unstarted allocations may run from the start after a restore, so their logs are left out. If one has
            # started meanwhile, its agent resends the log.
            unstarted = set(Allocation.objects.filter(observed=Phase.ASSIGNED).values_list("id", flat=True))
        for log in settings.LOG_DIR.glob("*/*"):
            allocation = int(stem) if (stem := log.name.partition(".")[0]).isdecimal() else 0
            if allocation <= last_allocation and allocation not in unstarted and log.is_file():
                added = writer.add_file(f"logs/{log.parent.name}/{log.name}", log)
                counts["log"] += added and log.suffix == ".log"
        writer.stop_compressing()
        counts["upload"] = sum(writer.add_file(f"uploads/{upload.name}", upload) for upload in uploads.iterdir())
        for job_id in _jobs_with_outputs(last_output):
            counts.update(_add_output(writer, job_id, last_output, header.tables[OUTPUTS].columns))
        return counts


@contextmanager
def exclusive_lock(path: Path, message: str) -> Iterator[None]:
    """Locks a file or a folder without waiting. Raises Refused with `message` if it is already locked."""
    lock = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(message) from None
        yield
    finally:
        os.close(lock)


def _header(database_only: bool, downtime: str) -> Header:
    # Raises if the database is newer than this release. An older one may be backed up before `migrate`.
    schema.pending()
    if OUTPUTS not in (names := tables.names()):
        raise Refused("The database has no skyweb tables. Set SKYWEB_HOME and SKYWEB_DATABASE_URL as on the server.")
    return Header(
        format=file_format.FORMAT,
        version=__version__,
        made_at=time.time(),
        migrations=schema.applied(),
        tables={name: Table(columns=tables.columns(name), last_id=tables.last_id(name)) for name in sorted(names)},
        database_only=database_only,
        downtime=downtime,
        worker_folder=str(restore_state.local_worker_folder().resolve()),
    )


def _add_rows(writer: Writer, prefix: str, rows: Iterable[tuple[Any, ...]]) -> None:
    """Writes the rows in parts of about PART_BYTES, since tar needs each member's size in advance."""
    part, number = bytearray(), 0
    for row in rows:
        if len(part) > PART_BYTES:
            writer.add(f"tables/{prefix}{number:06}.jsonl", bytes(part))
            part, number = bytearray(), number + 1
        part += tables.encode_row(row)
    if part:
        writer.add(f"tables/{prefix}{number:06}.jsonl", bytes(part))


def _max_id(model: type[Output] | type[Allocation]) -> int:
    return model.objects.aggregate(highest=Max("id"))["highest"] or 0


def _jobs_with_outputs(last_output: int) -> Iterator[int]:
    saved = Output.objects.filter(id__lte=last_output).order_by("task__job_id").values_list("task__job_id", flat=True)
    after = 0
    while batch := list(saved.filter(task__job__gt=after).distinct()[:1000]):
        yield from batch
        after = batch[-1]


def _add_output(writer: Writer, job_id: int, last_output: int, columns: list[str]) -> dict[str, int]:
    """Adds a job's `Output` rows and their files. Returns the counts "output" (0 or 1) and "missing" (files)."""
    output_ids = list(Output.objects.filter(task__job=job_id, id__lte=last_output).values_list("id", flat=True))
    with _hard_link_folder(settings.OUTPUT_DIR) as links:
        rows = earlier = None
        missing = 0
        # A concurrent save may delete the files that the rows name, so read the rows again if a file is missing. The
        # file counts as lost only if the rows have not changed.
        while rows is None or (missing and rows != earlier):
            earlier, rows = rows, list(tables.select(OUTPUTS, columns, output_ids))
            digests = {one for row in rows for one in Output(manifest=row[columns.index("manifest")]).digests}
            missing = sum(not _link(settings.OUTPUT_DIR / str(job_id) / digest, links) for digest in digests)
        _add_rows(writer, f"{OUTPUTS}/{job_id}-", rows)
        for digest in digests:
            writer.add_file(f"outputs/{job_id}/{digest}", links / digest)
    return {"output": bool(rows), "missing": missing}


@contextmanager
def _hard_link_folder(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder for hard links, which preserve files that are deleted while the backup runs."""
    (links := folder / LINKS_FOLDER).mkdir()
    try:
        yield links
    finally:
        shutil.rmtree(links)


def _link(path: Path, links: Path) -> bool:
    """Hard-links the file into `links`, and returns False if the file is gone."""
    with suppress(FileExistsError, FileNotFoundError):
        os.link(path, links / path.name)
    return (links / path.name).exists()
