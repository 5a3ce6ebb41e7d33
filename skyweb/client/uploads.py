"""Uploads a local file or folder, unless the server already has it."""

import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from skyweb import archive
from skyweb.client import ignore
from skyweb.client.connection import RETRY_FOR, Connection
from skyweb.client.errors import ApiError, ClientError
from skyweb.client.task_file import local_path
from skyweb.sizes import size_text

PART_BYTES = 4 * 1024 * 1024
CHECK_TIMEOUT = 600.0  # Seconds to wait for the server to verify a finished upload, which it reads in full.
# How many times to start an upload again after each HTTP error. A concurrent launch of the same folder can reset the
# upload on the server. Then either the next part gets 409, or the final verification gets 400.
_RESTARTS_BY_STATUS = {400: 2, 409: 20}
_NAMES_SHOWN = 8


def upload(connection: Connection, written: str, progress: Callable[[int, int], None], secret_files: list[Path]) -> str:
    try:
        return _upload(connection, written, ignore.select(local_path(written), secret_files), progress)
    except OSError as error:
        raise ClientError(f"Cannot upload {written}: {error.filename or 'packing it'}: {error.strerror}.") from None
    except archive.ArchiveError as error:
        raise ClientError(f"Cannot upload {written}: {error}") from None


def _upload(
    connection: Connection, written: str, selection: ignore.Selection, progress: Callable[[int, int], None]
) -> str:
    root = local_path(written).resolve()
    entries = [
        archive.Entry(f.name, str(root / f.name), f.mode, f.size, link=f.link) for f in sorted(selection.entries)
    ]
    for warning in selection.warnings:
        connection.notify(f"Warning: {warning}")
    for cause, names in selection.left_out.items():
        connection.notify(f"Left out of {written} because of {cause}: {_summarize_names(names)}")

    # The server includes its size limits in the state of any upload. Ask about a dummy digest, so that a huge folder is
    # refused before it is hashed.
    limits = _upload_state(connection, "0" * 64)
    size = sum(entry.size for entry in entries)
    if len(entries) > archive.MAX_ENTRIES:
        raise _too_large(written, entries, f"has {len(entries):,} entries; the limit is {archive.MAX_ENTRIES:,}", True)
    if size > limits["max_unpacked"]:
        raise _too_large(written, entries, f"holds {size_text(size)}; the limit is {size_text(limits['max_unpacked'])}")

    files = sum(not Path(entry.path).is_dir() for entry in entries)
    summary = f"{files:,} {'file' if files == 1 else 'files'}, {size_text(size)}"
    digest = archive.digest(entries)
    if _upload_state(connection, digest)["complete"]:
        connection.notify(f"{written} is unchanged ({summary}), so it is not uploaded again.")
        return digest
    connection.notify(f"Uploading {written} ({summary}).")
    with tempfile.TemporaryDirectory(prefix="skyweb-") as folder:
        packed = Path(folder, "upload.tar.gz")
        digest = archive.pack(entries, packed)  # A file may have changed since it was hashed above.
        if (size := packed.stat().st_size) > limits["max_packed"]:
            excess = f"packs to {size_text(size)}; the limit is {size_text(limits['max_packed'])}"
            raise _too_large(written, entries, excess)
        _send(connection, digest, packed, progress)
    return digest


def _send(connection: Connection, digest: str, packed: Path, progress: Callable[[int, int], None]) -> None:
    """Sends the archive in parts, skipping bytes that the server has from an earlier or a concurrent launch."""
    path, size = f"/uploads/{digest}", packed.stat().st_size
    restarts_left, from_start = Counter(_RESTARTS_BY_STATUS), False
    while True:
        state = _upload_state(connection, digest)
        offset = 0 if from_start or state["received"] > size else state["received"]
        try:
            with packed.open("rb") as file:
                file.seek(offset)
                while not state["complete"] and (part := file.read(PART_BYTES)):
                    progress(offset, size)
                    state = connection.call("PUT", path, part, query={"offset": offset}, retry_for=RETRY_FOR)
                    offset += len(part)
            progress(size, size)
            if not state["complete"]:
                connection.call("POST", path, retry_for=RETRY_FOR, timeout=CHECK_TIMEOUT)
            return
        except ApiError as error:
            if not restarts_left[error.status]:
                raise
            restarts_left[error.status] -= 1
            from_start = error.status == 400
            time.sleep(random.random())


def _upload_state(connection: Connection, digest: str) -> dict[str, Any]:
    return connection.call("GET", f"/uploads/{digest}", retry_for=RETRY_FOR)


def _summarize_names(names: list[str]) -> str:
    """Lists the first few ignored paths. Top-level ones and folders come first, as a job is likeliest to need them."""
    names = sorted(names, key=lambda name: (name.rstrip("/").count("/"), not name.endswith("/"), name))
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


def _too_large(written: str, entries: list[archive.Entry], excess: str, by_count: bool = False) -> ClientError:
    if entries[0].name == ".":
        return ClientError(f"{written} {excess}. Let the job fetch it from shared storage.")
    weights: Counter[str] = Counter()
    for entry in entries:
        top, slash, _ = entry.name.partition("/")
        weights[top + slash] += 1 if by_count else entry.size
    in_words: Callable[[int], str] = "{:,}".format if by_count else size_text
    biggest = ", ".join(f"{name} ({in_words(weight)})" for name, weight in weights.most_common(5) if weight)
    return ClientError(f"{written} {excess}. The biggest: {biggest}. List what the job does not need in .skyignore.")
