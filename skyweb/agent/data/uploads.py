"""The worker's cache of uploads, which are downloaded from the server and named by digest."""

import asyncio
import contextlib
import logging
import os
import re
import sys
import urllib.error
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from skyweb import archive, protocol
from skyweb.agent.data import cleanup
from skyweb.agent.system import background
from skyweb.agent.system.backoff import Backoff
from skyweb.agent.system.server import NETWORK_ERRORS, Server
from skyweb.agent.system.space import SpaceCheck

log = logging.getLogger(__name__)

MAX_BYTES = 10 << 30
MAX_FILES = 200
ATTEMPTS_IF_DAMAGED = 2


class BadUpload(Exception):
    """The server cannot supply an intact copy of the files."""


class _Interrupted(Exception):
    """A network or server error, which is retried, unlike an error of the worker's disk."""


class Uploads:
    def __init__(self, folder: Path, server: Server) -> None:
        self._folder, self._server = folder, server
        self._fetches: dict[str, asyncio.Task[None]] = {}
        self._users: Counter[str] = Counter()

    def hold(self, digests: list[str]) -> None:
        """Protects these uploads from eviction, and keeps their downloads going, until `release`."""
        self._users += Counter(digests)

    def release(self, digests: list[str]) -> None:
        self._users -= Counter(digests)

    async def fetch(self, digest: str) -> None:
        """Downloads an upload unless it is cached, retrying through any outage.

        Raises BadUpload, or OSError for a disk error.
        """
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise BadUpload(f"{digest!r} is not a SHA-256 digest")
        path = self._folder / digest
        while not path.exists():
            if digest not in self._fetches or self._fetches[digest].done():
                self._fetches[digest] = background.start(self._fetch(digest))
            await asyncio.shield(self._fetches[digest])
        path.touch()

    async def _fetch(self, digest: str) -> None:
        partial, backoff, damaged = self._folder / f"{digest}.part", Backoff(), 0
        try:
            self.evict()
            partial.write_bytes(b"")
            # The job user must be able to read the file through /dev/fd, in `Home.unpack`. The mode of the cache folder
            # keeps other users out.
            partial.chmod(0o644)
            while digest in self._users:
                try:
                    if await background.in_thread(self._download, digest, partial):
                        partial.replace(self._folder / digest)
                        return
                except _Interrupted as error:
                    if not backoff.failures:
                        log.warning("Cannot fetch upload %s yet: %s", digest[:12], error)
                    await asyncio.sleep(backoff.next_delay())
                    continue
                partial.write_bytes(b"")
                if (damaged := damaged + 1) == ATTEMPTS_IF_DAMAGED:
                    raise BadUpload(f"the server's copy of upload {digest[:12]} is damaged")
        finally:
            del self._fetches[digest]
            partial.unlink(missing_ok=True)

    def _download(self, digest: str, partial: Path) -> bool:
        """Downloads the rest of the upload into `partial`. Returns whether the whole file matches `digest`."""
        with partial.open("ab") as file:
            require_space = SpaceCheck(self._folder, file.tell())
            for data in self._receive(digest, file.tell()):
                if digest not in self._users:
                    raise _Interrupted("no job needs it any more")
                require_space(len(data))
                file.write(data)
            file.flush()
            os.fsync(file.fileno())  # A cached file is never checked again, so it must survive a power cut.
        try:
            return archive.check(partial, sys.maxsize)[0] == digest
        except archive.ArchiveError:
            return False

    def _receive(self, digest: str, offset: int) -> Iterator[bytes]:
        route = protocol.UPLOAD_ROUTE.format(digest=digest)
        try:
            yield from self._server.download(f"{route}?offset={offset}" if offset else route)
        except NETWORK_ERRORS as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else None
            if status in (403, 404, 410):
                raise BadUpload(f"the server does not offer upload {digest[:12]} (HTTP {status})") from None
            raise _Interrupted(error) from None

    def evict(self) -> None:
        """Deletes partial downloads, and the least recently used uploads beyond MAX_BYTES or MAX_FILES.

        Uploads that are in use are kept.
        """
        unused = [path for path in self._folder.iterdir() if path.stem not in {*self._users, *self._fetches}]
        total, kept = 0, []
        for count, path in enumerate(sorted(unused, key=lambda path: -path.stat().st_mtime)):
            total += path.stat().st_size
            if total > MAX_BYTES or count >= MAX_FILES or path.suffix:
                with contextlib.suppress(OSError):
                    path.unlink()
            else:
                kept.append(path)
        cleanup.prune(kept, Path.unlink)
