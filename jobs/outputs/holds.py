"""Records the transfers that are using a lineage's chunks, so that a sweep in any process spares what they need.

The records are empty files in `outputs/holds/LINEAGE/`, so a transfer does not write to the database:

    began-ALLOCATION      Its time is when the node began the save that it has not published yet.
    sending-ALLOCATION    Its time is that save's latest request.
    fetching-JOB-DIGEST   Its time is the latest request of a client that downloads the snapshot.
    reading-RANDOM-DIGEST It is locked while a process of the server reads the snapshot.
    spared                A sweep has left chunks for one of these.

A folder without a live record means that the lineage is due a sweep.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from django.conf import settings

SILENCE = 15 * 60  # Seconds without a request, after which a transfer counts as abandoned.
MAX_SAVE = 24 * 3600  # Seconds for which a save's chunks are spared. It bounds what a save that never ends can take.


class Holds(NamedTuple):
    snapshots: set[str]
    saving_for: float | None  # Seconds since the oldest unpublished save began.
    has_expired: bool


def sending(lineage: int, allocation_id: int) -> None:
    """Notes a request of a node's save. If that fails on a full disk, the save at worst sends a chunk again."""
    began, latest = (_folder(lineage) / f"{name}-{allocation_id}" for name in ("began", "sending"))
    with contextlib.suppress(OSError):
        if not (began.exists() and _is_live(latest)):
            _touch(began)
        _touch(latest)


def save_ended(lineage: int, allocation_id: int) -> None:
    for name in ("sending", "began"):
        (_folder(lineage) / f"{name}-{allocation_id}").unlink(missing_ok=True)


def fetching(lineage: int, job_id: int, digest: str) -> None:
    with contextlib.suppress(OSError):
        _touch(_folder(lineage) / f"fetching-{job_id}-{digest}")


def is_fetched(lineage: int, job_id: int, digest: str) -> bool:
    return _is_live(_folder(lineage) / f"fetching-{job_id}-{digest}")


def end_fetches(lineage: int, job_id: int) -> None:
    for path in _folder(lineage).glob(f"fetching-{job_id}-*"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def reading(lineage: int, digests: Iterable[str]) -> Iterator[None]:
    """Keeps snapshots whole until the block or the process ends. Check that their rows still exist after entering."""
    with contextlib.ExitStack() as stack:
        for digest in set(digests):
            with contextlib.suppress(OSError):  # A full disk must not stop downloads.
                stack.enter_context(_locked_record(lineage, digest))
        yield


def note_sweep(lineage: int, has_spared: bool) -> None:
    """Records whether a sweep has spared chunks for a transfer, and so whether another is due when that ends."""
    with contextlib.suppress(OSError):
        if has_spared:
            _touch(_folder(lineage) / "spared")
        else:
            (_folder(lineage) / "spared").unlink(missing_ok=True)
            _folder(lineage).rmdir()  # It fails unless the folder is empty.


def live(lineage: int) -> Holds:
    snapshots, ages, has_expired = set(), [], False
    for path in _folder(lineage).glob("*-*"):
        kind, _, rest = path.name.partition("-")
        if not _is_live(path):
            has_expired = True
        elif kind == "began":
            ages.append(min(_age(path), MAX_SAVE))
        elif kind != "sending":
            snapshots.add(rest.rpartition("-")[2])
    return Holds(snapshots, max(ages, default=None), has_expired)


def forget_expired(lineage: int) -> None:
    for path in _folder(lineage).glob("*-*"):
        if not _is_live(path):
            path.unlink(missing_ok=True)


def due() -> Iterator[int]:
    """Yields the lineages in which a transfer has ended or was abandoned since their last sweep."""
    for folder in (settings.OUTPUT_DIR / "holds").glob("[0-9]*"):
        found = live(lineage := int(folder.name))
        if found.has_expired or (not found.snapshots and found.saving_for is None):
            yield lineage


@contextlib.contextmanager
def _locked_record(lineage: int, digest: str) -> Iterator[None]:
    while True:
        with _create(path := _folder(lineage) / f"reading-{os.urandom(8).hex()}-{digest}") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not path.exists():  # A sweep came before the lock, and took it for a dead process's.
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
            return


def _is_live(path: Path) -> bool:
    kind, _, rest = path.name.partition("-")
    if kind == "began":
        path = path.with_name(f"sending-{rest}")
    try:
        if kind != "reading":
            return time.time() - path.stat().st_mtime < SILENCE
        with path.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def _age(path: Path) -> float:
    try:
        return max(0, time.time() - path.stat().st_mtime)
    except FileNotFoundError:
        return 0


def _touch(path: Path) -> None:
    with _create(path) as file:
        os.utime(file.fileno())


def _create(path: Path) -> TextIO:
    while True:
        try:
            return path.open("a")
        except FileNotFoundError:  # A sweep removes the folder whenever it is empty.
            path.parent.mkdir(0o700, parents=True, exist_ok=True)


def _folder(lineage: int) -> Path:
    return settings.OUTPUT_DIR / "holds" / str(lineage)
