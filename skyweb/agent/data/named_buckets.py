"""Makes, fills and deletes named buckets. It runs on a worker, so that no task file can aim the server anywhere."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from skyweb.archive import ArchiveError, scan
from skyweb.protocol import Bucket, Mount

MARKER = ".skyweb-storage"
NOT_FOUND = (3, 4)  # rclone's exit codes for a missing folder and a missing file.

Rclone = Callable[..., "subprocess.CompletedProcess[bytes]"]


def prepare(bucket: Bucket, remote: str, rclone: Rclone, unpack: Callable[[Mount, Path], None]) -> None:
    """Raises ArchiveError. Only a bucket that was missing gets the marker, and only one with the marker is deleted."""
    import tempfile  # Late, or every supervisor would carry it.

    def must(what: str, *arguments: str, absent_ok: bool = False, **options: bytes) -> bytes | None:
        done = rclone(*arguments, **options)
        if absent_ok and done.returncode in NOT_FOUND:
            return None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ArchiveError(f"cannot {what} {bucket.url}: {cause}")
        return done.stdout

    marker = f"{remote}/{MARKER}"
    found = must("reach", "lsf", remote, "--max-depth=1", f"--include=/{MARKER}", absent_ok=True)
    if bucket.erase:
        if found and must("read", "cat", marker, "--count=100") == bucket.claim.encode():
            # The marker goes last, so that a deletion which is cut short can be taken up again.
            must("empty", "delete", remote, f"--exclude=/{MARKER}")
            must("delete", "purge", remote)
            print(f"[skyweb: deleted {bucket.url}]", flush=True)
        else:
            why = "it does not exist" if found is None else "skyweb did not create it"
            print(f"[skyweb: left {bucket.url} alone: {why}]", flush=True)
        return
    if found is None:
        must("create", "mkdir", remote)
        must("create", "rcat", marker, input=bucket.claim.encode())
    for mount in bucket.fill:
        with tempfile.TemporaryDirectory(prefix="skyweb-") as folder:
            unpack(mount, Path(folder))
            if links := [entry.name for entry in scan(Path(folder)) if entry.link]:
                print(f"[skyweb: a bucket holds no links, so {bucket.url} lacks {links[:5]!a}]", flush=True)
            must("fill", "copy", folder, remote, "--checksum", f"--exclude=/{MARKER}")
