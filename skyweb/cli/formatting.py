"""Formats times, prices, counts and ids for people to read."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from skyweb.durations import format_duration, format_rate, format_time_left


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


def age(moment: str | None) -> str:
    if not moment:
        return ""
    return duration((datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()).split()[0] + " ago"


def local_time(moment: str | None) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S %Z}" if moment else ""


def dollars(amount: float | None) -> str:
    return "" if amount is None else "<$0.01" if 0 < amount < 0.01 else f"${amount:,.2f}"


def hourly(amount: float | None) -> str:
    return "" if amount is None else f"${amount:.3f}/h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def status_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)


def progress(of: Mapping[str, Any]) -> str:
    """Formats the API's `progress`: `120 of 200 done, 3 failed, about 20s left, 4.2/s, 6 running`."""
    parts = [
        f"{of['done']:,} of {of['total']:,} done",
        *(f"{of[name]:,} {name}" for name in ("failed", "cancelled") if of[name]),
        of["time_left"] and f"about {format_time_left(of['time_left'])} left",
        of["rate"] and format_rate(of["rate"]),
        *(f"{of[name]:,} {name}" for name in ("running", "starting") if of[name]),
        of.get("held") and f"{of['held']:,} on hold",
    ]
    return ", ".join(filter(None, parts))


def failure(job_or_task: Mapping[str, Any]) -> str:
    reason, line = job_or_task["failure_reason"] or "", job_or_task["error_line"]
    return f"{reason} Log: {line}" if line else reason


def id_ranges(ids: Iterable[int]) -> str:
    """Joins ids, and shortens consecutive ones to a range: `3-7, 9`."""
    runs: list[list[int]] = []
    for number in sorted(ids):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def assignments(values: Mapping[str, str] | None) -> str:
    return " ".join(f"{name}={value}" for name, value in (values or {}).items())


def outcome(job_id: int, status: str, reason: str | None) -> str:
    return f"Job {job_id}: {status}." + (f" {reason}" if reason else "")
