"""Decides whether an array's failures are a worker's fault, and how many members the worker may start meanwhile.

A broken worker is always free, so it would fail most of an array. But failures in a row prove little: neighbouring
members often share a bad input, and fail so fast that one worker gets them all. So there are three steps:

1. After PAUSE_AFTER failures in a row, the worker is paused: it starts no more of the array.
2. Once its peers have succeeded, it gets one more member, the probe. A success ends the suspicion.
3. If the probe fails and the peers go on succeeding, the worker is blamed, unless so many of the array's members fail
   anyway that chance explains it.
"""

import math
from datetime import datetime
from typing import NamedTuple, Protocol

from skyweb import backoff

PAUSE_AFTER = 3
PEER_SUCCESSES = 2  # How many it takes for step 2, and again for step 3.
NEXT_PROBE_AFTER = 10  # Peer successes. A worker that step 3 has not blamed by then gets another probe.
# Seconds. Peers may be slow or busy, so a probe is also due after a delay, which doubles with each probe.
FIRST_PROBE_DELAY, MAX_PROBE_DELAY = 60, 600
# A probe that runs for FIRST_PROBE_DELAY, and this many times as long as any failed member, counts as a success.
OUTLAST_FACTOR = 3
# Seconds after a failure in which the worker's running members are expected to fail too, and count towards PAUSE_AFTER.
BURST_SECONDS = 2
MAX_CHANCE = 0.02


class Streak(Protocol):
    """See jobs.models.Suspicion."""

    failures: int
    failed_at: datetime
    longest_failure: float
    peer_successes: int
    probes: int
    probed_at: datetime | None
    confirmed: bool
    blamed_on: str


class Peers(NamedTuple):
    """The workers of a pool that could run the array, and are not paused for it."""

    ids: frozenset[int]
    are_running: bool  # One of them is running a member.
    will_run: bool  # One of them has room for a member, or is still starting.
    paused: int  # How many workers are paused and not blamed.


def is_paused(streak: Streak) -> bool:
    return streak.failures >= PAUSE_AFTER or bool(streak.blamed_on)


def may_hold_back(streak: Streak, now: datetime) -> bool:
    return is_paused(streak) or (now - streak.failed_at).total_seconds() < BURST_SECONDS


def max_starts(streak: Streak, worker_id: int, running: int, peers: Peers, now: datetime) -> float:
    """Returns how many members the worker may start beside its `running` ones. Call it if `may_hold_back`."""
    if streak.blamed_on:
        return 0
    if peers.ids <= {worker_id}:
        return math.inf  # Nobody could show whose fault it is.
    if not is_paused(streak):
        return max(0, PAUSE_AFTER - streak.failures - running)
    if peers.paused > 1 and not (peers.are_running or peers.will_run or streak.peer_successes or streak.confirmed):
        return math.inf  # It has failed on every worker that it could get.
    if streak.probed_at:
        return 0
    if streak.peer_successes >= (NEXT_PROBE_AFTER if streak.confirmed else PEER_SUCCESSES):
        return 1
    if streak.probes and (peers.are_running or peers.will_run):
        return 0
    delay = backoff.delay(streak.probes, first=FIRST_PROBE_DELAY, limit=MAX_PROBE_DELAY)
    return (now - streak.failed_at).total_seconds() > delay


def record_failure(streak: Streak, seconds: float, now: datetime) -> None:
    streak.confirmed |= bool(streak.probed_at) and streak.peer_successes >= PEER_SUCCESSES
    streak.failures, streak.longest_failure = streak.failures + 1, max(streak.longest_failure, seconds)
    streak.failed_at, streak.peer_successes, streak.probed_at = now, 0, None


def has_outlasted(streak: Streak, now: datetime) -> bool:
    """Whether the probe has run for so long that the worker is cleared."""
    enough = max(FIRST_PROBE_DELAY, OUTLAST_FACTOR * streak.longest_failure)
    return bool(streak.probed_at and (now - streak.probed_at).total_seconds() > enough)


def is_beyond_chance(in_a_row: int, failed: int, succeeded: int) -> bool:
    """Whether that many failures in a row are unlikely among attempts that fail and succeed so often, in any order."""
    failed = max(failed, in_a_row)
    total = failed + succeeded
    return total * math.prod((failed - seen) / (total - seen) for seen in range(in_a_row)) < MAX_CHANCE
