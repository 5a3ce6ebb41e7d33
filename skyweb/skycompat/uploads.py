"""The client sends one zip for all of a file's local paths. Each becomes an upload of the usual kind.

A path that the client names is only ever looked up among the zip's entries.
"""

import fcntl
import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from pydantic import BaseModel, Field

from jobs.storage import uploads
from skyweb import archive
from skyweb.base.errors import Refused, TooLarge
from skyweb.base.upload_files import require_size_allowed
from skyweb.base.web.fields import Digest, Id
from skyweb.skycompat import signin
from users.access import Caller, caller_of
from users.models import Role
from users.signin.proxy import believe_if_trusted

PIECE_BYTES = 95_000_000  # The client's, which it does not let us choose.
# The client's name for a zip leaves out files' modes. A small one is always sent again, so that a `chmod` arrives.
SMALLEST_REUSED = 16 << 20
MAX_INDEX_BYTES = 64 << 20
BLOCK = 1 << 20


class Offer(BaseModel):
    blob_id: Digest
    size_bytes: Id = 0


class Piece(BaseModel):
    upload_id: Digest
    chunk_index: Id
    total_chunks: Annotated[int, Field(ge=1)]


def offer(request: HttpRequest, query: Offer) -> HttpResponse:
    require_size_allowed(query.size_bytes)
    whole = _folder(caller_of(request), query.blob_id) / "whole"
    return JsonResponse({"exists": whole.exists() and whole.stat().st_size >= SMALLEST_REUSED})


def piece_limit(head: HttpRequest) -> int:
    """Asked while a body arrives, before any middleware has run."""
    believe_if_trusted(head)
    caller = signin.identify(head)
    return PIECE_BYTES if caller and caller.user.role != Role.VIEWER else 0


def receive(request: HttpRequest, piece: Piece) -> HttpResponse:
    """Pieces come side by side, in any order."""
    require_size_allowed((piece.total_chunks - 1) * PIECE_BYTES + 1)
    if piece.chunk_index >= piece.total_chunks:
        raise Refused("chunk_index must be below total_chunks.")
    folder = _folder(caller_of(request), piece.upload_id)
    pieces = [folder / f"{index}-of-{piece.total_chunks}" for index in range(piece.total_chunks)]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "draft")
        with draft.open("wb") as file:
            shutil.copyfileobj(request, file, BLOCK)
        with _alone_in(folder):
            draft.replace(pieces[piece.chunk_index])
            if not all(path.exists() for path in pieces):
                return JsonResponse({"status": "uploading"})
            with pieces[0].replace(draft).open("ab") as file:
                for path in pieces[1:]:
                    with path.open("rb") as source:
                        shutil.copyfileobj(source, file, BLOCK)
                    path.unlink()
            with _opened(draft) as zipped:
                if _name_of(zipped) != piece.upload_id:
                    raise Refused("The upload does not match its id. Did the files change while they were packed?")
            (folder / "digests").unlink(missing_ok=True)
            draft.replace(folder / "whole")
    return JsonResponse({"status": "completed"})


def adopt(caller: Caller, blob_id: str | None, paths: dict[str, str]) -> dict[str, str]:
    """Gives the digest of an upload for each path as written."""
    if not (blob_id and paths):
        return {}
    folder = _folder(caller, blob_id)
    if not (folder / "whole").exists():
        raise Refused("The files of this task have not arrived, or have expired. Run the command again.")
    with _alone_in(folder), _opened(folder / "whole") as zipped:
        known, room = dict[str, str](), settings.MAX_UNPACKED_UPLOAD_BYTES
        with suppress(FileNotFoundError, ValueError):  # A second launch from the same zip need not read it.
            known = json.loads((folder / "digests").read_text())
        digests = {place: known.get(place, "") for place in paths.values()}
        for place, digest in digests.items():
            entries = _entries(zipped, place)
            if (room := room - sum(tarfile.BLOCKSIZE + entry.file_size for entry in entries.values())) < 0:
                raise TooLarge(f"A task's files may be {settings.MAX_UNPACKED_UPLOAD_BYTES:,} bytes in all.")
            if not (digest and uploads.progress(caller, digest).complete):
                digests[place] = _store(caller, zipped, entries)
        (folder / "digests").write_text(json.dumps(digests))
    return {written: digests[place] for written, place in paths.items()}


def _entries(zipped: zipfile.ZipFile, place: str) -> dict[str, zipfile.ZipInfo]:
    """By name within the place. A single file is named `.`."""
    root, found, exists = place.strip("/"), dict[str, zipfile.ZipInfo](), False
    for entry in zipped.infolist():
        name = entry.filename.strip("/")
        if name == root and not (entry.is_dir() or _is_link(entry)):
            return {".": entry}
        exists |= name == root  # If it is a link, what it leads to follows.
        if name.startswith(f"{root}/"):
            found.setdefault(name[len(root) + 1 :], entry)
    if not exists:
        raise Refused(f"The file names the local path {place[:200]!r}, which is not in the upload.")
    # What lies beneath a link was packed for another path of the same file.
    links = {name for name, entry in found.items() if _is_link(entry)}
    names = (name for name in found if not (links and links.intersection(map(str, Path(name).parents))))
    return {name: found[name] for name in sorted(names, key=os.fsencode)}


def _store(caller: Caller, zipped: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo]) -> str:
    hasher = hashlib.sha256()
    for block in _tar(zipped, entries):
        hasher.update(block)
    digest = hasher.hexdigest()
    if not uploads.progress(caller, digest).complete:
        with tempfile.TemporaryFile(dir=_root()) as packed, _alone_in(settings.UPLOAD_DIR / "sky-locks" / digest[:2]):
            with gzip.GzipFile("", "wb", 1, packed, mtime=0) as out:
                out.writelines(_tar(zipped, entries))
            offset = packed.seek(0)
            while part := packed.read(4 * BLOCK):
                uploads.receive(caller, digest, offset, part)
                offset += len(part)
            uploads.complete(caller, digest)  # It checks every name, as for any upload.
    return digest


def _tar(zipped: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo]) -> Iterator[bytes]:
    """The bytes that skyweb/archive.py makes of the same files, so both clients share one upload."""
    for name, entry in entries.items():
        member = tarfile.TarInfo(name)
        member.mode = 0o755
        with zipped.open(entry) as content:
            if _is_link(entry):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(content.read(archive.MAX_NAME_BYTES + 1))
            elif entry.is_dir():
                member.type = tarfile.DIRTYPE
            else:
                member.size, member.mode = entry.file_size, 0o755 if entry.external_attr >> 16 & stat.S_IXUSR else 0o644
            yield member.tobuf(tarfile.PAX_FORMAT)
            while member.size and (block := content.read(BLOCK)):
                yield block
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _name_of(zipped: zipfile.ZipFile) -> str:
    hasher = hashlib.sha256()
    for entry in sorted(zipped.infolist(), key=lambda entry: entry.filename):
        with zipped.open(entry) as content:
            hasher.update(entry.filename.encode() + hashlib.file_digest(content, "sha256").digest())  # type: ignore[call-overload]
    return hasher.hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    require_size_allowed(path.stat().st_size)
    try:
        with _BoundedReads(path) as file, zipfile.ZipFile(file) as zipped:
            entries, most = zipped.infolist(), settings.MAX_UNPACKED_UPLOAD_BYTES
            if len(entries) > archive.MAX_ENTRIES or sum(entry.file_size for entry in entries) > most:
                raise TooLarge(f"An upload may unpack to {archive.MAX_ENTRIES:,} entries and {most:,} bytes.")
            # The other methods unpack without bound in one read.
            if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
                raise zipfile.BadZipFile
            yield zipped
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise Refused("The upload is not a whole zip file of the kind that `sky` makes.") from None


class _BoundedReads(io.FileIO):
    """`zipfile` reads the whole index at once, however large the file says that it is."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_INDEX_BYTES:
            raise TooLarge(f"An upload may have {archive.MAX_ENTRIES:,} entries. List the rest in .skyignore.")
        return super().read(size)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Launches side by side often bring the same files."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _folder(caller: Caller, blob_id: str) -> Path:
    """Each user's own, so that knowing an id gives nobody the files."""
    caller.require_member("upload files")
    folder = _root() / blob_id / str(caller.user.id)
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    return folder


def _root() -> Path:
    return settings.UPLOAD_DIR / "sky"


def _is_link(entry: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(entry.external_attr >> 16)
