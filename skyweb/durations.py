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
