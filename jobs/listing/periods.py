"""Splits a range of submission times into whole months, which have tallies, and the days before and after them."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db.models import Q

from jobs.models import Tally
from skyweb.base.errors import Refused

EARLIEST, LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Period:
    """A range of UTC times that includes `start` and excludes `end`."""

    start: datetime
    end: datetime

    @classmethod
    def between(cls, start: datetime | None, end: datetime | None) -> "Period":
        return cls(_in_utc(start) if start else EARLIEST, _in_utc(end) if end else LATEST)

    @property
    def job_filter(self) -> Q:
        after = Q() if self.start == EARLIEST else Q(submitted_at__gte=self.start)
        return after if self.end == LATEST else after & Q(submitted_at__lt=self.end)

    @property
    def tally_filter(self) -> Q:
        return Q(facet=Tally.Facet.MONTH, value__gte=f"{self.start:%Y-%m}", value__lt=f"{self.end:%Y-%m}")

    def whole_months(self) -> "Period | None":
        start, end = _month_of(self.start), _month_of(self.end)
        if start < self.start:
            start = _month_of(start + timedelta(days=31))
        return Period(start, end) if start < end else None

    def around(self, inner: "Period") -> list["Period"]:
        """Returns the parts of this period that lie before and after `inner`."""
        return [Period(start, end) for start, end in ((self.start, inner.start), (inner.end, self.end)) if start < end]


def _month_of(moment: datetime) -> datetime:
    return datetime(moment.year, moment.month, 1, tzinfo=UTC)


def _in_utc(moment: datetime) -> datetime:
    if not EARLIEST.year <= moment.year < LATEST.year:
        raise Refused(f"{moment.isoformat()} is outside the years 1970 to 8999.")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
