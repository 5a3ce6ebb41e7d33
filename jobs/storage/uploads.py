"""Receives uploads in parts, and checks them once complete. skyweb/archive.py defines the format."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings

from jobs.models import Upload
from skyweb import archive
from skyweb.base.errors import Conflict, Refused, TooLarge
from skyweb.base.upload_files import path_of, require_size_allowed, touch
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


def _partial(caller: Caller, digest: str) -> Path:
    return settings.UPLOAD_DIR / f"{digest}-{caller.user.id}.partial"
