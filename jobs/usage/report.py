"""Reports of GPU-hours, CPU-hours and cost over a period, grouped by user, workspace, pool, label or time."""

import csv
import io
import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import astuple
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache, partial
from typing import Any
from zoneinfo import ZoneInfo

from django.db import Error
from django.db.models import QuerySet, Sum
from django.utils import timezone
from ninja import Field, Schema
from typing_extensions import TypedDict

from jobs.models import Usage
from jobs.usage import meter
from jobs.usage.shares import Amount
from skyweb.base.errors import Refused
from skyweb.base.web.csv_export import escape_formula
from skyweb.base.web.fields import Text
from users.access import Caller, visible_workspaces
from users.models import fold

COLUMNS = {"user": "user__username", "workspace": "workspace__name", "pool": "pool"}
PERIODS = ("hour", "day", "month")
AMOUNTS = ("gpu_hours", "cpu_hours", "cost", "idle_gpu_hours", "idle_cpu_hours", "idle_cost")
MAX_GROUPINGS, MAX_ROWS = 5, 100_000
HOUR = timedelta(hours=1)


# The query parameters of a usage report.
class Question(Schema):
    by: Text = Field("user", description="Comma-separated: user, workspace, pool, label:KEY, hour, day or month.")
    since: Text = Field("30d", description="A date, a time in ISO 8601, or how long ago: 12h, 30d, 2w.")
    until: Text = Field("", description="In the same forms as `since`. A date includes that day. Default: now.")
    user: Text = ""
    workspace: Text = ""
    pool: Text = ""
    label: Text = Field("", description="KEY=VALUE, or KEY alone.")
    time_zone: Text = Field(
        "UTC", description="An IANA name. It applies to dates, times without an offset, and groups."
    )


class Row(TypedDict):
    """`gpu_hours`, `cpu_hours` and `cost` include the idle amounts."""

    group: dict[str, str | None]
    gpu_hours: float
    cpu_hours: float
    cost: float | None
    idle_gpu_hours: float
    idle_cpu_hours: float
    idle_cost: float | None


class Report(TypedDict):
    since: datetime
    until: datetime
    time_zone: str
    by: list[str]
    currency: str
    rows: list[Row]
    total: Row


def report(caller: Caller, question: Question, fresh: bool = True) -> Report:
    """Builds a report, with the period widened to whole UTC hours. Idle time in a pool has no user and no labels.

    With `fresh`, the workers' latest usage is first added to the `Usage` rows.
    """
    by, now, zone = _parse_groupings(question.by), timezone.now(), _parse_zone(question.time_zone)
    since = _parse_time("since", question.since or "30d", now, zone).replace(minute=0, second=0, microsecond=0)
    until = _parse_time("until", question.until or "0h", now, zone)
    if until < since:
        raise Refused("since: the start is later than the end. Swap them.")
    until += (since - until) % HOUR
    if fresh:
        with suppress(Error):  # If the disk is full, report what is already recorded.
            meter.advance()
    columns = {name: COLUMNS.get(name, "hour" if name in PERIODS else "labels") for name in by}
    sums = _matching(caller, question).filter(hour__gte=since, hour__lt=until).values("idle", *{*columns.values()})
    groups: dict[tuple[str | None, ...], tuple[Amount, Amount]] = defaultdict(lambda: (Amount(), Amount()))
    total, read = (Amount(), Amount()), cache(partial(_group_value, zone))
    for row in sums.annotate(gpus=Sum("gpu_hours"), cpus=Sum("cpu_hours"), dollars=Sum("cost")).iterator():
        for pair in (total, groups[tuple(read(name, row[column]) for name, column in columns.items())]):
            for amount in pair[: 1 + row["idle"]]:
                amount.add(row["gpus"], row["cpus"], row["dollars"])
        if len(groups) > MAX_ROWS:
            raise Refused(f"by: that makes over {MAX_ROWS:,} rows. Choose a shorter period, or group by less.")
    rows = [_row(dict(zip(by, key, strict=True)), *pair) for key, pair in groups.items()]
    rows.sort(key=lambda row: (-(row["cost"] or 0), -row["gpu_hours"], -row["cpu_hours"], str(row["group"])))
    rows.sort(key=lambda row: [start_of(row["group"][name] or "", zone).timestamp() for name in by if name in PERIODS])
    return Report(
        since=since, until=until, time_zone=zone.key, by=by, currency="USD", rows=rows, total=_row({}, *total)
    )


def period_of(hour: datetime, step: str, zone: tzinfo) -> str:
    """Names the hour, day or month in which the UTC hour `hour` starts. `step` is one of PERIODS."""
    text = hour.astimezone(zone).isoformat(timespec="minutes").replace("+00:00", "Z")
    return text[: {"hour": None, "day": len("2026-01-31"), "month": len("2026-01")}[step]]


def start_of(period: str, zone: tzinfo) -> datetime:
    """Returns when a period that `period_of` has named begins."""
    moment = datetime.fromisoformat(period + "-01" * (len(period) == len("2026-01")))
    return moment.replace(tzinfo=moment.tzinfo or zone)


def as_csv(found: Report) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*found["by"], *AMOUNTS])
    for row in found["rows"]:
        amounts: list[Any] = [dict(row)[name] for name in AMOUNTS]
        cells = [escape_formula(value or "") for value in row["group"].values()]
        writer.writerow([*cells, *("" if amount is None else f"{amount:.6f}" for amount in amounts)])
    return text.getvalue().encode("utf-8-sig", "replace")


def _matching(caller: Caller, question: Question) -> QuerySet[Usage]:
    rows = Usage.objects.all() if caller.is_admin else Usage.objects.filter(workspace__in=visible_workspaces(caller))
    exact = {"user__folded_name": fold(question.user), "workspace__name": question.workspace, "pool": question.pool}
    rows = rows.filter(**{lookup: value.strip() for lookup, value in exact.items() if value.strip()})
    if question.label.strip():
        key, has_value, value = (part.strip() for part in question.label.partition("="))
        # JSON escapes quotes inside strings, so this matches only a whole key or pair. LIKE would ignore case.
        rows = rows.filter(
            labels__regex="[{ ]" + re.escape(f"{json.dumps(key)}: {json.dumps(value) * bool(has_value)}")
        )
    return rows


def _parse_groupings(text: str) -> list[str]:
    names = []
    for word in text.split(","):
        kind, _, key = (part.strip() for part in word.partition(":"))
        if kind.lower() not in (["label"] if key else [*COLUMNS, *PERIODS]):
            raise Refused(f"by: {word!r} is not one of {', '.join([*COLUMNS, *PERIODS])} or label:KEY.")
        names.append(f"label:{key}" if key else kind.lower())
    if len(names) > MAX_GROUPINGS:
        raise Refused(f"by: group by at most {MAX_GROUPINGS} things.")
    return list(dict.fromkeys(names))


def _parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name.strip() or "UTC")
    except (LookupError, ValueError, OSError):
        raise Refused(f"time_zone: {name!r} is not known. Write an IANA name, such as Europe/Berlin.") from None


def _parse_time(field: str, typed: str, now: datetime, zone: tzinfo) -> datetime:
    text = typed.strip().upper()
    with suppress(ValueError, OverflowError):
        if ago := re.fullmatch(r"([0-9]{1,5}) ?([HDW])", text):
            moment = now - int(ago[1]) * {"H": 1, "D": 24, "W": 168}[ago[2]] * HOUR
        else:
            is_date = len(text) <= len("2026-01-31")
            moment = datetime.fromisoformat(text) + timedelta(days=is_date and field == "until")
            moment = moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
            # A day has the UTC hours that start in it, which matters where midnight is not on such an hour.
            moment += timedelta(minutes=-moment.minute % 60 if is_date else 0)
        if 1970 <= moment.astimezone(zone).year < 9999:
            return moment
    raise Refused(f"{field}: {typed!r} is not a date from 1970 on. Write 2026-01-31, 2026-01-31T09:00+01:00 or 30d.")


def _group_value(zone: tzinfo, name: str, stored: Any) -> str | None:
    if name in PERIODS:
        return period_of(stored, name, zone)
    return stored if name in COLUMNS else json.loads(stored).get(name.removeprefix("label:"))


def _row(group: dict[str, str | None], whole: Amount, idle: Amount) -> Row:
    idle.cost = idle.cost if whole.cost is None else idle.cost or 0
    amounts = (amount and round(amount, 6) for amount in (*astuple(whole), *astuple(idle)))
    return {"group": group, **dict(zip(AMOUNTS, amounts, strict=True))}  # type: ignore[typeddict-item]
