"""Formats a duration for people to read. It is outside `spec`, whose import would slow down every CLI command."""

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def format_duration(seconds: float) -> str:
    """Formats seconds with at most two adjacent units: `<1s`, `45s`, `3m 20s`, `1h`, `2d 4h`."""
    if seconds < 1:
        return "<1s" if seconds > 0 else "0s"
    parts: list[tuple[int, str]] = []
    rest = int(seconds)
    for unit, length in _UNITS:
        amount, rest = divmod(rest, length)
        if amount or parts:
            parts.append((amount, unit))
    return " ".join(f"{amount}{unit}" for amount, unit in parts[:2] if amount)


def format_time_left(seconds: float) -> str:
    """Formats an estimate, without more precision than it has: `1s`, `45s`, `3m 20s`, `14m`, `2h 10m`."""
    step = 1 if seconds < 60 else 10 if seconds < 600 else 60 if seconds < 3600 else 600
    return format_duration(max(1, round(seconds / step)) * step)


def format_rate(per_second: float) -> str:
    """Formats a rate in the shortest unit in which it is at least 1: `250/s`, `4.2/min`, `1.5/h`."""
    units = (("s", 1), ("min", 60), ("h", 3600), ("day", 86400))
    unit, length = next((one for one in units if per_second * one[1] >= 1), units[-1])
    amount = per_second * length
    return f"{amount:,.0f}/{unit}" if amount >= 9.95 else f"{amount:.2g}/{unit}"
