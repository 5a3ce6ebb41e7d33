"""`skyweb doctor`. It is read-only, and creates no home, database or key."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    check: str
    status: Literal["ok", "warning", "fault"]
    detail: str  # For a warning or a fault, this says what to do.


def result_of(check: str, ok: str, fault: object = "", warning: object = "") -> Result:
    """Returns a fault if `fault` holds a message, else a warning if `warning` does, and else the `ok` message."""
    if fault:
        return Result(check, "fault", str(fault))
    return Result(check, "warning", str(warning)) if warning else Result(check, "ok", ok)
