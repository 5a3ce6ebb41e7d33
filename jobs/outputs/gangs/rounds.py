"""The rounds in which a gang saves. This is a pure state machine, whose state `saves.py` keeps in the database.

    closed --a node has changes--> capturing --all have a capture--> sending --all have sent--> published, and closed
                                     ^   |                              |
                                     +---+------ some have not ---------+

Every node captures its folder as it was at the round's instant, so the parts of a round existed together.
"""

from dataclasses import dataclass, field

from skyweb.protocol import RoundAdvice, RoundPoll, Save, SnapshotKind, Vote

# Seconds between a node's polls, at most: before a large gang's first round, between rounds, and during a round.
UNUSED_PACE, CLOSED_PACE, OPEN_PACE = 30, 10, 5
CALL_WAIT = 3  # Seconds that the nodes get to join another node's `skyweb-checkpoint`, until they have been seen to.
# A node that joined the last call is waited for as long as the gang has worked since, within these bounds. A call that
# follows the last at once may come from a late process of one node, which the others will not join.
MIN_USUAL_WAIT, MAX_USUAL_WAIT = 10, 120
_WEAKEST_FIRST = (SnapshotKind.UNFINISHED, SnapshotKind.MID_WORK, SnapshotKind.SETTLED)


@dataclass
class Node:
    vote: Vote | None = None  # In the open round.
    call: str = ""  # Set while its job waits in `skyweb-checkpoint` for the open round.
    answered: str = ""  # Its last call whose round has ended.
    calls: int = 0  # The number of the last of the gang's calls that its job joined.
    start: str = ""  # The folder that it started with, if that differs from the gang's base.
    part: Save | None = None  # What it sent in its latest round.
    last: Save | None = None  # What it ended with.

    @property
    def newest(self) -> Save | None:
        return self.last or self.part


@dataclass
class Rounds:
    """One attempt's rounds. Times are Unix times."""

    nodes: list[Node] = field(default_factory=list)
    number: int = 0
    is_open: bool = False
    is_sending: bool = False
    instant: float = 0
    changed_at: float = 0  # When the round opened, or began sending.
    trying_since: float = 0  # The instant of the first round since the last whole snapshot, or since a call.
    not_before: float = 0  # The earliest instant for which every node is ready.
    answered_at: float = 0  # When the last call was saved.
    has_failed: bool = False  # The last round to end was given up for an error.
    has_new_end: bool = False  # A node has ended since the last whole snapshot.

    @property
    def is_stopping(self) -> bool:
        """Whether a node has failed or was stopped, so that its folder may be behind the others'."""
        return any(node.last and not node.last.has_succeeded for node in self.nodes)

    @property
    def is_complete(self) -> bool:
        """Whether every part of the open round has arrived."""
        return self.is_sending and all(node.vote == Vote.SENT for node in self._voters)

    def poll(self, rank: int, poll: RoundPoll, now: float, interval: float) -> bool:
        """Applies a node's poll, and returns whether that changed anything. Repeating it does not."""
        node = self.nodes[rank]
        if node.last:
            return False
        before = self.number, self.is_open, node.vote, node.call
        if self.is_open and now < self.changed_at - CLOSED_PACE:  # The server's clock was set back.
            self.trying_since = self.not_before = now
            self.retry(now, interval)
        if not self.is_sending:
            self._note_call(node, "" if poll.call[:64] == node.answered else poll.call[:64], now, interval)
        if (poll.has_changes or self.has_new_end) and not self.is_open:
            self._open(now, self._closed_pace(interval), interval)
        if self.is_open and poll.number == self.number and poll.vote:
            self._vote(node, poll, now, interval)
        return before != (self.number, self.is_open, node.vote, node.call)

    def add_part(self, rank: int, save: Save, now: float, interval: float) -> None:
        node = self.nodes[rank]
        if save.is_last:
            had_ended, node.last = node.last, save
            self.has_new_end |= bool(save.digest) and not had_ended
            # Unless it has sent its part, the node's folder is now newer than the round's instant.
            if self.is_open and node.vote != Vote.SENT and not had_ended:
                node.call = ""
                self.retry(now, interval)
        elif (node.part.round if node.part else 0) <= save.round <= self.number:
            node.part = save
            if self.is_sending and save.round == self.number and node.vote == Vote.CAPTURED:
                node.vote = Vote.SENT
                self._advance(now, interval)

    def round_parts(self) -> tuple[list[str], SnapshotKind]:
        """Returns the digests that a complete round merges, and the kind of the result."""
        parts = [save for node in self.nodes if (save := node.part if node.vote else node.last)]
        kinds = {part.kind for part in parts}
        if SnapshotKind.REQUESTED in kinds and SnapshotKind.UNFINISHED not in kinds:
            kinds = {SnapshotKind.REQUESTED}
        kind = next((kind for kind in _WEAKEST_FIRST if kind in kinds), SnapshotKind.REQUESTED)
        return [part.digest for part in parts], kind

    def last_parts(self) -> tuple[list[str], SnapshotKind]:
        """Like `round_parts`, for what the nodes ended with."""
        kinds = {node.last.kind if node.last else SnapshotKind.UNFINISHED for node in self.nodes}
        kind = next((kind for kind in _WEAKEST_FIRST if kind in kinds), SnapshotKind.FINAL)
        return [node.newest.digest if node.newest else "" for node in self.nodes], kind

    def published(self, kind: SnapshotKind, now: float, interval: float) -> None:
        if kind == SnapshotKind.UNFINISHED:
            self.retry(now, interval)
            return
        if call := self._call:
            self.answered_at = now
            for node in self.nodes:
                # A node that was waited for in vain is not waited for again.
                node.calls = call if node.call else 0 if node.calls < call else node.calls
        self.has_failed, self.has_new_end = False, any(node.last and node.vote for node in self.nodes)
        self._end()

    def fail(self) -> None:
        self.has_failed, self.has_new_end = True, False
        self._end()

    def retry(self, now: float, interval: float) -> None:
        """Replaces the open round. The longer the gang has tried, and the larger it is, the later the next one is."""
        since, pace = self.trying_since, self._open_pace(now)
        rest = min((now - since) / 10, interval / 10) + len(self.nodes) / 20
        self._open(now, max(rest, pace + max(0, self.not_before - now)), interval)
        self.trying_since = min(since, self.instant)

    def advice(self, rank: int, now: float, interval: float) -> RoundAdvice:
        node, waited = self.nodes[rank], self.instant - self.trying_since
        patience = min(max(self.trying_since - self.answered_at, MIN_USUAL_WAIT), MAX_USUAL_WAIT)
        expects_call = 0 < node.calls < self._call and now - self.trying_since < patience
        advice = RoundAdvice(self._closed_pace(interval), answered=node.answered, has_failed=self.has_failed)
        advice.is_stopping = self.is_stopping
        if self.is_open:
            advice.pace, advice.number, advice.vote = self._open_pace(now), self.number, node.vote
            advice.instant_in, advice.waited = self.instant - now, waited
            advice.is_sending, advice.is_call, advice.expects_call = self.is_sending, bool(self._call), expects_call
        return advice

    @property
    def _voters(self) -> list[Node]:
        """A node that has ended stands in each later round with its last save."""
        return [node for node in self.nodes if node.vote or not node.last]

    @property
    def _call(self) -> int:
        """The number of the open call, or 0.

        A node that joins a call late makes a call with the same number, for which the other nodes must not wait.
        """
        return min((node.calls + 1 for node in self.nodes if node.call), default=0)

    def _note_call(self, node: Node, call: str, now: float, interval: float) -> None:
        if node.call == call:
            return
        if call and not self._call:  # What the others have captured so far is from before the call.
            self._open(now, 0, interval)
            # The caller waits, so the others may capture whenever they hear of the round.
            self.instant = self.trying_since = now + (0 if node.calls else CALL_WAIT)
        node.vote, node.call = None, call if self.is_open else ""
        if self.is_open and not self._call:  # The others' captures were only good while the caller waited.
            self.retry(now, interval)

    def _vote(self, node: Node, poll: RoundPoll, now: float, interval: float) -> None:
        if poll.vote == Vote.FAILED:
            self.fail()
        elif poll.vote == Vote.DECLINED or (poll.vote == Vote.CAPTURED and not node.vote):
            if node.vote != poll.vote:
                node.vote, self.not_before = poll.vote, max(self.not_before, now + min(poll.ready_in, 10 * interval))
            self._advance(now, interval)

    def _advance(self, now: float, interval: float) -> None:
        """Waits for every node even when one has declined, so that all are listening when the next round opens."""
        votes = {node.vote for node in self._voters}
        if (Vote.CAPTURED if self.is_sending else None) in votes:
            return
        if Vote.DECLINED in votes:
            self.retry(now, interval)
        elif not self.is_sending:
            self.is_sending, self.changed_at = True, now

    def _open(self, now: float, pace: float, interval: float) -> None:
        """Opens a round whose instant is far enough ahead for nodes that poll every `pace` seconds to prepare."""
        is_open = not self.is_stopping and not all(node.last for node in self.nodes)
        for node in self.nodes:
            # Once the nodes were sending, a job may have gone on. One that still waits says so again.
            node.vote, node.call = None, node.call if is_open and not self.is_sending else ""
        self.is_open, self.is_sending = is_open, False
        if is_open:
            self.number, self.changed_at = self.number + 1, now
            self.instant = self.trying_since = now + pace + min(1, 0.4 + interval / 20)

    def _end(self) -> None:
        self.is_open = self.is_sending = False
        for node in self.nodes:
            node.vote, node.call, node.answered = None, "", node.call or node.answered

    def _closed_pace(self, interval: float) -> float:
        if any(node.calls for node in self.nodes):  # A job that waits in a call should not wait long for the others.
            return min(interval / 2, CLOSED_PACE, max(1, len(self.nodes) / 8))
        return min(interval / 2, max(CLOSED_PACE, 0 if self.number else min(UNUSED_PACE, len(self.nodes) / 2)))

    def _open_pace(self, now: float) -> float:
        began = self.changed_at if self.is_sending else self.instant
        return min(OPEN_PACE, max(0.1, len(self.nodes) / 50, (now - began) / 10))
