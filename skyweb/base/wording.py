"""Formats counts and lists for the messages that users read."""

from collections.abc import Iterable


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], limit: int = 10) -> str:
    """Joins the items as `a`, `a and b`, `a, b and c`, or `a, b and 7 more`."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words[limit:] = [f"{len(words) - limit} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
