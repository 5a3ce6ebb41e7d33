"""Shortens a sweep's long values for lists and grids, in a way that keeps its members apart."""

from collections.abc import Sequence

from jobs.models import Submission

MAX_SHARED = 16  # If all of a variable's values start or end with more characters than this, the rest are left out.
KEPT = 10


class SweepLabels:
    def __init__(self, array: Submission) -> None:
        self._array = array
        self._shared = {name: _shared_ends(values) for name, values in array.spec.array.sweep.items()}

    def of(self, rank: int) -> list[str]:
        """Returns `NAME=value` for each variable of that member."""
        labels = []
        for name, value in self._array.sweep_values(rank).items():
            head, tail = self._shared[name]
            if tail > MAX_SHARED:
                value = value[: KEPT - tail] + "…"
            if head > MAX_SHARED:
                value = "…" + value[head - KEPT :]
            labels.append(f"{name}={value}")
        return labels


def _shared_ends(values: tuple[str, ...]) -> tuple[int, int]:
    """Returns how many characters all the values share at their start, and how many others at their end."""
    if len(values) == 1 or max(map(len, values)) <= 2 * MAX_SHARED:
        return 0, 0
    head = _shared_start(values)
    return head, _shared_start([value[head:][::-1] for value in values])


def _shared_start(values: Sequence[str]) -> int:
    first, last = min(values), max(values)
    return next((index for index, one in enumerate(first) if one != last[index]), len(first))
