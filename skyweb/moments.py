"""Parses the times that people type, such as `22:00`, `+2h` and `2030-01-31 22:00`."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo

EXAMPLES = "22:00, +2h, '2030-01-31 22:00' or 2030-01-31T22:00Z"


def parse_moment(text: str, zone: tzinfo | None = None, now: datetime | None = None) -> datetime:
    """Returns the time in UTC, or raises ValueError. A time of day means its next occurrence.

    `zone` applies if the text names none, and defaults to this machine's.
    """
    from skyweb.spec import SpecError, parse_duration  # Slow to import.

    text, now = text.strip(), now or datetime.now(UTC)
    try:
        # A bare number could be a time of day, a date or seconds, so a duration needs a sign or a unit.
        if relative := re.fullmatch(r"([+-]) ?(.+)|([0-9. smhdw]+[smhdw])", text, re.IGNORECASE):
            seconds = parse_duration(relative[2] or relative[3])
            return now + timedelta(seconds=-seconds if relative[1] == "-" else seconds)
        iso = re.sub(r" ?(UTC|Z)$", "Z", text.upper())
        if not re.match(r"[0-9]{1,2}:", iso):
            moment = datetime.fromisoformat(iso)
            return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
        clock = time.fromisoformat(iso if iso[2:3] == ":" else f"0{iso}")
        zone = clock.tzinfo or zone
        today = now.astimezone(zone).date()
        moments = (datetime.combine(today + timedelta(days), clock, zone).astimezone(UTC) for days in (0, 1))
        return next(moment for moment in moments if moment > now)
    except (ValueError, OverflowError, SpecError):
        raise ValueError(f"{text[:50]!r} is not a time. Write one such as {EXAMPLES}.") from None
