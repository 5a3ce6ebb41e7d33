"""Exponential backoff: how long to wait before trying again. The agent imports this, so it must run on Python 3.10."""

from collections.abc import Iterator
from itertools import count

# Caps the exponent, since a large retry count would overflow a float. 64 doublings reach any `limit`.
MAX_DOUBLINGS = 64


def delay(retries: int, *, first: float = 1, limit: float) -> float:
    """Returns the seconds to wait after `retries` earlier waits: `first`, doubled for each of them, up to `limit`."""
    return min(first * 2.0 ** min(retries, MAX_DOUBLINGS), limit)


def delays(*, first: float, limit: float) -> Iterator[float]:
    """Yields each delay in turn, without end, for a loop that polls."""
    return (delay(retries, first=first, limit=limit) for retries in count())
