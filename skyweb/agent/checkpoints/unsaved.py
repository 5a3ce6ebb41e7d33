"""Keeps the folders of ended jobs whose last save did not go through, and saves them later."""

import asyncio
import contextlib
import json
import logging
from pathlib import Path

from skyweb.agent.checkpoints.progress import Detached
from skyweb.agent.checkpoints.saver import SAVE_ERRORS, SAVED_MARKER, Saver, is_unwanted
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system import background
from skyweb.agent.system.folder import Stop, remove
from skyweb.agent.system.server import Server
from skyweb.protocol import Observation, Phase, build

log = logging.getLogger(__name__)

RETRY_INTERVAL = 60


class Unsaved:
    def __init__(self, settings: WorkerSettings, server: Server) -> None:
        self.wake = asyncio.Event()
        self._settings, self._server = settings, server
        self._folder = Path(settings.jobs, "unsaved")

    def path_of(self, allocation: int) -> Path:
        return self._folder / f"job-{allocation}"

    def keep(self, saver: Saver, end: Observation, stop: Stop | None) -> None:
        """Moves the job's folder to where it outlives the allocation."""
        job, kept = saver.folder.job, self.path_of(saver.id)
        with contextlib.suppress(OSError):  # Without this, the later save treats the job as killed.
            (job / SAVED_MARKER).write_text(json.dumps({"end": end, "stop": stop}, default=vars))
        self._folder.mkdir(mode=0o700, exist_ok=True)
        needed = {"output", SAVED_MARKER, *["home"] * saver.folder.has_followed_links}
        remove([str(path) for path in job.iterdir() if path.name not in needed])
        job.rename(kept)
        log.warning("The output of allocation %s was not saved, and is in %s.", saver.id, kept / "output")

    def take_back(self, allocation: int) -> None:
        """Undoes `keep` for an allocation whose end may not have been reported, to try its last save again."""
        job = Path(self._settings.jobs, str(allocation))
        with contextlib.suppress(OSError):
            self.path_of(allocation).rename(job)
        with contextlib.suppress(OSError):  # Where the release's agent keeps an output.
            (self._folder / str(allocation)).rename(job / "output")

    async def save_periodically(self) -> None:
        with contextlib.suppress(OSError):  # A full disk may have no room for it later.
            self._folder.mkdir(mode=0o700, exist_ok=True)
        while True:
            self.wake.clear()
            for job in sorted(self._folder.glob("job-*")):
                await background.in_thread(self._save, job)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.wake.wait(), RETRY_INTERVAL)

    def _save(self, job: Path) -> None:
        allocation = int(job.name.removeprefix("job-"))
        end, stop = Observation(allocation, Phase.ENDED), None
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = json.loads((job / SAVED_MARKER).read_bytes())
            end, stop = build(Observation, stored["end"]), build(Stop | None, stored["stop"])
        try:
            Saver(self._settings, self._server, allocation, RETRY_INTERVAL, job).save_last(end, stop)
        except (*SAVE_ERRORS, Detached) as error:
            if not is_unwanted(error):
                return
        remove([str(job)])
