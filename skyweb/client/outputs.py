"""Downloads a job's saved output into a folder. It fetches only the chunks that the folder lacks."""

import stat
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

from skyweb.client.connection import RETRY_FOR, Connection
from skyweb.client.errors import ApiError, ClientError
from skyweb.client.replies import OutputFile, Outputs, OutputSource
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import Bytes, OnChunk, SnapshotError, Source
from skyweb.snapshots.extract import extract
from skyweb.snapshots.listing import file_row
from skyweb.snapshots.manifest import Entry
from skyweb.snapshots.transfer import Remote

LISTINGS = 5  # How many times to start again, if a running job replaces the snapshot before its download has begun.
Progress = Callable[[int, int], None]


def listing(
    connection: Connection, job_id: int | str, task: int | str | None, snapshot: int | None, with_files: bool = True
) -> Outputs:
    query = {"task": task, "snapshot": snapshot, "files": None if with_files else "false"}
    found = connection.call("GET", f"/jobs/{job_id}/outputs", query=query, retry_for=RETRY_FOR)
    for one in found.get("unsaved", ()):
        connection.notify(f"Warning: {one['message']}")
    if found["error"] and not found.get("unsaved"):
        connection.notify(f"Warning: the latest save failed: {found['error']}.")
    if found.get("warning"):
        connection.notify(f"Warning: {found['warning']}")
    return found


def download(
    connection: Connection,
    job_id: int | str,
    folder: Path,
    task: int | str | None,
    snapshot: int | None,
    progress: Progress,
) -> Outputs:
    for tries_left in reversed(range(LISTINGS)):
        # The files are listed from the manifests, which the download reads anyway.
        found = listing(connection, job_id, task, snapshot, with_files=False)
        if not found["saved_at"]:
            raise ClientError(f"Job {job_id} has no saved output. A job saves what it writes in $SKYWEB_OUTPUT.")
        if "sources" not in found:
            raise connection.too_old()
        try:
            for source in found["sources"]:
                found["files"] += _extract(connection, source, folder, progress)
            break
        except ApiError as error:
            if error.status != 404 or not tries_left:
                raise
        except (OSError, SnapshotError) as error:
            raise ClientError(f"Cannot put the output in {folder}: {getattr(error, 'strerror', error)}") from None
    return found


def _extract(connection: Connection, source: OutputSource, folder: Path, progress: Progress) -> list[OutputFile]:
    def request(method: str, route: str, body: bytes) -> bytes:
        path = f"/jobs/{source['job_id']}/outputs/{source['digest']}/{route}"
        return connection.read(method, path, body, retry_for=RETRY_FOR)

    entries = manifest.read(remote := Remote(request), source["digest"])
    return put_in(folder, source, entries, _Counted(remote, progress))


def put_in(folder: Path, source: OutputSource, entries: list[Entry], chunks: Source) -> list[OutputFile]:
    """Writes a snapshot's entries to its place in the folder, and returns its files."""
    extract(chunks, entries, folder / source["folder"], folder)
    files = [entry for entry in entries if not stat.S_ISDIR(entry.mode)]
    if source["folder"]:
        files = [entry._replace(name=f"{source['folder']}/{entry.name}") for entry in files]
    return cast("list[OutputFile]", list(map(file_row, files)))


class _Counted:
    """A source of chunks that reports how many of the wanted bytes have arrived."""

    def __init__(self, remote: Remote, progress: Progress) -> None:
        self._remote, self._progress = remote, progress

    def fetch(self, wanted: Mapping[str, int], on_chunk: OnChunk) -> None:
        done, total, lock = 0, sum(wanted.values()), threading.Lock()

        def count(digest: str, data: Bytes) -> None:
            nonlocal done
            on_chunk(digest, data)
            with lock:
                done += wanted[digest]
                self._progress(done, total)

        self._remote.fetch(wanted, count)
