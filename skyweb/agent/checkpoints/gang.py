"""Takes part in the saves of a running task that has several nodes.

The server leads each round. This node captures its folder as it was at the round's instant, says so, and sends the
capture once every node has one. The server remembers the votes, so a restart of either side costs at most a round.
"""

import contextlib
import time

from skyweb.agent.checkpoints import names
from skyweb.agent.checkpoints.activity import LONGEST_WRITE, SETTLED_JOB_WAIT
from skyweb.agent.checkpoints.capture import Capture
from skyweb.agent.checkpoints.client import Outage
from skyweb.agent.checkpoints.progress import SAVE_ERRORS, Detached
from skyweb.agent.checkpoints.requests import State
from skyweb.agent.checkpoints.saver import Saver, Window
from skyweb.agent.checkpoints.schedule import Schedule
from skyweb.agent.system.backoff import Backoff
from skyweb.protocol import RoundAdvice, RoundPoll, SnapshotKind, Vote
from skyweb.snapshots.chunks import digest_of

FIRST_POLL = 10  # Seconds after which a node first polls, or half an interval if that is less.
SKIP_CALL_AFTER = 60  # Seconds of an outage after which `skyweb-checkpoint` returns without a snapshot.
_POLL_TIME = 0.3  # Seconds that are allowed for the last poll before a round's instant.


class GangSchedule(Schedule):
    def __init__(self, saver: Saver) -> None:
        super().__init__(saver)
        self._poll_at, self._pace = 0.0, 0.0
        self._backoff, self._unreachable_at = Backoff(), 0.0
        self._has_changes = self._has_failed = False
        self._call = ""  # Stands for the job's waiting `skyweb-checkpoint` commands.
        self._round = 0
        self._vote: Vote | None = None
        self._capture: Capture | None = None
        self._rest()
        self._unfinished_at = time.monotonic()

    def run(self) -> None:
        try:
            super().run()
            # The other nodes may be sending their parts of what is the last whole checkpoint.
            if self._capture and self._saver.end:
                with contextlib.suppress(*SAVE_ERRORS, Outage, Detached):
                    if self._poll()[0].is_sending:
                        self._send([])
        finally:
            self._drop_capture()

    def _is_in_charge(self) -> bool:
        return True

    def _requests(self) -> list[str]:
        return self._saver.requests.waiting(is_copied_too=True)

    def _step(self, asked: list[str]) -> None:
        saver, call = self._saver, digest_of("/".join(sorted(asked)).encode(errors="replace"))[:16] if asked else ""
        has_news = self._check_for_changes() or call != self._call
        if call != self._call:
            self._call = call
            self._drop_capture()
        if not has_news and time.monotonic() < self._poll_at:
            return
        try:
            if not saver.knows_server:
                saver.learn(saver.client.terms(once=True))
            advice, window = self._poll()
        except Outage:
            self._wait_out(asked)
            return
        if call and call == advice.answered:
            saver.requests.answer(asked, State.FAILED if advice.has_failed else State.SAVED)
        elif not advice.number:
            saver.requests.answer(asked if advice.is_stopping else [], State.FAILED)
        elif advice.is_sending:
            if advice.vote == Vote.CAPTURED:
                self._send(asked)
        elif not advice.vote and not self._vote:
            self._answer(advice, window, asked)

    def _seconds_to_wait(self, spent: float) -> float:
        return (self._poll_at if self._round else min(self._poll_at, self._due_at)) - time.monotonic()

    def _recover(self) -> None:
        self._drop_capture()
        self._vote, self._poll_at = Vote.FAILED, time.monotonic() + max(self._pace, 1)
        self._has_failed = True
        self._rest()

    def _rest(self) -> None:
        """The instant of a round comes a poll after the request for it, so the request is that much earlier."""
        interval = self._saver.activity.interval
        self._due_at = time.monotonic() + interval - min(interval / 2, FIRST_POLL)

    def _check_for_changes(self) -> bool:
        """Returns whether the node has just found that it needs a round."""
        saver = self._saver
        if self._round or time.monotonic() < self._due_at:
            return False
        self._rest()
        self._has_changes = self._has_failed or (not saver.is_blank() and saver.has_changed())
        if self._has_changes:
            saver.activity.look()  # It takes two looks to see that a file is a log.
        return self._has_changes

    def _poll(self) -> tuple[RoundAdvice, Window]:
        """Also returns the span of this node's clock in which the round's instant lies."""
        said = RoundPoll(self._has_changes, self._call, self._round, self._vote, self._saver.ready_in)
        sent_at = time.monotonic()
        advice = self._saver.client.poll(said)
        now = time.monotonic()
        self._backoff.reset()
        self._pace, self._poll_at = advice.pace, now + advice.pace
        self._has_changes, self._has_failed = False, advice.has_failed
        if advice.number != self._round:
            self._round = advice.number
            self._drop_capture()
            self._rest()
        return advice, (sent_at + advice.instant_in, now + advice.instant_in)

    def _wait_out(self, asked: list[str]) -> None:
        """Without the server the nodes cannot agree, and a job must not stand still for the whole of an outage."""
        now = time.monotonic()
        self._unreachable_at = self._unreachable_at if self._backoff.failures else now
        if now - self._unreachable_at > SKIP_CALL_AFTER:
            self._saver.requests.answer(asked, State.SKIPPED)
        self._poll_at = now + self._backoff.next_delay()

    def _answer(self, advice: RoundAdvice, window: Window, asked: list[str]) -> None:
        """Votes in the open round, unless it is too early."""
        saver = self._saver
        if asked:
            self._capture = saver.capture_requested(asked)
        elif advice.is_call:
            if advice.instant_in <= 0 and not advice.expects_call and not self._is_writing(advice):
                self._capture = saver.capture_requested([])
        elif (start := window[0] - saver.notice - _POLL_TIME) > time.monotonic() + _POLL_TIME:
            self._poll_at = start
        else:
            self._capture = self._capture_at(window, advice.waited)
            self._vote, self._poll_at = Vote.DECLINED, 0
        if self._capture:
            self._vote, self._poll_at = Vote.CAPTURED, 0

    def _is_writing(self, advice: RoundAdvice) -> bool:
        """Whether a job that has not joined another node's call may still be writing its share of the checkpoint."""
        activity = self._saver.activity
        if advice.waited - advice.instant_in > activity.interval:
            return False
        look = activity.look()
        return any(file.name in look.open_names and look.age(file) < activity.quiet for file in look.unfinished)

    def _capture_at(self, window: Window, waited: float) -> Capture | None:
        saver, activity = self._saver, self._saver.activity
        capture = saver.capture(waited, window)
        # A node cannot leave out the other nodes' shares of a checkpoint that it is still writing, so it waits.
        unfinished = [file.name for file in activity.last.unfinished] if activity.last else []
        is_share = any(names.is_checkpoint(name) and not names.is_temporary(name) for name in unfinished)
        patience = max(SETTLED_JOB_WAIT * activity.interval, LONGEST_WRITE if is_share else 0)
        # A gang that never settles always has such a file, so it waits only for one that has taken long.
        is_slow = any(activity.seconds_written(name) > activity.interval for name in unfinished)
        is_routine = activity.saved_kind == SnapshotKind.MID_WORK and not (is_share and is_slow)
        if capture and unfinished and waited < patience and not is_routine:
            capture.close()
            capture = None
        if not capture:
            self._warn_if_stuck(waited)
        return capture or saver.capture_unfinished(min(waited, time.monotonic() - self._unfinished_at))

    def _send(self, asked: list[str]) -> None:
        capture = self._capture
        is_sent = capture and self._saver.send(capture, asked, self._round)
        if capture and capture.plan.kind == SnapshotKind.UNFINISHED:
            self._unfinished_at = time.monotonic()
        self._drop_capture()
        self._vote, self._poll_at = None if is_sent else Vote.DECLINED, 0

    def _drop_capture(self) -> None:
        if self._capture:
            self._capture.close()
        self._capture, self._vote = None, None
