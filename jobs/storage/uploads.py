"""Receives uploads in parts, and checks them once complete. skyweb/archive.py defines the format."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings

from jobs.models import Upload
from jobs.storage.chunks import Scope
from skyweb import archive
from skyweb.base.errors import Conflict, Refused, TooLarge
from skyweb.base.upload_files import path_of, require_size_allowed, touch
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import SnapshotError
from users.access import Caller


@dataclass(frozen=True)
class Progress:
    complete: bool
    received: int
    max_packed: int
    max_unpacked: int


def progress(caller: Caller, digest: str) -> Progress:
    complete = Upload.objects.filter(owner=caller.user, digest=digest).exists() and touch(digest)
    file = path_of(digest) if complete else _partial(caller, digest)
    received = file.stat().st_size if file.exists() else 0
    return Progress(complete, received, settings.MAX_PACKED_UPLOAD_BYTES, settings.MAX_UNPACKED_UPLOAD_BYTES)


def receive(caller: Caller, digest: str, offset: int, data: bytes) -> Progress:
    caller.require_member("upload files")
    so_far, partial = progress(caller, digest), _partial(caller, digest)
    if so_far.complete:
        return so_far
    if offset > so_far.received:
        raise Conflict(f"This part starts at byte {offset}, but only {so_far.received} have arrived.")
    try:
        require_size_allowed(offset + len(data))
        with partial.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
    except (TooLarge, OSError):
        # Delete what has arrived, because an OSError most likely means that the disk is full.
        partial.unlink(missing_ok=True)
        raise
    return progress(caller, digest)


def complete(caller: Caller, digest: str) -> Progress:
    caller.require_member("upload files")
    so_far, partial = progress(caller, digest), _partial(caller, digest)
    if so_far.complete:
        return so_far
    # Check a private copy, so that a part which arrives late cannot change the file after the check.
    checking = partial.with_suffix(f".{os.urandom(4).hex()}")
    try:
        with partial.open("rb") as source, checking.open("wb") as copy:
            shutil.copyfileobj(source, copy, 1 << 20)
            copy.flush()
            os.fsync(copy.fileno())
        found, unpacked_bytes = archive.check(checking, so_far.max_unpacked)
        if found != digest:
            raise archive.ArchiveError("its content does not match its digest; did the files change while packing?")
        checking.replace(path_of(digest))
    except FileNotFoundError:
        if (now := progress(caller, digest)).complete:
            return now
        raise Conflict("No part of this upload has arrived.") from None
    except archive.ArchiveError as error:
        raise Refused(f"The upload was refused: {error}") from None
    finally:
        checking.unlink(missing_ok=True)
        partial.unlink(missing_ok=True)
    sizes = {"packed_bytes": so_far.received, "unpacked_bytes": unpacked_bytes}
    Upload.objects.get_or_create(owner=caller.user, digest=digest, defaults=sizes)
    return progress(caller, digest)


def find(digest: str, owner_id: int | None = None) -> Upload | None:
    """Returns an upload whose files are on the server, of any owner unless one is given.

    A digest names the same files for every owner, so any copy serves a job or a pool that was allowed to use it.
    """
    rows = Upload.objects.filter(digest=digest).exclude(snapshot="")
    rows = rows.filter(owner=owner_id) if owner_id else rows
    # After a restore of only the database, there are rows without chunks.
    return next((one for one in rows.order_by("-id") if scope_of(one).store.size_of(one.snapshot)), None)


def scope_of(upload: Upload) -> Scope:
    return Scope.of_uploads(upload.owner_id)


def same_files(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Whether two maps of local paths to uploads have the same names, modes and contents, whatever the files' times.

    It reads manifests, so call it outside the write lock. An upload that is gone equals only itself.
    """
    return first.keys() == second.keys() and all(_are_alike(first[path], second[path]) for path in first)


def _are_alike(*digests: str) -> bool:
    if digests[0] == digests[1]:
        return True
    if len(found := list(filter(None, map(find, digests)))) < 2:
        return False
    try:
        first, second = (set(manifest.read_root(scope_of(one).store, one.snapshot)) for one in found)
        return _contents(found[0], first - second) == _contents(found[1], second - first)
    except SnapshotError:
        return False


def _contents(upload: Upload, pages: set[str]) -> set[object]:
    """Leaves out the bits that let others write, which follow the umask of whoever checked the files out."""
    rows = (row for page in pages for row in manifest.read_page(scope_of(upload).store.read(page)))
    return {(row.name, row.first_chunk, 0 if row.link else row.mode & 0o755, row.content) for row in rows}


def _partial(caller: Caller, digest: str) -> Path:
    return settings.UPLOAD_DIR / f"{digest}-{caller.user.id}.partial"
