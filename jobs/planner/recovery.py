"""Decides why an attempt ended, and whether its task is tried again.

`attempt_outcome` takes a NodeEnd for each node, and returns one Outcome for the attempt. `decide` counts that Outcome
against the task's recovery policy, and returns a Decision: to retry after a delay, or to end the task.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jobs.states import EndReason
from skyweb import backoff
from skyweb.base.wording import count, listed
from skyweb.protocol import Cause
from skyweb.spec.values import Recovery

MAX_LAUNCH_FAILURES = 10
# How many times a node may fail because another job filled the disk, without that counting against its task's budget.
# There is a limit because the worker may blame the wrong job.
MAX_DISPLACEMENTS = 3
MAX_BACKOFF = 60
TASK_ERRORS = (EndReason.RUN_FAILED, EndReason.SETUP_FAILED, EndReason.OUT_OF_MEMORY, EndReason.DISK_FULL)


@dataclass(frozen=True)
class NodeEnd:
    """How one node of an attempt ended."""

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
    worker: str = ""  # The worker on which the attempt failed or was interrupted.
    exit_code: int | None = None
    # The exit codes of the nodes that failed by themselves, and not because they were told to stop.
    own_exit_codes: frozenset[int] = frozenset()


@dataclass(frozen=True)
class FailureCounts:
    """A task's failures so far. Each kind has a separate limit."""

    errors: int = 0
    evictions: int = 0
    launch_failures: int = 0
    lost_workers: tuple[str, ...] = ()
    outdated_attempt: int = 0  # The number of the attempt that ended as OUTDATED, if one did.


@dataclass(frozen=True)
class Decision:
    counts: FailureCounts
    message: str
    retry_in: float | None = None  # Seconds until the next attempt, or None if the task ends.


def attempt_outcome(nodes: Sequence[NodeEnd], interruption: str = "", interrupted_on: str = "") -> Outcome:
    """Picks one end reason for an attempt whose nodes have all ended.

    A lost or evicted node outranks failed nodes, because losing one node often crashes the others. `interruption` and
    `interrupted_on` say why the scheduler stopped the attempt, if it did, and because of which worker.
    """
    if all(node.succeeded for node in nodes):
        return Outcome(EndReason.SUCCEEDED, "Succeeded.", exit_code=0)
    if interruption:  # The task was to leave its workers anyway, and must not go straight back to them.
        nodes = [replace(one, cause=Cause.STOPPED, detail="") if one.cause == Cause.OUTDATED else one for one in nodes]
    first_by_cause = {node.cause: node for node in sorted(nodes, key=lambda node: (node.at, node.rank), reverse=True)}
    if node := first_by_cause.get(Cause.TIME_LIMIT):
        return Outcome(EndReason.TIME_LIMIT, "Stopped at its time limit.", node.worker, node.exit_code)
    if node := first_by_cause.get(Cause.VANISHED):
        why = f": {node.detail.rstrip('.')}" if node.detail else ""
        return Outcome(EndReason.WORKER_LOST, f"Worker {node.worker} was lost{why}.", node.worker)
    if interruption == EndReason.WORKER_LOST:
        return Outcome(EndReason.WORKER_LOST, f"Worker {interrupted_on} was lost.", interrupted_on)
    if node := first_by_cause.get(Cause.DISPLACED):
        return Outcome(*describe_failure(node), node.worker, node.exit_code)
    if node := first_by_cause.get(Cause.OUTDATED):  # Other nodes may have failed for their own saved environments.
        return Outcome(*describe_failure(node), node.worker)
    failed = [node for node in nodes if not node.succeeded and node.cause != Cause.STOPPED]
    if Cause.STOPPED in first_by_cause and (interruption or not failed):
        worker = interrupted_on or first_by_cause[Cause.STOPPED].worker
        detail = next((node.detail for node in nodes if node.worker == worker and node.cause == Cause.STOPPED), "")
        why = f": {detail.rstrip('.')}" if detail else ""
        return Outcome(EndReason.EVICTED, f"Evicted from worker {worker}{why}.", worker)
    first_failed = min(failed, key=lambda node: (node.at, node.rank))
    where = f"node rank {first_failed.rank} (worker {first_failed.worker})" if len(nodes) > 1 else ""
    reason, message = describe_failure(first_failed, where)
    codes = frozenset(node.exit_code for node in failed if node.exit_code is not None)
    return Outcome(reason, message, first_failed.worker, first_failed.exit_code, codes)


def describe_failure(node: NodeEnd, where: str = "", script: str = "") -> tuple[EndReason, str]:
    """Returns the end reason and the message for one node's failure.

    `where` replaces "worker NAME" in the message, and `script` replaces the script's name. The message does not
    mention a job, because it is also used for callbacks and for a pool's setup.
    """
    script = script or ("`setup`" if node.in_setup else "`run`")
    where = where or f"worker {node.worker}"
    detail = f": {node.detail.rstrip('.')}." if node.detail else "."
    match node.cause:
        case Cause.OUT_OF_MEMORY:
            return EndReason.OUT_OF_MEMORY, f"{script} ran out of memory on {where}{detail}"
        case Cause.DISK_FULL:
            return EndReason.DISK_FULL, f"The disk is full on {where}{detail}"
        case Cause.DISPLACED:
            return EndReason.DISK_FULL, f"{script} failed on {where} while another job had filled the disk."
        case Cause.UNSAVED:
            return EndReason.RUN_FAILED, f"{script} succeeded on {where}, but what it wrote could not be saved{detail}"
        case Cause.BAD_FILES:
            return EndReason.BAD_FILES, f"The code, data or image could not be put in place on {where}{detail}"
        case Cause.LAUNCH_FAILED | Cause.NO_ROOM:
            return EndReason.LAUNCH_FAILED, f"Could not launch on {where}{detail}"
        case Cause.OUTDATED:
            return EndReason.OUTDATED, f"The saved environments on {where} were out of date{detail}"
        case Cause.TIME_LIMIT:
            return EndReason.TIME_LIMIT, f"{script} was stopped at its time limit on {where}."
        case Cause.VANISHED | Cause.STOPPED:
            return EndReason.WORKER_LOST, f"{script} was interrupted on {where}{detail}"
    how = f"was killed by signal {node.signal}" if node.signal else "failed"
    reason = EndReason.SETUP_FAILED if node.in_setup else EndReason.RUN_FAILED
    if node.cause == Cause.NO_TOOL:
        return reason, f"{script} lacked a tool on {where}{detail}"
    return reason, f"{script} {how} with exit code {node.exit_code} on {where}."


def decide(outcome: Outcome, counts: FailureCounts, policy: Recovery, attempts: int, excused: bool = False) -> Decision:
    """Counts the outcome against the limit for its kind of failure, and retries if the limit allows.

    An `excused` failure was caused by other jobs filling the worker's disk. It is retried and not counted.
    """
    message = outcome.message
    if excused and outcome.reason in (EndReason.LAUNCH_FAILED, EndReason.DISK_FULL):
        return Decision(counts, message, _retry_delay(attempts))
    if outcome.reason in TASK_ERRORS:
        if outcome.own_exit_codes & set(policy.recover_on_exit_codes):
            return Decision(counts, f"{message} That code is in recover_on_exit_codes.", _retry_delay(attempts))
        if counts.errors < policy.max_restarts_on_errors:
            counts = replace(counts, errors=counts.errors + 1)
            message += f" Restart {counts.errors} of {policy.max_restarts_on_errors}."
            return Decision(counts, message, _retry_delay(counts.errors))
        if counts.errors:
            message += f" The task had used its {count(counts.errors, 'restart')}."
    elif outcome.reason == EndReason.WORKER_LOST:
        counts = replace(counts, lost_workers=(*counts.lost_workers, outcome.worker))
        if len(counts.lost_workers) < policy.max_lost_workers:
            return Decision(counts, message, _retry_delay(len(counts.lost_workers) - 1))
        lost, times = counts.lost_workers, count(len(counts.lost_workers), "time")
        message = f"The task lost its worker {times}, the limit of max_lost_workers: {listed(lost, 20)}."
    elif outcome.reason == EndReason.EVICTED:
        counts = replace(counts, evictions=counts.evictions + 1)
        if policy.max_evictions is None or counts.evictions <= policy.max_evictions:
            return Decision(counts, message, 0)
        message += f" That is more than max_evictions ({policy.max_evictions}) allows."
    elif outcome.reason == EndReason.OUTDATED and not counts.outdated_attempt:
        message += " Starting again to build them anew, which uses up no restart."
        return Decision(replace(counts, outdated_attempt=attempts), message, 0)
    elif outcome.reason == EndReason.LAUNCH_FAILED:
        counts = replace(counts, launch_failures=counts.launch_failures + 1)
        if counts.launch_failures < MAX_LAUNCH_FAILURES:
            return Decision(counts, message, _retry_delay(counts.launch_failures - 1))
    return Decision(counts, message)


def aversion(reason: EndReason, policy: Recovery) -> int:
    """Returns 1 if the next attempt should avoid the last attempt's worker, or -1 if it should prefer that worker."""
    if reason == EndReason.OUTDATED:  # The worker has the files and the downloads.
        return -1
    return -1 if policy.strategy == "FAILOVER" and reason != EndReason.LAUNCH_FAILED else 1


def _retry_delay(failures: int) -> float:
    return backoff.delay(failures - 1, limit=MAX_BACKOFF) if failures > 0 else 0
