"""Receives the `sky` client's zip of a task's local files, and converts each local path to an ordinary upload.

A path from the client is looked up only among the zip's entries, never on disk, so it cannot name a server's file.
"""

import calendar
import fcntl
import hashlib
import io
import json
import os
import shutil
import stat
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from pydantic import BaseModel, Field

from jobs.storage import conversion, uploads
from jobs.storage.uploads import require_size_allowed
from skyweb.base.errors import Refused, TooLarge
from skyweb.base.web.fields import Digest, Id
from skyweb.skycompat import signin
from skyweb.snapshots import manifest
from skyweb.snapshots.chunks import CHUNK_BYTES as PIECE_BYTES
from skyweb.snapshots.chunks import SnapshotError
from users.access import Caller, caller_of
from users.models import Role
from users.signin.proxy import apply_trusted_headers

CHUNK_BYTES = 95_000_000  # The client's chunk size, which a server cannot change.
# A zip smaller than this is uploaded again at every launch, so that a `chmod` takes effect. The hash that identifies a
# zip (its blob id) does not cover modes or times.
MIN_REUSED_BYTES = 16 << 20
MAX_INDEX_BYTES = 64 << 20
BLOCK = 1 << 20
ENTRY_BYTES = 512  # What each entry counts as, besides its content, towards the limit on a task's files.
HOUR = 3600


class BlobQuery(BaseModel):
    blob_id: Digest
    size_bytes: Id = 0


class ChunkQuery(BaseModel):
    upload_id: Digest
    chunk_index: Id
    total_chunks: Annotated[int, Field(ge=1)]


def check_exists(request: HttpRequest, query: BlobQuery) -> HttpResponse:
    """Tells the client whether it can skip uploading this zip."""
    require_size_allowed(query.size_bytes)
    whole = _blob_folder(caller_of(request), query.blob_id) / "whole"
    return JsonResponse({"exists": whole.exists() and whole.stat().st_size >= MIN_REUSED_BYTES})


def chunk_size_limit(head: HttpRequest) -> int:
    """Returns the most bytes allowed in an upload's body, given `head`, a request with only its headers.

    Unless the sender may upload, returns 0, which selects the default limit, so that strangers cannot fill the disk.
    This runs before any middleware, so it handles proxy headers and credentials itself.
    """
    apply_trusted_headers(head)
    caller = signin.authenticate(head)
    return CHUNK_BYTES if caller and caller.user.role != Role.VIEWER else 0


def receive_chunk(request: HttpRequest, chunk: ChunkQuery) -> HttpResponse:
    """Stores one chunk, and joins the zip when all have arrived. Chunks arrive concurrently, in any order."""
    require_size_allowed((chunk.total_chunks - 1) * CHUNK_BYTES + 1)
    if chunk.chunk_index >= chunk.total_chunks:
        raise Refused("chunk_index must be below total_chunks.")
    folder = _blob_folder(caller_of(request), chunk.upload_id)
    chunks = [folder / f"{index}-of-{chunk.total_chunks}" for index in range(chunk.total_chunks)]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "draft")
        with draft.open("wb") as file:
            shutil.copyfileobj(request, file, BLOCK)
        with _lock_folder(folder):
            draft.replace(chunks[chunk.chunk_index])
            if not all(path.exists() for path in chunks):
                return JsonResponse({"status": "uploading"})
            with chunks[0].replace(draft).open("ab") as file:
                for path in chunks[1:]:
                    with path.open("rb") as source:
                        shutil.copyfileobj(source, file, BLOCK)
                    path.unlink()
            with _open_zip(draft) as zipped:
                if _blob_id(zipped) != chunk.upload_id:
                    raise Refused("The upload does not match its id. Did the files change while they were packed?")
            (folder / "digests").unlink(missing_ok=True)
            draft.replace(folder / "whole")
    return JsonResponse({"status": "completed"})


def import_zip(caller: Caller, blob_id: str | None, paths: dict[str, str]) -> dict[str, str]:
    """Turns the `sky` client's zip into an upload for each path on the client's machine, and returns path -> digest.

    `paths` maps each of those paths to its path in the zip.
    """
    if not (blob_id and paths):
        return {}
    folder = _blob_folder(caller, blob_id)
    if not (folder / "whole").exists():
        raise Refused("The files of this task have not arrived, or have expired. Run the command again.")
    with _lock_folder(folder), _open_zip(folder / "whole") as zipped:
        known, bytes_left = dict[str, str](), settings.MAX_UNPACKED_UPLOAD_BYTES
        # Load zip path -> upload digest, if an earlier launch from this zip cached it.
        with suppress(FileNotFoundError, ValueError):
            known = json.loads((folder / "digests").read_text())
        digests = {zip_path: known.get(zip_path, "") for zip_path in paths.values()}
        for zip_path, digest in digests.items():
            entries = _entries(zipped, zip_path)
            if (bytes_left := bytes_left - sum(ENTRY_BYTES + entry.file_size for entry in entries.values())) < 0:
                raise TooLarge(f"A task's files may be {settings.MAX_UNPACKED_UPLOAD_BYTES:,} bytes in all.")
            if not (digest and uploads.progress(caller, digest).complete):
                digests[zip_path] = _store(caller, zipped, entries)
        (folder / "digests").write_text(json.dumps(digests))
    return {local_path: digests[zip_path] for local_path, zip_path in paths.items()}


def _entries(zipped: zipfile.ZipFile, zip_path: str) -> dict[str, zipfile.ZipInfo]:
    """Returns the entries under `zip_path`, by relative name. If the path is a single file, its name is `.`."""
    root, found, exists = zip_path.strip("/"), dict[str, zipfile.ZipInfo](), False
    for entry in zipped.infolist():
        name = entry.filename.strip("/")
        if name == root and not (entry.is_dir() or _is_link(entry)):
            return {".": entry}
        exists |= name == root  # If `zip_path` is a symlink, the client has packed its target's files beneath it.
        if name.startswith(f"{root}/"):
            found.setdefault(name[len(root) + 1 :], entry)
    if not exists:
        raise Refused(f"The file names the local path {zip_path[:200]!r}, which is not in the upload.")
    # Skip entries beneath a symlink. The client packed them only because another path in the task file names them.
    links = {name for name, entry in found.items() if _is_link(entry)}
    names = (name for name in found if not (links and links.intersection(map(str, Path(name).parents))))
    return {name: found[name] for name in sorted(names, key=os.fsencode)}


def _store(caller: Caller, zipped: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo]) -> str:
    """Stores the entries as an upload, and returns its digest."""
    scope = uploads.own_scope(caller)
    try:
        digest = conversion.to_snapshot(_members(zipped, entries), scope)
        manifest.read(scope.store, digest)  # This refuses entries that conflict.
    except SnapshotError as error:
        raise Refused(f"The upload was refused: {error}") from None
    sizes = sum(one.compress_size for one in entries.values()), sum(one.file_size for one in entries.values())
    uploads.publish_converted(caller, digest, digest, *sizes)
    return digest


def _members(zipped: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo]) -> Iterator[conversion.Member]:
    # A zip has the client's local times, and no zone, so they are read as UTC. If that puts files in the future, which
    # confuses tools such as `make`, whole hours are taken off all of them.
    newest = max(map(_time_of, entries.values()), default=0)
    ahead = max(0, -((int(time.time()) - newest) // HOUR) * HOUR) if newest < time.time() + 26 * HOUR else 0
    for name, info in entries.items():
        mode, mtime_ns = info.external_attr >> 16 & 0o777, max(0, _time_of(info) - ahead) * 10**9
        with zipped.open(info) as content:
            if _is_link(info):
                link = os.fsdecode(content.read(manifest.MAX_NAME_BYTES + 1))
                entry = manifest.Entry(name, stat.S_IFLNK | 0o777, mtime_ns, link=link)
            elif info.is_dir():
                entry = manifest.Entry(name, stat.S_IFDIR | (mode or 0o755), mtime_ns)
            else:
                entry = manifest.Entry(name, stat.S_IFREG | (mode or 0o644), mtime_ns, info.file_size)
            if problem := manifest.name_problem(name, entry.link):
                raise SnapshotError(f"The zip's entry {name[:200]!r} {problem}.")
            yield entry, _pieces(content, entry.size)


def _pieces(content: IO[bytes], size: int) -> Iterator[bytes]:
    for start in range(0, size, PIECE_BYTES):
        if len(piece := content.read(PIECE_BYTES)) < min(PIECE_BYTES, size - start):
            raise zipfile.BadZipFile
        yield piece


def _time_of(info: zipfile.ZipInfo) -> int:
    """Returns 0 for an entry without a time, which a zip dates 1980."""
    return calendar.timegm(info.date_time) if info.date_time[0] > 1980 else 0


def _blob_id(zipped: zipfile.ZipFile) -> str:
    """Computes the id that the client gives to a zip with these contents."""
    hasher = hashlib.sha256()
    for entry in sorted(zipped.infolist(), key=lambda entry: entry.filename):
        with zipped.open(entry) as content:
            hasher.update(entry.filename.encode() + hashlib.file_digest(content, "sha256").digest())  # type: ignore[call-overload]
    return hasher.hexdigest()


@contextmanager
def _open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    require_size_allowed(path.stat().st_size)
    try:
        with _BoundedReads(path) as file, zipfile.ZipFile(file) as zipped:
            entries, max_bytes = zipped.infolist(), settings.MAX_UNPACKED_UPLOAD_BYTES
            if len(entries) > manifest.MAX_ENTRIES or sum(entry.file_size for entry in entries) > max_bytes:
                raise TooLarge(f"An upload may unpack to {manifest.MAX_ENTRIES:,} entries and {max_bytes:,} bytes.")
            # Allow only stored and deflated entries. With bzip2 or LZMA, one read can expand enough to exhaust memory.
            if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
                raise zipfile.BadZipFile
            yield zipped
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise Refused("The upload is not a whole zip file of the kind that `sky` makes.") from None


class _BoundedReads(io.FileIO):
    """A file that refuses huge reads, because `zipfile` reads a zip's index whole, at whatever size the zip claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_INDEX_BYTES:
            raise TooLarge(f"An upload may have {manifest.MAX_ENTRIES:,} entries. List the rest in .skyignore.")
        return super().read(size)


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    """Locks a folder across processes, because concurrent launches often upload the same files."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _blob_folder(caller: Caller, blob_id: str) -> Path:
    """Returns the caller's folder for a zip. Each user has their own, so knowing a blob id gives no access to files."""
    caller.require_member("upload files")
    folder = _root() / blob_id / str(caller.user.id)
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    return folder


def _root() -> Path:
    return settings.UPLOAD_DIR / "sky"


def _is_link(entry: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(entry.external_attr >> 16)
