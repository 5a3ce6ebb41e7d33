"""Why an attempt ended, and whether its task runs again. Pure: plain values in, a decision out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jobs.states import EndReason
from skyweb.base import backoff
from skyweb.base.wording import count, listed
from skyweb.protocol import Cause
from skyweb.spec.values import Recovery

MAX_LAUNCH_FAILURES = 10
MAX_DISPLACEMENTS = 3  # The worker may be wrong about whose fault it was.
MAX_BACKOFF = 60
ERRORS = (EndReason.RUN_FAILED, EndReason.SETUP_FAILED, EndReason.OUT_OF_MEMORY, EndReason.DISK_FULL)


@dataclass(frozen=True)
class NodeEnd:
    rank: int
    worker: str
    cause: str  # A protocol.Cause. A node on a lost worker counts as VANISHED.
    at: float = 0
    in_setup: bool = False
    exit_code: int | None = None
    signal: str = ""
    detail: str = ""

    @property
    def succeeded(self) -> bool:
        return self.cause == Cause.EXITED and self.exit_code == 0


@dataclass(frozen=True)
class Outcome:
    reason: EndReason
    message: str
    worker: str = ""  # The one to blame.
    exit_code: int | None = None
    own_exit_codes: frozenset[int] = frozenset()  # Of the nodes that failed by themselves.


@dataclass(frozen=True)
class FailureCounts:
    errors: int = 0
    evictions: int = 0
    launch_failures: int = 0
    lost_workers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Decision:
    counts: FailureCounts
    message: str
    retry_in: float | None = None  # Seconds; None when the task ends.


def attempt_outcome(nodes: Sequence[NodeEnd], interruption: str = "", interrupted_on: str = "") -> Outcome:
    """Names the cause, once every node has ended. A lost or evicted node outranks the crashes that it causes."""
    if all(node.succeeded for node in nodes):
        return Outcome(EndReason.SUCCEEDED, "Succeeded.", exit_code=0)
    first = {node.cause: node for node in sorted(nodes, key=lambda node: (node.at, node.rank), reverse=True)}
    if node := first.get(Cause.TIME_LIMIT):
        return Outcome(EndReason.TIME_LIMIT, "Stopped at its time limit.", node.worker, node.exit_code)
    if node := first.get(Cause.VANISHED):
        why = f": {node.detail.rstrip('.')}" if node.detail else ""
        return Outcome(EndReason.WORKER_LOST, f"Worker {node.worker} was lost{why}.", node.worker)
    if interruption == EndReason.WORKER_LOST:
        return Outcome(EndReason.WORKER_LOST, f"Worker {interrupted_on} was lost.", interrupted_on)
    if node := first.get(Cause.DISPLACED):
        return Outcome(*explain(node), node.worker, node.exit_code)
    failed = [node for node in nodes if not node.succeeded and node.cause != Cause.STOPPED]
    if Cause.STOPPED in first and (interruption or not failed):
        worker = interrupted_on or first[Cause.STOPPED].worker
        said = next((node.detail for node in nodes if node.worker == worker and node.cause == Cause.STOPPED), "")
        why = f": {said.rstrip('.')}" if said else ""
        return Outcome(EndReason.EVICTED, f"Evicted from worker {worker}{why}.", worker)
    culprit = min(failed, key=lambda node: (node.at, node.rank))
    reason, message = explain(culprit, f"node rank {culprit.rank} (worker {culprit.worker})" if len(nodes) > 1 else "")
    codes = frozenset(node.exit_code for node in failed if node.exit_code is not None)
    return Outcome(reason, message, culprit.worker, culprit.exit_code, codes)


def explain(node: NodeEnd, place: str = "") -> tuple[EndReason, str]:
    """One node's failure, as a sentence."""
    script, place = "setup" if node.in_setup else "run", place or f"worker {node.worker}"
    detail = f": {node.detail.rstrip('.')}." if node.detail else "."
    match node.cause:
        case Cause.OUT_OF_MEMORY:
            return EndReason.OUT_OF_MEMORY, f"`{script}` ran out of memory on {place}{detail}"
        case Cause.DISK_FULL:
            return EndReason.DISK_FULL, f"The disk is full on {place}{detail}"
        case Cause.DISPLACED:
            return EndReason.DISK_FULL, f"`{script}` failed on {place} while another job had filled the disk."
        case Cause.UNSAVED:
            return EndReason.RUN_FAILED, f"`run` succeeded on {place}, but what it wrote could not be saved{detail}"
        case Cause.BAD_FILES:
            return EndReason.BAD_FILES, f"Its code, data or image could not be put in place on {place}{detail}"
        case Cause.LAUNCH_FAILED | Cause.NO_ROOM:
            return EndReason.LAUNCH_FAILED, f"It could not be launched on {place}{detail}"
        case Cause.TIME_LIMIT:
            return EndReason.TIME_LIMIT, f"`{script}` was stopped at its time limit on {place}."
        case Cause.VANISHED | Cause.STOPPED:
            return EndReason.WORKER_LOST, f"`{script}` was cut short on {place}{detail}"
    how = f"was killed by signal {node.signal}" if node.signal else "failed"
    reason = EndReason.SETUP_FAILED if node.in_setup else EndReason.RUN_FAILED
    return reason, f"`{script}` {how} with exit code {node.exit_code} on {place}."


def decide(outcome: Outcome, counts: FailureCounts, policy: Recovery, attempts: int, excused: bool = False) -> Decision:
    """Charges the outcome to its own budget. It is `excused` if other jobs had taken the room on a disk."""
    message = outcome.message
    if excused and outcome.reason in (EndReason.LAUNCH_FAILED, EndReason.DISK_FULL):
        return Decision(counts, message, _retry_delay(attempts))
    if outcome.reason in ERRORS:
        if outcome.own_exit_codes & set(policy.recover_on_exit_codes):
            return Decision(counts, f"{message} That code is in recover_on_exit_codes.", _retry_delay(attempts))
        if counts.errors < policy.max_restarts_on_errors:
            counts = replace(counts, errors=counts.errors + 1)
            message += f" Restart {counts.errors} of {policy.max_restarts_on_errors}."
            return Decision(counts, message, _retry_delay(counts.errors))
        if counts.errors:
            message += f" It had used its {count(counts.errors, 'restart')}."
    elif outcome.reason == EndReason.WORKER_LOST:
        counts = replace(counts, lost_workers=(*counts.lost_workers, outcome.worker))
        if len(counts.lost_workers) < policy.max_lost_workers:
            return Decision(counts, message, _retry_delay(len(counts.lost_workers) - 1))
        lost = counts.lost_workers
        message = f"It lost its worker {count(len(lost), 'time')}, the limit of max_lost_workers: {listed(lost, 20)}."
    elif outcome.reason == EndReason.EVICTED:
        counts = replace(counts, evictions=counts.evictions + 1)
        if policy.max_evictions is None or counts.evictions <= policy.max_evictions:
            return Decision(counts, message, 0)
        message += f" That is more than max_evictions ({policy.max_evictions}) allows."
    elif outcome.reason == EndReason.LAUNCH_FAILED:
        counts = replace(counts, launch_failures=counts.launch_failures + 1)
        if counts.launch_failures < MAX_LAUNCH_FAILURES:
            return Decision(counts, message, _retry_delay(counts.launch_failures - 1))
    return Decision(counts, message)


def aversion(reason: EndReason, policy: Recovery) -> int:
    """How much the next attempt would rather avoid the last one's workers; negative to prefer them."""
    return -1 if policy.strategy == "FAILOVER" and reason != EndReason.LAUNCH_FAILED else 1


def _retry_delay(failures: int) -> float:
    return backoff.delay(failures - 1, limit=MAX_BACKOFF) if failures > 0 else 0
