"""Uploads a local file or folder as a snapshot. Only what changed since its last upload is read and sent."""

import functools
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from skyweb.addresses import is_loopback
from skyweb.client import upload_index
from skyweb.client.connection import RETRY_FOR, Connection
from skyweb.client.errors import ApiError, ClientError
from skyweb.client.files.selection import select
from skyweb.client.task_file import local_path
from skyweb.client.upload_reader import Reader
from skyweb.sizes import size_text
from skyweb.snapshots import chunks
from skyweb.snapshots.builder import Builder, Index
from skyweb.snapshots.chunks import Bytes, OnChunk, SnapshotError
from skyweb.snapshots.manifest import MAX_ENTRIES
from skyweb.snapshots.transfer import Remote
from skyweb.snapshots.tree import Changed, File

LISTINGS = 5  # How many times to list a folder whose files are being rewritten.
SENDINGS = 3  # How many times to send a snapshot whose chunks the server then says that it lacks.
ANNOUNCED_BYTES = 16 << 20  # An upload that has this much to read says so before it starts.


def upload(connection: Connection, written: str, progress: Callable[[int, int], None], secret_files: list[Path]) -> str:
    try:
        return _Upload(connection, written, progress, secret_files).run()
    except OSError as error:
        advice = " Make it readable, or list it in .skyignore." * isinstance(error, PermissionError)
        problem = f"{error.filename or 'reading it'}: {error.strerror}.{advice}"
        raise ClientError(f"Cannot upload {written}: {problem}") from None
    except SnapshotError as error:
        raise ClientError(f"Cannot upload {written}: {error}") from None
    except Changed as error:
        name = "it" if str(error) == "." else error
        advice = "Stop what writes it, or list it in .skyignore."
        raise ClientError(f"Cannot upload {written}: {name} keeps changing while it is read. {advice}") from None


class _Upload:
    def __init__(
        self, connection: Connection, written: str, progress: Callable[[int, int], None], secret_files: list[Path]
    ) -> None:
        self._connection, self._written, self._progress = connection, written, progress
        self._select = functools.partial(select, local_path(written), secret_files)
        self._began_ns = self._listed_ns = time.time_ns()
        self._selection = self._select()
        for notice in self._selection.notices(written):
            connection.notify(notice)
        # The server includes its size limits in the state of any upload.
        self._limits = connection.call("GET", f"/uploads/{'0' * 64}", retry_for=RETRY_FOR)
        self._reader = self._checked_reader()
        self._lock = threading.Lock()
        self._sent = self._checked = self._to_read = 0

    def run(self) -> str:
        index_path = upload_index.path_for(self._connection.account, self._selection.root)
        known = upload_index.load(index_path)
        for tries_left in reversed(range(SENDINGS)):
            digest, index = self._send(known)
            try:
                self._connection.call("POST", f"/uploads/snapshots/{digest}", retry_for=RETRY_FOR)
                break
            except ApiError as error:
                if error.status == 413:
                    raise self._packs_too_large() from None
                if error.status != 409 or not tries_left:
                    raise
                known = Index()  # The server has deleted chunks that the index relies on.
        upload_index.save(index_path, index)
        if self._sent:
            self._connection.notify(f"Uploaded {self._written} ({self._summary()}), sending {size_text(self._sent)}.")
        else:
            self._connection.notify(f"{self._written} is unchanged ({self._summary()}), so it is not uploaded again.")
        return digest

    def _checked_reader(self) -> Reader:
        files, limit = self._selection.files, self._limits["max_unpacked"]
        if len(files) > MAX_ENTRIES:
            raise _too_large(self._written, files, f"has {len(files):,} entries; the limit is {MAX_ENTRIES:,}", True)
        self._size = sum([file.size for file in files])
        if self._size > limit:
            raise _too_large(self._written, files, f"holds {size_text(self._size)}; the limit is {size_text(limit)}")
        return Reader(self._selection, self._began_ns)

    def _send(self, known: Index) -> tuple[str, Index]:
        """Sends the chunks that the server lacks, and returns the snapshot's digest and its index."""
        builder = self._builder(known)
        self._checked, self._to_read = 0, sum(file.size for file in builder.unread)
        if self._to_read >= ANNOUNCED_BYTES:
            self._connection.notify(f"Uploading {self._written} ({self._summary()}).")
        if self._to_read > self._limits["max_packed"]:
            self._build(self._builder(known), known, self._size_check())
        # On loopback, compressing takes longer than sending. Leave room for the manifest below the limit.
        is_large = self._size + 1024 * len(self._reader.files) > self._limits["max_packed"]
        remote = Remote(self._request, compress=is_large or not is_loopback(self._connection.url))
        try:
            with remote.sending(self._on_sent) as add:
                return self._build(builder, known, add)
        finally:
            if self._to_read:
                self._progress(self._to_read, self._to_read)

    def _builder(self, known: Index) -> Builder:
        listed_ns = self._listed_ns
        return Builder(self._reader.files, known, lambda file: file.is_older_than(listed_ns))

    def _build(self, builder: Builder, known: Index, add: OnChunk) -> tuple[str, Index]:
        """Builds the snapshot. If a file changes meanwhile, it lists the folder again, and goes on from there."""
        for _ in range(LISTINGS - 1):
            try:
                return builder.build(self._reader.read, add), builder.index
            except Changed:
                known = Index(known.pages | builder.index.pages, known.files | builder.index.files)
                self._listed_ns = time.time_ns()
                self._selection = self._select()
                self._reader = self._checked_reader()
                builder = self._builder(known)
        return builder.build(self._reader.read, add), builder.index

    def _size_check(self) -> OnChunk:
        """Returns a receiver of chunks that only adds up their size, so that an oversized upload sends nothing."""
        seen, total = set[str](), 0

        def add(digest: str, data: Bytes) -> None:
            nonlocal total
            total += 0 if digest in seen else len(chunks.encode(data, compress=True))
            seen.add(digest)
            if total > self._limits["max_packed"]:
                raise self._packs_too_large()

        return add

    def _request(self, method: str, route: str, body: bytes) -> bytes:
        try:
            return self._connection.read(method, f"/uploads/{route}", body, retry_for=RETRY_FOR)
        except ApiError as error:
            if error.status not in (404, 405):
                raise
            raise self._connection.too_old() from None

    def _on_sent(self, checked: int, sent: int) -> None:
        with self._lock:
            self._checked, self._sent = self._checked + checked, self._sent + sent
            if self._checked < self._to_read:
                self._progress(self._checked, self._to_read)

    def _summary(self) -> str:
        count = len([file for file in self._reader.files if not stat.S_ISDIR(file.mode)])
        return f"{count:,} {'file' if count == 1 else 'files'}, {size_text(self._size)}"

    def _packs_too_large(self) -> ClientError:
        excess = f"packs to more than the limit of {size_text(self._limits['max_packed'])}"
        return _too_large(self._written, self._reader.files, excess)


def _too_large(written: str, entries: list[File], excess: str, by_count: bool = False) -> ClientError:
    if entries and entries[0].name == ".":
        return ClientError(f"{written} {excess}. Let the job fetch it from shared storage.")
    weights: Counter[str] = Counter()
    for entry in entries:
        top, slash, _ = entry.name.partition("/")
        weights[top + slash] += 1 if by_count else entry.size
    in_words: Callable[[int], str] = "{:,}".format if by_count else size_text
    biggest = ", ".join(f"{name} ({in_words(weight)})" for name, weight in weights.most_common(5) if weight)
    return ClientError(f"{written} {excess}. The biggest: {biggest}. List what the job does not need in .skyignore.")
