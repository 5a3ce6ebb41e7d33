"""Computes when a cron expression is due. cronsim behaves like Debian's cron, including at daylight-saving changes."""

from collections.abc import Iterator
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from skyweb.base.errors import Refused

SHORTHANDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
SHORTHANDS |= {"@midnight": "0 0 * * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *"}
FORM = "Write minute, hour, day of month, month and day of week, as in '30 2 * * MON-FRI'."


def checked(expression: str, zone: str, now: datetime) -> tuple[str, str]:
    """Validates a cron expression and a time zone, and returns both in the form that is stored."""
    if not (name := _zones().get(zone.strip().lower())):
        close = get_close_matches(zone.lower(), _zones(), n=1) or ["europe/berlin"]
        raise Refused(f"time_zone: {zone!r} is not known. Write a name of the IANA list, such as {_zones()[close[0]]}.")
    expression = SHORTHANDS.get(expression.strip().lower(), " ".join(expression.split()))
    if len(expression.split()) != 5:  # cronsim would accept a sixth field, for seconds.
        raise Refused(f"cron: {expression!r} does not have five fields. {FORM}")
    try:
        next(times_after(expression, name, now))
    except (CronSimError, ValueError) as error:
        raise Refused(f"cron: {expression!r} has a {str(error).lower()}. {FORM}") from None
    except StopIteration:
        raise Refused(f"cron: {expression!r} is never due: no date has that day, month and weekday.") from None
    return expression, name


def times_after(expression: str, zone: str, moment: datetime) -> Iterator[datetime]:
    """Yields the due times after `moment`, in UTC and strictly increasing.

    When daylight saving repeats an hour, cronsim can return a time that has already passed. Such times are skipped.
    """
    for local in CronSim(expression, moment.astimezone(ZoneInfo(zone))):
        if local.astimezone(UTC) > moment:
            yield (moment := local.astimezone(UTC))


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}
