"""Decides why an allocation ended, when several things could be the cause."""

import enum
import signal
from typing import NamedTuple

from skyweb.agent.runtime.stopper import Stopper
from skyweb.protocol import Cause

# A machine's shutdown signals every process, in no fixed order, so a script may exit (even with code 0, from a trap)
# just before its supervisor gets a signal. The supervisor therefore waits before it confirms a script's result. Each
# DELAY below is that wait in seconds, and each RUN_SHARE is that wait as a fraction of the job's run time.
DELAY_AFTER_SIGNAL = 2  # The wait if SIGTERM, SIGHUP or SIGKILL killed the script.
# The wait if the script had a SIGTERM handler: the longer of these two, but at most DELAY_AFTER_SIGNAL or the run time.
DELAY_AFTER_HANDLER, RUN_SHARE_AFTER_HANDLER = 0.5, 0.03
# The wait for any other script, in case its SIGTERM handler went unnoticed: the shorter of these two.
DELAY_OTHERWISE, RUN_SHARE_OTHERWISE = 0.1, 0.003
MIN_DELAY = 0.005  # Seconds. A shorter wait is skipped, so that short jobs do not wait at all.

_SHUTDOWN_EXIT_CODES = {128 + number for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)}


class Trigger(enum.Enum):
    """The kind of event that is ending a job.

    When a second event follows the first, its trigger decides which one's `Cause` is reported: see `replaces_cause`.
    """

    ORDINARY = enum.auto()  # A script's exit, a stop request, the time limit, or a failure to start.
    SHUTDOWN_SIGNAL = enum.auto()  # The supervisor got SIGTERM or SIGHUP.
    WORKER_STOPPED = enum.auto()  # `--stop-all` was run, or the worker was removed, or its folder was deleted.
    WATCHDOG = enum.auto()  # The disk or memory watchdog chose this job.
    DATA_FAILURE = enum.auto()  # The data process failed, so some of the job's writes may be lost.
    LOG_FAILURE = enum.auto()  # The end of the log could not be written.


class Ending(NamedTuple):
    """Why an allocation is ending, and the `Stopper` that is ending its processes."""

    cause: Cause
    detail: str
    # When `cause` is confirmed, on the monotonic clock. Until then, a shutdown may replace the cause.
    confirm_at: float
    stopper: Stopper


def replaces_cause(trigger: Trigger, cause: Cause, exit_code: int | None, is_confirmed: bool) -> bool:
    """Whether `trigger` replaces the `cause` that an allocation is already ending with.

    The first cause stands, unless the later trigger explains that cause or makes it misleading.
    """
    exited, succeeded = cause == Cause.EXITED, exit_code == 0
    return {
        Trigger.ORDINARY: False,
        # The machine's shutdown probably killed the script or the data process first.
        Trigger.SHUTDOWN_SIGNAL: not is_confirmed,
        # Stopping the worker may be what made the script fail.
        Trigger.WORKER_STOPPED: not is_confirmed and not succeeded,
        Trigger.WATCHDOG: exited and not succeeded,  # The script probably failed for lack of disk or memory.
        Trigger.DATA_FAILURE: exited and succeeded,  # A success would hide that the results were lost.
        Trigger.LOG_FAILURE: exited,  # The script's own result would hide that the log is incomplete.
    }[trigger]


def confirmation_delay(cause: Cause, exit_code: int | None, may_handle_term: bool, run_seconds: float) -> float:
    """Returns the seconds to wait for a shutdown signal before `cause` is confirmed."""
    if cause in (Cause.BAD_FILES, Cause.UNSAVED):  # The shutdown may have killed git, rclone or the container engine.
        return DELAY_AFTER_HANDLER
    if cause != Cause.EXITED:
        return 0
    if exit_code in _SHUTDOWN_EXIT_CODES:
        return DELAY_AFTER_SIGNAL
    if may_handle_term:
        return min(run_seconds, DELAY_AFTER_SIGNAL, max(DELAY_AFTER_HANDLER, run_seconds * RUN_SHARE_AFTER_HANDLER))
    seconds = min(DELAY_OTHERWISE, run_seconds * RUN_SHARE_OTHERWISE)
    return seconds if seconds > MIN_DELAY else 0
