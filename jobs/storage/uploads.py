"""Uploads on the server. A client sends a snapshot's chunks and publishes it, or sends a tar, which is converted."""

import contextlib
import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings
from django.utils import timezone

from jobs.models import Upload
from jobs.storage import tars
from jobs.storage.chunks import Scope, check_whole, require_whole
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Refused, TooLarge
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
    """Tells how much of an upload has arrived, and resets the age of a complete one for retention."""
    if upload := find(digest, caller.user.id):
        with writing(wake=None):
            if Upload.objects.filter(id=upload.id).update(used_at=timezone.now()):
                return _progress(True, upload.packed_bytes)
    try:
        return _progress(False, _partial(caller, digest).stat().st_size)
    except FileNotFoundError:
        return _progress(False, 0)


def own_scope(caller: Caller) -> Scope:
    caller.require_member("upload files")
    return Scope.of_uploads(caller.user.id)


def publish(caller: Caller, snapshot: str) -> Progress:
    """Makes an upload of a snapshot. All its chunks must be in the caller's scope, so a digest alone gives nothing."""
    with (scope := own_scope(caller)).locked():
        summary, stored = require_whole(scope, snapshot)
        require_size_allowed(stored)
        if summary.size > (limit := settings.MAX_UNPACKED_UPLOAD_BYTES):
            raise TooLarge(f"An upload's files may be {limit:,} bytes in all. Leave data out with .skyignore.")
        return _record(caller, snapshot, snapshot, stored, summary.size)


def publish_converted(caller: Caller, digest: str, snapshot: str, packed_bytes: int, unpacked_bytes: int) -> Progress:
    """Makes an upload of a snapshot that was converted from an archive, to which the limits have been applied."""
    with (scope := own_scope(caller)).locked():
        require_whole(scope, snapshot)
        return _record(caller, digest, snapshot, packed_bytes, unpacked_bytes)


def require_size_allowed(packed_bytes: int) -> None:
    if packed_bytes > (limit := settings.MAX_PACKED_UPLOAD_BYTES):
        raise TooLarge(f"An upload may be {limit:,} bytes when packed. Leave data out with .skyignore.")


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
        found, unpacked_bytes = tars.check(checking, so_far.max_unpacked)
        if found != digest:
            raise SnapshotError("its content does not match its digest; did the files change while packing?")
        snapshot = tars.to_snapshot(checking, own_scope(caller))
    except FileNotFoundError:
        if (now := progress(caller, digest)).complete:
            return now
        raise Conflict("No part of this upload has arrived.") from None
    except SnapshotError as error:
        raise Refused(f"The upload was refused: {error}") from None
    finally:
        checking.unlink(missing_ok=True)
        partial.unlink(missing_ok=True)
    return publish_converted(caller, digest, snapshot, so_far.received, unpacked_bytes)


def stored(digests: Collection[str], owner_id: int | None = None) -> dict[str, Upload]:
    """Returns those of the uploads whose files are on the server, by digest. They are of any owner unless one is given.

    A digest names the same files for every owner, so any copy serves a job or a pool that was allowed to use it.
    """
    rows = Upload.objects.filter(digest__in=digests)
    rows = rows.filter(owner=owner_id) if owner_id else rows
    # After a restore of only the database, there are rows without chunks.
    return {one.digest: one for one in rows.order_by("id") if scope_of(one).store.size_of(one.snapshot)}


def find(digest: str, owner_id: int | None = None) -> Upload | None:
    return stored([digest], owner_id).get(digest)


def find_whole(digest: str) -> Upload | None:
    """Like `find`, but deletes each copy that has lost a chunk, so that its owner's next launch sends it again."""
    while (upload := find(digest)) and not _is_whole(upload):
        with (scope := scope_of(upload)).locked():
            if not _is_whole(upload):  # Its owner may have mended it meanwhile.
                with writing(wake=None):
                    upload.delete()
                scope.mark_unswept()
    return upload


def scope_of(upload: Upload) -> Scope:
    return Scope.of_uploads(upload.owner_id)


def require_stored(digests: Mapping[str, str]) -> None:
    """Resets the uploads' age, or raises Conflict if one is gone. `digests` maps local paths to uploads.

    Call this inside a `writing()` transaction, so that retention cannot delete an upload before the commit.
    """
    if not digests:
        return
    found = stored(digests.values())
    for path, digest in digests.items():
        if digest not in found:
            raise Conflict(
                f"The upload of {path!r} is no longer on the server, whose retention limits may have removed it."
                " Send the file again with the `skyweb` command, which uploads local files."
            )
    Upload.objects.filter(digest__in=found).update(used_at=timezone.now())


def same_files(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Whether two maps of local paths to uploads have the same names, modes and contents, whatever the files' times.

    It reads manifests, so call it outside the write lock. An upload that is gone equals only itself.
    """
    return first.keys() == second.keys() and all(_are_alike(first[path], second[path]) for path in first)


def _is_whole(upload: Upload) -> bool:
    with contextlib.suppress(Conflict):
        return bool(check_whole(scope_of(upload), upload.snapshot))
    return False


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


def _record(caller: Caller, digest: str, snapshot: str, packed_bytes: int, unpacked_bytes: int) -> Progress:
    fields = {"snapshot": snapshot, "packed_bytes": packed_bytes, "unpacked_bytes": unpacked_bytes}
    with writing(wake=None):
        Upload.objects.update_or_create(fields | {"used_at": timezone.now()}, owner=caller.user, digest=digest)
    return _progress(True, packed_bytes)


def _progress(complete: bool, received: int) -> Progress:
    return Progress(complete, received, settings.MAX_PACKED_UPLOAD_BYTES, settings.MAX_UNPACKED_UPLOAD_BYTES)


def _partial(caller: Caller, digest: str) -> Path:
    return settings.UPLOAD_DIR / f"{digest}-{caller.user.id}.partial"
