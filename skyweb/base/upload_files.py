"""The files of finished uploads, which jobs and pools share."""

import os
from pathlib import Path

from django.conf import settings

from skyweb.base.errors import Conflict, TooLarge


def path_of(digest: str) -> Path:
    """Returns an upload's path. Users who upload the same content share one file, whose digest the server verified."""
    return settings.UPLOAD_DIR / f"{digest}.tar.gz"


def require_size_allowed(packed_bytes: int) -> None:
    if packed_bytes > (limit := settings.MAX_PACKED_UPLOAD_BYTES):
        raise TooLarge(f"An upload may be {limit:,} bytes when packed. Leave data out with .skyignore.")


def touch(digest: str) -> bool:
    """Resets the upload's age for retention, and returns whether its file exists."""
    try:
        os.utime(path_of(digest))
    except FileNotFoundError:
        return False
    return True


def require_stored(digests: dict[str, str]) -> None:
    """Raises Conflict if an upload's file is gone. `digests` maps paths on the client's machine to uploads.

    Call this inside a `writing()` transaction, so that retention cannot delete an upload before the commit.
    """
    for path, digest in digests.items():
        if not touch(digest):
            raise Conflict(
                f"The upload of {path!r} is no longer on the server, whose retention limits may have removed it."
                " Send the file again with the `skyweb` command, which uploads local files."
            )
