"""Fetches the chunks of uploads that the worker's cache lacks, and evicts old ones.

skyweb/agent/system/upload_cache.py describes the cache's files.
"""

import asyncio
import contextlib
import fcntl
import functools
import json
import logging
import os
import shutil
import threading
import time
import urllib.error
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from skyweb import protocol
from skyweb.agent.data import cleanup
from skyweb.agent.system import background, upload_cache
from skyweb.agent.system.backoff import Backoff
from skyweb.agent.system.server import NETWORK_ERRORS, Server
from skyweb.agent.system.space import SpaceCheck
from skyweb.sizes import size_text
from skyweb.snapshots import chunks, manifest
from skyweb.snapshots.chunks import DIGEST, Encoded, OnChunk, SnapshotError
from skyweb.snapshots.store import FolderStore
from skyweb.snapshots.transfer import Remote

log = logging.getLogger(__name__)

MAX_BYTES = 10 << 30
MAX_UPLOADS = 200
EVICT_EVERY_BYTES = 64 << 20  # Eviction reads the whole cache's lists, which a small fetch should not wait for.
# A fetch takes on this much at a time, so that another fetch that needs a few of the same chunks does not wait for all.
CLAIM_BYTES = 256 << 20
# Seconds for which the chunks of an unfinished fetch are kept for the next one, and an earlier agent's archives for the
# jobs that it started.
LEFTOVER_AGE = 3600
FIRST_PROGRESS_AFTER, MAX_PROGRESS_INTERVAL = 5.0, 300.0
ATTEMPTS_IF_DAMAGED = 2
CHECKED_AT_ONCE = 32  # How many chunks the server is asked to hash in one request.
_SEND_AGAIN = "Launch the job again, or apply its pool again, to send the files once more."


class BadUpload(Exception):
    """The server cannot supply an intact copy of the files."""


class _Unwanted(Exception):
    """No job needs the upload any more."""


@dataclass
class _Fetch:
    digest: str
    chunks: set[str] = field(default_factory=set)  # All that it is known to need. Eviction spares them.
    missing: dict[str, int] = field(default_factory=dict)  # The size of each file chunk that has yet to arrive.
    total: int = 0  # The size of those that were missing at first.
    outage: str = ""

    def progress(self) -> str:
        done = self.total - sum(list(self.missing.values()))
        amount = f": {size_text(done)} of {size_text(self.total)}" if self.total else ""
        return f"fetching the job's files{amount}" + (f"; waiting for the server ({self.outage})" * bool(self.outage))


class Uploads:
    def __init__(self, folder: Path, server: Server) -> None:
        self._folder, self._server = folder, server
        self._store, self._whole = upload_cache.Chunks(folder / "chunks"), folder / "whole"
        self._fetches: dict[str, tuple[_Fetch, asyncio.Task[None]]] = {}
        self._users: Counter[str] = Counter()
        self._users_lock = threading.Lock()  # It is held only for an instant, since the event loop takes it.
        # Only threads take this. It guards `_claimed`, each fetch's `chunks`, and the deletion of chunks.
        self._changed = threading.Condition()
        self._claimed: set[str] = set()  # The chunks that some fetch is downloading.
        self._fetched_since_eviction = 0

    def hold(self, digests: list[str]) -> None:
        """Protects these uploads from eviction, and keeps their downloads going, until `release`."""
        with self._users_lock:
            self._users += Counter(digests)

    def release(self, digests: list[str]) -> None:
        with self._users_lock:
            self._users -= Counter(digests)

    async def fetch(self, digest: str, on_progress: Callable[[str], None] = lambda text: None) -> None:
        """Downloads what the cache lacks of an upload that is held, retrying through any outage.

        Raises BadUpload, or OSError for a disk error.
        """
        if not DIGEST.fullmatch(digest):
            raise BadUpload(f"{digest!r} is not a SHA-256 digest")
        interval = FIRST_PROGRESS_AFTER
        while True:
            with contextlib.suppress(FileNotFoundError):
                return os.utime(f"{self._whole}/{digest}")
            if digest not in self._fetches:
                self._fetches[digest] = (fetch := _Fetch(digest)), background.start(self._run(fetch))
            fetch, task = self._fetches[digest]
            await asyncio.wait([task], timeout=interval)
            if task.done():
                task.result()
            else:
                on_progress(fetch.progress())
                interval = min(2 * interval, MAX_PROGRESS_INTERVAL)

    async def _run(self, fetch: _Fetch) -> None:
        try:
            for attempts_left in reversed(range(ATTEMPTS_IF_DAMAGED)):
                try:
                    return await background.in_thread(self._download_or_discard, fetch)
                except _Unwanted:
                    return None
                except SnapshotError as error:
                    if not attempts_left:
                        problem = f"the server's copy of upload {fetch.digest[:12]} is damaged: {error}"
                        raise BadUpload(f"{problem} {_SEND_AGAIN}") from None
        finally:
            del self._fetches[fetch.digest]

    def _download_or_discard(self, fetch: _Fetch) -> None:
        """Downloads the upload. If it is damaged, both the cache and the server delete their damaged chunks of it."""
        try:
            self._download(fetch)
        except SnapshotError:
            self._store.discard_damaged(fetch.chunks)
            lacking = [digest for digest in fetch.chunks if not self._store.size_of(digest)]
            for start in range(0, len(lacking), CHECKED_AT_ONCE):
                batch = lacking[start : start + CHECKED_AT_ONCE]
                self._request(fetch, "POST", "chunks/check", chunks.pack_digests(batch))
            raise

    def _download(self, fetch: _Fetch) -> None:
        try:
            root = json.loads(self._request(fetch, "GET", "", None))["snapshot"]
            if not DIGEST.fullmatch(root):
                raise ValueError
        except (ValueError, LookupError, TypeError):
            raise SnapshotError("The reply names no snapshot.") from None
        sizes = Counter[str]()
        for entry in manifest.read(_ThroughCache(functools.partial(self._obtain, fetch), self._store), root):
            for digest, _, length in entry.pieces():
                sizes[digest] = max(sizes[digest], entry.offset + length)
        fetch.missing = self._lacking(fetch, sizes)
        fetch.total = sum(fetch.missing.values())
        self._fetched_since_eviction += fetch.total
        if self._fetched_since_eviction > EVICT_EVERY_BYTES or self._shortage(2 * fetch.total) > 0:
            self.evict(room_for=fetch.total + sum(sizes.values()))
        self._obtain(fetch, sizes)
        self._store.sync()
        FolderStore(self._whole).put(fetch.digest, chunks.pack_digests([root, *fetch.chunks - {root}]))

    def _lacking(self, fetch: _Fetch, wanted: Mapping[str, int]) -> dict[str, int]:
        with self._changed:
            fetch.chunks.update(wanted)
        return {digest: size for digest, size in wanted.items() if not self._store.size_of(digest)}

    def _obtain(self, fetch: _Fetch, wanted: Mapping[str, int]) -> None:
        """Returns once the cache has the chunks. It waits for those that another fetch is downloading."""
        remote, require_space = Remote(functools.partial(self._request, fetch)), SpaceCheck(self._folder)

        def receive(batch: Sequence[Encoded]) -> None:
            self._require_wanted(fetch)
            require_space(sum(len(encoded) for _, encoded in batch))
            self._store.receive(batch)
            for digest, _ in batch:
                fetch.missing.pop(digest, None)

        while wanted := self._lacking(fetch, wanted):
            self._require_wanted(fetch)
            fetch.missing = {digest: size for digest, size in fetch.missing.items() if digest in wanted}
            claim = self._claim(wanted)
            try:
                # Another fetch may have finished some of them just before they were claimed.
                remote.fetch_encoded(self._lacking(fetch, claim), receive)
            finally:
                with self._changed:
                    self._claimed -= claim.keys()
                    if claim:
                        self._changed.notify_all()

    def _claim(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """Returns some of the chunks that no other fetch is downloading. If there are none, it waits a little."""
        claim, size = {}, 0
        with self._changed:
            for digest in wanted:
                if digest not in self._claimed and size < CLAIM_BYTES:
                    claim[digest], size = wanted[digest], size + wanted[digest]
            self._claimed.update(claim)
            if not claim:
                self._changed.wait(0.5)
        return claim

    def _request(self, fetch: _Fetch, method: str, route: str, body: bytes | None) -> bytes:
        path, backoff = f"{protocol.UPLOAD_ROUTE.format(digest=fetch.digest)}/{route}".rstrip("/"), Backoff()
        while True:
            self._require_wanted(fetch)
            try:
                with self._server.open(path, method, body) as response:
                    reply, fetch.outage = response.read(), ""
                    return reply
            except NETWORK_ERRORS as error:
                self._require_wanted(fetch)
                if isinstance(error, urllib.error.HTTPError) and error.code in (403, 404, 410):
                    offer = f"the server has no intact copy of upload {fetch.digest[:12]} (HTTP {error.code})."
                    raise BadUpload(f"{offer} {_SEND_AGAIN}") from None
                if not backoff.failures:
                    log.warning("Cannot fetch upload %s yet: %s", fetch.digest[:12], error)
                fetch.outage = str(error)
                time.sleep(backoff.next_delay())

    def _require_wanted(self, fetch: _Fetch) -> None:
        if fetch.digest not in self._users:
            raise _Unwanted

    def evict(self, room_for: int = 0, everything: bool = False) -> None:
        """Deletes the least recently used uploads that are over the cache's limits, or for which the disk has no room.

        Uploads that are in use are kept. It blocks, so call it in a thread.
        """
        with self._changed:
            self._fetched_since_eviction, now = 0, time.time()
            shortage = self._shortage(room_for)
            leftovers_before = now + 1 if shortage > 0 or everything else now - LEFTOVER_AGE
            for archive in filter(Path.is_file, self._folder.iterdir()):
                if archive.stat().st_mtime < leftovers_before:
                    archive.unlink()
            stored = {one.name: one for one in self._store.listing()}
            uploads = sorted(FolderStore(self._whole).listing(), key=lambda one: one.used_at)
            lists = {one.name: self._chunks_of(one.name) for one in uploads}
            fetches = [fetch.chunks for fetch, _ in list(self._fetches.values())]
            uses = Counter(digest for needed in (*lists.values(), *fetches) for digest in needed)
            # A chunk that is being written has a suffix after its digest.
            unused = [one for one in stored.values() if not uses[one.name[:64]] and one.used_at < leftovers_before]
            size = sum(one.size for one in stored.values())
            excess, count = max(size - MAX_BYTES, self._shortage(room_for)), len(uploads)
            excess -= sum(one.size for one in unused)
            for upload in uploads:
                is_due = excess > 0 or count > MAX_UPLOADS or upload.used_at < now - cleanup.MAX_AGE
                if (is_due or everything) and self._forget(upload.name):
                    uses.subtract(lists[upload.name])
                    freed = [stored[digest] for digest in lists[upload.name] if not uses[digest] and digest in stored]
                    unused, excess, count = unused + freed, excess - sum(one.size for one in freed), count - 1
            for one in unused:
                (self._store.folder / one.name).unlink(missing_ok=True)

    def _chunks_of(self, digest: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError, SnapshotError):
            return upload_cache.chunks_of(self._whole / digest)
        return []

    def _forget(self, digest: str) -> bool:
        """Removes an upload from whole/, unless a job or a fetch is using it."""
        path = self._whole / digest
        with contextlib.suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file, self._users_lock:
            if digest[:64] not in self._users and digest[:64] not in self._fetches:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                return True
        return False

    def _shortage(self, room_for: int) -> int:
        """The bytes to free, so that the disk is not short of space once `room_for` more are written."""
        disk = shutil.disk_usage(self._folder)
        return int(cleanup.wanted_free(disk.total)) + room_for - disk.free


@dataclass
class _ThroughCache:
    """A source of chunks that reads them from the cache, after fetching those that it lacks."""

    obtain: Callable[[Mapping[str, int]], None]
    store: FolderStore

    def fetch(self, wanted: Mapping[str, int], on_chunk: OnChunk) -> None:
        self.obtain(wanted)
        self.store.fetch(wanted, on_chunk)
