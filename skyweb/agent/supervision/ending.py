"""Decides why an allocation ended, when several things could be the cause."""

import enum
import signal
from typing import NamedTuple

from skyweb.agent.runtime.stopper import Stopper
from skyweb.protocol import Cause

# A shutdown signals every process, in no fixed order, so a script may exit (even with code 0, from a trap) just before
# its supervisor gets a signal. The supervisor therefore waits this many seconds before it confirms the script's result.
# A RUN_SHARE is a fraction of the time that the job has run.
DELAY_AFTER_SIGNAL = 2  # If a signal that a shutdown sends has killed the script.
# If the script had a SIGTERM handler: the longer of these two delays, up to DELAY_AFTER_SIGNAL and the run time.
DELAY_AFTER_HANDLER, RUN_SHARE_AFTER_HANDLER = 0.5, 0.03
# Otherwise, in case a handler went unnoticed: the shorter of these two delays.
DELAY_OTHERWISE, RUN_SHARE_OTHERWISE = 0.1, 0.003
MIN_DELAY = 0.005  # A shorter delay is skipped, so that short jobs do not wait at all.

_SHUTDOWN_EXIT_CODES = {128 + number for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)}


class Trigger(enum.Enum):
    """What has asked for the end, as far as `replaces_cause` needs to know."""

    ORDINARY = enum.auto()  # A script's exit, a stop request, the time limit, or a failure to start.
    SHUTDOWN_SIGNAL = enum.auto()  # The supervisor got SIGTERM or SIGHUP.
    WORKER_STOPPED = enum.auto()  # `--stop-all` was run, or the worker was removed, or its folder was deleted.
    WATCHDOG = enum.auto()  # The disk or memory watchdog chose this job.
    DATA_FAILURE = enum.auto()  # The data process failed, so some of the job's writes may be lost.
    LOG_FAILURE = enum.auto()  # The end of the log could not be written.


class Ending(NamedTuple):
    """An end that is under way."""

    cause: Cause
    detail: str
    confirm_at: float  # On the monotonic clock. Until then, a shutdown may turn out to be the real cause.
    stopper: Stopper


def replaces_cause(trigger: Trigger, cause: Cause, exit_code: int | None, is_confirmed: bool) -> bool:
    """Whether `trigger` replaces the `cause` that an allocation is already ending with.

    The first cause stands, unless the later trigger explains that cause or makes it misleading.
    """
    exited, succeeded = cause == Cause.EXITED, exit_code == 0
    return {
        Trigger.ORDINARY: False,
        Trigger.SHUTDOWN_SIGNAL: not is_confirmed,  # The shutdown probably reached the script or a helper first.
        Trigger.WORKER_STOPPED: not is_confirmed and not succeeded,  # The worker's stop may explain the failure.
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
