"""Decides when to capture the output of a running task that has one node."""

import contextlib
import time

from skyweb.agent.checkpoints import requests
from skyweb.agent.checkpoints.progress import SAVE_ERRORS, Detached
from skyweb.agent.checkpoints.saver import Saver, is_unwanted
from skyweb.durations import format_duration

LOOKS_PER_QUIET = 5
WAIT_PER_LOOK = 5  # The wait after looking at a large folder, as a multiple of the time that looking took.
WARN_AFTER = 10  # Save intervals without a whole snapshot, after which the owner is told.


class Schedule:
    """Saves once an interval, at the first good moment, and whenever the job asks."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._due_at = time.monotonic()
        self._unfinished_at = self._due_at  # When the wait for the next UNFINISHED snapshot began.
        self._has_warned = self._has_listed = False

    def run(self) -> None:
        """Returns when the job has ended, the server no longer wants its output, or it needs another schedule."""
        saver = self._saver
        while self._is_in_charge() and not (saver.end or saver.client.dropped.is_set()):
            saver.wake.clear()
            asked, began = self._requests(), time.thread_time()
            try:
                self._step(asked)
            except Detached:
                return
            except Exception as error:  # No error may end the saves of a job that goes on.
                saver.requests.answer(asked, requests.State.FAILED)
                if is_unwanted(error):
                    return
                with contextlib.suppress(*SAVE_ERRORS):
                    saver.progress.fail(error)
                self._recover()
            if self._is_in_charge() and not saver.end:
                saver.wake.wait(self._seconds_to_wait(time.thread_time() - began))

    def _is_in_charge(self) -> bool:
        """An adopted allocation may turn out to be in a gang."""
        return not self._saver.in_gang

    def _requests(self) -> list[str]:
        """A request that the previous agent had copied, but not sent, needs a new capture."""
        is_first, self._has_listed = not self._has_listed, True
        return self._saver.requests.waiting(is_copied_too=is_first)

    def _step(self, asked: list[str]) -> None:
        if asked:
            self._save_requested(asked)
        elif time.monotonic() >= self._due_at:
            self._save_if_whole()

    def _seconds_to_wait(self, spent: float) -> float:
        activity = self._saver.activity
        poll = max(activity.quiet / LOOKS_PER_QUIET, WAIT_PER_LOOK * spent)
        return max(self._due_at - time.monotonic(), min(poll, activity.interval))

    def _recover(self) -> None:
        self._rest()

    def _save_requested(self, asked: list[str]) -> None:
        saver = self._saver
        if capture := saver.capture_requested(asked):
            with contextlib.closing(capture):
                if saver.send(capture, asked):
                    saver.requests.answer(asked, requests.State.SAVED)
                    self._rest()
                    return
        if not saver.end:  # The job still waits, unless it has gone on with a copy that is now lost.
            saver.requests.reopen(asked)

    def _save_if_whole(self) -> None:
        saver, now = self._saver, time.monotonic()
        if not saver.knows_server:
            saver.learn(saver.client.terms())
        if not saver.has_changed():
            self._rest()
        elif capture := saver.capture(now - self._due_at):
            with contextlib.closing(capture):
                if saver.send(capture):
                    self._rest()
        elif capture := saver.capture_unfinished(now - self._unfinished_at):
            with contextlib.closing(capture):
                saver.send(capture)
            self._unfinished_at = time.monotonic()
        self._warn_if_stuck(now - self._due_at)

    def _warn_if_stuck(self, waited: float) -> None:
        saver = self._saver
        if not self._has_warned and waited > (limit := WARN_AFTER * saver.activity.interval):
            self._has_warned = True
            look = saver.activity.last
            why = (
                f"{look.unfinished[0].name} is still being written" if look and look.unfinished else "it keeps changing"
            )
            advice = "Run `skyweb-checkpoint` in the job when its files are complete."
            saver.progress.tell(
                [f"$SKYWEB_OUTPUT has had no whole state for {format_duration(limit)}: {why}. {advice}"]
            )

    def _rest(self) -> None:
        self._due_at = self._unfinished_at = time.monotonic() + self._saver.activity.interval
