"""Gives a worker that cannot keep jobs apart to one user at a time, and clears it between users.

The scheduler already sends such a worker one user's jobs at a time. But their files outlast them by a moment, and a
restored or older server may not know the rule.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from skyweb.agent.data import in_place
from skyweb.agent.data.uploads import Uploads
from skyweb.agent.runtime import saved_folders
from skyweb.agent.sandbox import support, temporary
from skyweb.agent.system import background
from skyweb.agent.system.folder import Folder, remove
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment, build

log = logging.getLogger(__name__)


@dataclass
class _Turn:
    """It is kept in the worker folder for the next agent."""

    owner: str | None = None  # None if it is unknown who was last. "" for a pool's setup.
    before: temporary.Inventory = field(default_factory=dict)  # From when the worker was last idle.
    is_busy: bool = False  # Jobs have run since `before`, and `left` does not yet have what they left.
    left: temporary.Inventory = field(default_factory=dict)


class Turns:
    """`hurry` makes the runner remove, without its usual delay, the files of the allocations that it has forgotten."""

    def __init__(self, folder: Folder, settings: WorkerSettings, uploads: Uploads, hurry: Callable[[], None]) -> None:
        self._folder, self._settings, self._uploads, self._hurry = folder, settings, uploads, hurry
        self._is_needed = "private" not in support.abilities(settings)
        self._places = temporary.places(settings) if self._is_needed else []
        self._owners: dict[int, str] = {}  # For each user's allocation whose files are still here.
        self._unended: set[int] = set()
        self._ended_at = 0.0  # When the last of them ended, as Unix time.
        self._clearing: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self.waiting = 0
        self._turn = _Turn()
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            if self._is_needed:
                self._turn = build(_Turn, json.loads(folder.turn.read_bytes()))
            else:
                folder.turn.unlink()  # It would be out of date by the time that an agent needs it again.

    def adopt(self, allocation: int, owner: str) -> None:
        if self._is_needed and owner:
            self._owners[allocation] = owner
            self._unended.add(allocation)

    def try_enter(self, assignment: Assignment) -> bool:
        """Returns whether the allocation may start now. The health script always may."""
        owner = assignment.owner
        if not self._is_needed or not (owner or assignment.prepares_home):
            return True
        if self._clearing or owner != self._turn.owner:
            return False
        # What a pool's setup leaves is meant for the jobs, so it is not tracked.
        if owner and self._places and not self._turn.is_busy:
            self._turn.before, self._turn.is_busy = temporary.take_inventory(self._places), True
            self._save()
        self.adopt(assignment.id, owner)
        return True

    @property
    def is_taken(self) -> bool:
        return bool(self._unended)

    async def enter(self, assignment: Assignment) -> None:
        self.waiting += 1
        try:
            while not self.try_enter(assignment):
                self._hurry()
                if not self._clearing and not self._owners:
                    self._clearing = background.start(self._hand_over(assignment.owner))
                self._changed.clear()
                await self._changed.wait()
        finally:
            self.waiting -= 1

    def ended(self, allocation: int, at: float) -> None:
        if allocation in self._unended:
            self._unended.remove(allocation)
            self._ended_at = max(self._ended_at, at)

    def removed(self, allocations: Iterable[int]) -> None:
        for allocation in allocations:
            self._owners.pop(allocation, None)
        if not self._unended:
            self._note_leftovers()
        self._changed.set()

    def _note_leftovers(self) -> None:
        """Ends a busy period, so that what the account makes while the worker is idle is never taken for a job's."""
        if (turn := self._turn).is_busy:
            until = self._ended_at or time.time()
            turn.left |= temporary.made_since(turn.before, self._places, self._settings.user.uid, until)
            turn.before, turn.is_busy = {}, False
            self._save()

    async def _hand_over(self, owner: str) -> None:
        try:
            self._note_leftovers()
            await background.in_thread(self._clear)
        except OSError as error:
            log.warning("Cannot clear all that the last user's jobs left: %s", error)
        finally:
            self._turn, self._clearing = _Turn(owner), None
            self._save()
            self._changed.set()

    def _clear(self) -> None:
        settings = self._settings
        in_place.remove_all(settings)
        if not (settings.sandbox.mounts or settings.sandbox.landlock):
            # The next user's cache goes too, since the last user could write to it.
            remove([str(path) for path in Path(settings.jobs, "caches").iterdir() if path.name != "pool"])
            remove([f"{settings.jobs}/{saved_folders.FOLDER}"])
            if not settings.user.separate:
                self._uploads.evict(everything=True)
        if self._turn.left:
            self._folder.set_aside.mkdir(mode=0o700, exist_ok=True)
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9:09}-user-{self._turn.owner}"
            destination = self._folder.set_aside / name
            for path, error in temporary.set_aside(self._turn.left, self._places, settings, destination).items():
                log.warning("The next user's jobs can read %s, which cannot be set aside: %s", path, error)
            if destination.exists():
                log.info("What the last user's jobs may have left in temporary folders is now in %s.", destination)

    def _save(self) -> None:
        draft = self._folder.turn.with_suffix(".new")
        try:
            draft.write_text(json.dumps(vars(self._turn)))
            draft.replace(self._folder.turn)
        except OSError:
            self._folder.turn.unlink(missing_ok=True)  # The next agent then clears the worker before any job.
