"""How long a job's end stays in doubt.

A shutdown sends TERM to every process, in no set order. So a script's end, even with code 0 from a trap, may be only
the first news of one. The end stands if the supervisor gets no signal of its own within this time.
"""

import signal

from skyweb.protocol import Cause

AFTER_SIGNAL = 2
AFTER_HANDLER = 0.5
# TERM would have killed this script, but may have reached a child first. Short jobs must not wait for that.
OTHERWISE, SHARE_OF_RUN = 0.1, 0.03

_KILLED = {128 + number for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)}


def seconds(cause: Cause, exit_code: int | None, handled_term: bool, ran_for: float) -> float:
    if cause in (Cause.BAD_FILES, Cause.UNSAVED):  # git, rclone or the engine may have been signalled.
        return AFTER_HANDLER
    if cause != Cause.EXITED:
        return 0
    if exit_code in _KILLED:
        return AFTER_SIGNAL
    wait = min(AFTER_HANDLER, ran_for) if handled_term else min(OTHERWISE, ran_for * SHARE_OF_RUN)
    return wait if wait > 0.001 else 0
