"""Replaces the running agent with the server's bundle, by exec. Jobs keep running, and the new agent adopts them."""

import asyncio
import hashlib
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from skyweb import protocol
from skyweb.agent.system import background
from skyweb.agent.system.server import NETWORK_ERRORS, Server

log = logging.getLogger(__name__)

# Seconds between update attempts, whether or not they succeed. Without it, web processes of two versions could make an
# agent restart in a loop.
MIN_INTERVAL = 60
_UPDATED_AT = "SKYWEB_AGENT_UPDATED_AT"


def own_bundle() -> Path | None:
    """Returns the bundle that this agent runs from, or None if it runs from an installed package."""
    path = Path(__file__).absolute().parents[3]
    return path if path.is_file() else None


class Updater:
    def __init__(self, server: Server, bundles: Path, arguments: list[str]) -> None:
        self._server, self._bundles, self._arguments = server, bundles, arguments
        self._running_bundle = own_bundle()
        self._digest = self._offered = (
            hashlib.sha256(self._running_bundle.read_bytes()).hexdigest() if self._running_bundle else ""
        )
        self._last_try = float(os.environ.get(_UPDATED_AT, 0))
        self._task: asyncio.Task[None] | None = None

    def offer(self, digest: str) -> None:
        """Starts an update in the background if this agent runs from a bundle whose SHA-256 is not `digest`."""
        if self._running_bundle and digest:
            self._offered = digest
            if not self._task or self._task.done():
                self._task = background.start(self._update())

    async def _update(self) -> None:
        while self._offered != self._digest:
            if 0 <= (waited := time.time() - self._last_try) < MIN_INTERVAL:
                await asyncio.sleep(MIN_INTERVAL - waited)
                continue
            self._last_try = time.time()
            try:
                bundle = await background.in_thread(self._fetch, self._offered)
                log.info("Updating to the server's agent. Jobs go on.")
                environment = {**os.environ, _UPDATED_AT: str(time.time())}
                os.execve(sys.executable, [sys.executable, str(bundle), *self._arguments], environment)
            except (*NETWORK_ERRORS, ValueError, subprocess.SubprocessError) as error:
                log.warning("Cannot update, so this version carries on: %s", error)

    def _fetch(self, digest: str) -> Path:
        data = b"".join(self._server.download(protocol.AGENT_BUNDLE))
        if hashlib.sha256(data).hexdigest() != digest:
            raise ValueError("the download does not match the digest that the server announced")
        for old in self._bundles.iterdir():
            if old != self._running_bundle:
                old.unlink()
        # The running bundle is never overwritten: Python still imports from it, and other agents may share it.
        bundle = self._bundles / f"agent-{digest[:12]}.pyz"
        bundle.write_bytes(data)
        if subprocess.run([sys.executable, bundle, "--help"], capture_output=True, timeout=60).returncode:
            raise ValueError(f"the new agent does not run on Python {sys.version.split()[0]}")
        return bundle
