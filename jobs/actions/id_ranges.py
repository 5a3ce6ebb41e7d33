"""Writes many job ids as short text, such as `3-7,9`, with which an answer names the jobs that a question counted."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import groupby

from django.db.models import Q
from django.db.models.expressions import RawSQL

from skyweb.base.errors import Refused


def as_ranges(ids: Iterable[int]) -> str:
    runs = ([one for _, one in run] for _, run in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def within(ranges: str, ids: Iterable[int]) -> list[int]:
    """Returns those of the ids that are in the text from `as_ranges`."""
    bounds = _bounds(ranges)
    return [one for one in ids if bisect_right(bounds, one) % 2]


def size_of(ranges: str) -> int:
    bounds = _bounds(ranges)
    return sum(bounds[1::2]) - sum(bounds[::2])


def id_filter(ids: list[int]) -> Q:
    """Selects the rows with these ids, which must be sorted."""
    if not ids:
        return Q(id__in=[])
    if ids[-1] - ids[0] < len(ids):
        return Q(id__range=(ids[0], ids[-1]))
    # The ids are written into the statement, because the ORM is slow to prepare so many parameters.
    return Q(id__in=RawSQL(",".join(map(str, ids)), ()))


def _bounds(ranges: str) -> list[int]:
    """Returns each range's first id, and the id after its last."""
    bounds: list[int] = []
    for part in ranges.split(",") if ranges else ():
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        if not found or not (bounds[-1] if bounds else 0) <= int(found[1]) <= int(found[2] or found[1]):
            raise Refused("counted: pass back the `matched.counted` of a dry run, unchanged.")
        bounds += int(found[1]), int(found[2] or found[1]) + 1
    return bounds
