"""The files of finished uploads, which jobs and pools share."""

import os
from pathlib import Path

from django.conf import settings

from skyweb.base.errors import Conflict, TooLarge


def path_of(digest: str) -> Path:
    """Users who upload the same content share the file; the digest has been checked against it."""
    return settings.UPLOAD_DIR / f"{digest}.tar.gz"


def require_size_allowed(packed_bytes: int) -> None:
    if packed_bytes > (limit := settings.MAX_PACKED_UPLOAD_BYTES):
        raise TooLarge(f"An upload may be {limit:,} bytes when packed. Leave data out with .skyignore.")


def touch(digest: str) -> bool:
    """Returns whether it is there. Retention counts its age from now."""
    try:
        os.utime(path_of(digest))
    except FileNotFoundError:
        return False
    return True


def require_stored(digests: dict[str, str]) -> None:
    """Call it inside `writing`, in which retention removes them."""
    for path, digest in digests.items():
        if not touch(digest):
            raise Conflict(
                f"The upload of {path!r} is no longer on the server, whose retention limits may have removed it."
                " Send the file again with the `skyweb` command, which uploads it anew."
            )
