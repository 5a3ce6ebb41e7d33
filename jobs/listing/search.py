"""Finds and counts the jobs that match a list's filters, at a cost that does not grow with the job history."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from django.db.models import BigIntegerField, Count, Exists, F, Max, Min, OuterRef, Q, QuerySet, Subquery, Sum
from django.db.models.functions import Coalesce

from jobs.access import ARRAY_NUMBER, among, array_filter, members_of, parse_target
from jobs.listing.counts import NET_JOBS, array_counts
from jobs.listing.failures import group_filter
from jobs.listing.filters import Filters, searched_id, statuses_of
from jobs.listing.pages import Page, page_of
from jobs.listing.periods import Period
from jobs.models import Job, Label, NameList, Submission, Tally
from jobs.states import UNFINISHED
from pools.models import Pool
from skyweb.base.errors import Refused
from users.access import Caller, visible_workspaces
from users.models import User, Workspace, fold

# A search for part of a name looks up each matching name by index. Above this many names, it uses LIKE instead.
MAX_NAMES = 300
# `newest_ids` reads a window of submission ids at a time. While the window is at most this wide, a list with one row
# per array may test only the first job of each array against the filters.
MAX_PROBED = 500
# Each query of `newest_ids` covers this many times as many submission ids as the last, until the page is full.
WINDOW_GROWTH = 8


class Selection:
    """The jobs that a caller may see and that match the filters.

    `also` is an extra condition on jobs, for anything that `Filters` cannot express. `name_part` matches part of a
    job's name, like `Filters.search`, but never its id. `scope` takes `owner=`, `pool=` or `workspace=`, each a
    queryset of the owners, pools or workspaces whose jobs may match.

    With `group_arrays`, a page has one row for each array, and the earlier tries of its members are not counted.
    """

    def __init__(
        self,
        caller: Caller,
        filters: Filters,
        also: Q | None = None,
        name_part: str = "",
        group_arrays: bool = False,
        **scope: QuerySet[Any],
    ) -> None:
        self._statuses = statuses_of(filters)
        self._group_arrays = group_arrays
        named = [
            ("owner", filters.user, User.objects.filter(folded_name=fold(filters.user or ""))),
            ("pool", filters.pool, Pool.objects.filter(name=filters.pool)),
            ("workspace", filters.workspace, Workspace.objects.filter(name=filters.workspace)),
        ]
        self._ids_by_column = {column: _ids(rows) for column, name, rows in named if name}
        # `_scope` filters only on owner, pool and workspace. `Tally` has those columns too, so it works on both `Job`
        # and `Tally`.
        self._scope = Q(*(among(column, allowed) for column, allowed in (*self._ids_by_column.items(), *scope.items())))
        if not caller.is_admin:
            self._scope &= among("workspace", _ids(visible_workspaces(caller)))

        self._job_filter, self._is_retried_array = (also or Q()) & group_filter(filters), False
        if filters.array:
            number = parse_target(filters.array)[1]
            self._is_retried_array = _has_retries(number)
            # Indexes alone can test the submission, so an array that was never retried is listed faster.
            self._job_filter &= array_filter([number]) if self._is_retried_array else Q(submission=number)
        self._period = Period.between(filters.submitted_after, filters.submitted_before)
        # For each name or label filter, a condition that selects the `Tally` rows which count its jobs.
        self._facets: list[Q] = []
        # Conditions on jobs. `_names` holds the name filters, and `_names_unindexed` holds the same in a form that
        # cannot use the name index. `_id_match` matches the job or array that the search text names.
        self._names = self._names_unindexed = self._id_match = Q()
        self._labels: QuerySet[Label] | None = None
        if filters.name:
            self._filter_names([filters.name])
        if search := (filters.search or "").strip():
            exact = self._names
            self._filter_name_part(search)
            is_array, wanted = searched_id(search)
            if wanted is not None:
                self._id_match = array_filter([wanted]) if is_array else Q(id=wanted)
                self._id_match &= exact & ~Q(name__icontains=search)
        if name_part:
            self._filter_name_part(name_part)
        if filters.label:
            key, has_value, value = (part.strip() for part in filters.label.partition("="))
            self._labels = Label.objects.filter(key=key, value=value) if has_value else Label.objects.filter(key=key)
            self._facets.append(
                Q(facet=Tally.Facet.LABEL if has_value else Tally.Facet.KEY, value=key + has_value + value)
            )
        self._members_match_alike = self._statuses is None and not (also or self._id_match or filters.pool or scope)
        self._members_match_alike &= not (filters.error_key or filters.failed_on)

    @property
    def counts(self) -> Counter[str]:
        return Counter({status: jobs for status, jobs in self.counts_of_any_status.items() if self._allows(status)})

    @property
    def counts_of_any_status(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for status, jobs, _, _ in self._sums:
            counts[status] += int(jobs)
        return +counts

    def jobs(self, oldest: int = 0, newest: int = 2**62) -> QuerySet[Job]:
        """Returns the matching jobs whose submission ids are from `oldest` to `newest`."""
        jobs = Job.objects.filter(self._scope, self._job_filter, self._period.job_filter, self._names | self._id_match)
        jobs = jobs.filter(submission__gte=oldest, submission__lte=newest)
        # Let the query use the owner, pool and workspace indexes, unless it can use the more selective name index.
        if not self._names:
            jobs = jobs.filter(**{f"{column}__in": ids for column, ids in self._ids_by_column.items()})
        if self._labels is not None:
            labels = self._labels.filter(submission__gte=oldest, submission__lte=newest)
            jobs = jobs.filter(submission__in=labels.values("submission"))
        return jobs if self._statuses is None else jobs.filter(status__in=sorted(self._statuses))

    def matching(self) -> QuerySet[Job]:
        """Like `jobs`, for a query that has a selective condition of its own: no filter here can use an index."""
        jobs = self._in_scope().filter(self._period.job_filter, self._names_unindexed | self._id_match)
        return jobs if self._statuses is None else jobs.filter(among("status", sorted(self._statuses)))

    def unfinished(self) -> QuerySet[Job]:
        """Returns all the matching jobs that have not ended, without reading those that have."""
        return self.matching().filter(status__in=UNFINISHED)

    def newest_ids(self, limit: int, cursor: str | None = None) -> list[int]:
        """Returns up to `limit` job ids, newest first. With `group_arrays`, one member stands for each array."""
        before, before_job = _parse_cursor(cursor) if cursor else (2**62, 2**62)
        if not (ranges := [(oldest, newest) for status, _, oldest, newest in self._sums if self._allows(status)]):
            return []
        if self._is_retried_array:
            # Retries can be far from their array. Ordering by an expression stops a scan of all the jobs in between.
            members = self.matching().filter(id__lt=before_job).order_by(Coalesce("id", "id").desc())
            ids = members.values_list("id", flat=True)
            return list(ids.reverse()[:1] if self._group_arrays else ids[:limit])
        oldest, newest = min(first for first, _ in ranges), min(before, max(last for _, last in ranges))
        if self._group_arrays:
            return self._one_of_each(limit, oldest, min(newest, before - 1))
        found: list[int] = []
        for window in _windows(limit, oldest, newest):
            jobs = self.jobs(*window).filter(id__lt=before_job) if cursor else self.jobs(*window)
            found += jobs.order_by("-submission_id", "-id").values_list("id", flat=True)[: limit - len(found)]
            if len(found) == limit:
                break
        return found

    def page(self, limit: int, cursor: str | None = None) -> Page:
        job_ids = self.newest_ids(limit + 1, cursor)
        return page_of(job_ids[:limit], self._group_arrays, has_more=len(job_ids) > limit)

    def matching_members(self, page: Page) -> dict[int, int]:
        """Counts the members that match, for each array of a page that has one row per array."""
        numbers, counts = list(page.array_counts), page.array_counts
        if "pool" in self._ids_by_column:
            counts = array_counts(numbers, self._scope)
        found = {
            one: sum(jobs for status, jobs in counts.get(one, {}).items() if self._allows(status)) for one in numbers
        }
        if self._facets or self._period.job_filter:
            # Only a retry can differ from the rest of its array in name, labels or time, so only these are read.
            arrays = Submission.objects.filter(Exists(Job.objects.filter(member_of=OuterRef("id"))), id__in=numbers)
            retried = _ids(arrays)
            members = self.matching().filter(members_of(retried)).values_list(ARRAY_NUMBER).annotate(Count("id"))
            found |= dict.fromkeys(retried, 0) | dict(members)
        return found

    def _one_of_each(self, limit: int, oldest: int, newest: int) -> list[int]:
        """Returns a matching job of each of the newest submissions. Retried members count as their array's."""
        found: dict[int, int] = {}
        # A first try that has been retried can stand for its array, unless the filters tell members apart.
        first_tries = Q(member_of=None) | (Q(member_of=F("submission")) if self._members_match_alike else Q())
        for low, high in _windows(limit, oldest, newest):
            jobs = self.jobs(low, high)
            # `first_tries` needs a job's row, where an index is enough for the rest, so few jobs are tested for it.
            if self._members_match_alike and high - low < MAX_PROBED:
                # Test only each submission's first job, so that a page of large arrays costs no more than any other.
                first = Job.objects.filter(submission=OuterRef("id")).order_by("rank").values("id")[:1]
                firsts = Submission.objects.filter(id__range=(low, high)).values_list(Subquery(first))
                jobs = jobs.filter(id__in=Job.objects.filter(first_tries, id__in=firsts))
            else:
                retried = Job.objects.filter(member_of__lte=high).alias(number=Coalesce("submission", "submission"))
                jobs = jobs.filter(Q(~Exists(retried.filter(number__range=(low, high)))) | first_tries)
            found.update(
                jobs.order_by("-submission_id").values_list("submission_id").annotate(Min("id"))[: limit - len(found)]
            )
            if len(found) == limit:
                break
        if not self._members_match_alike or self._facets or self._period.job_filter:
            span = Q(member_of__gte=min(found) if len(found) == limit else 0, member_of__lte=newest)
            retries = self.matching().filter(span, Q(latest_try=None) | self._id_match)
            found = (
                dict(retries.order_by("-member_of_id").values_list("member_of_id").annotate(Min("id"))[:limit]) | found
            )
        return [found[number] for number in sorted(found, reverse=True)[:limit]]

    def _in_scope(self) -> QuerySet[Job]:
        """Returns the jobs that match all the filters but those on status, name and time."""
        jobs = Job.objects.filter(self._scope, self._job_filter)
        if self._labels is not None:
            return jobs.filter(Exists(self._labels.filter(submission=OuterRef("submission"))))
        return jobs

    @cached_property
    def _sums(self) -> list[tuple[str, int, int, int]]:
        """Returns rows of (status, number of jobs, oldest submission id, newest submission id).

        One SQL statement reads both the tallies and the jobs, so a job that is tallied meanwhile is counted exactly
        once. A row that takes earlier tries out of the count has a negative number.
        """
        when, jobs = self._period.job_filter, self._in_scope()
        sums = {"jobs": Count("*"), "oldest": Min("submission"), "newest": Max("submission")}
        parts: list[QuerySet[Any, Any]] = [
            jobs.filter(when, self._names_unindexed, tallied=False).values_list("status").annotate(**sums)
        ]
        facet, rest = self._split_by_tally()
        if facet:
            tallies = Tally.objects.filter(self._scope, facet)
            tallies = tallies if self._group_arrays else tallies.filter(superseded=False)
            parts.append(
                tallies.values_list("status").annotate(net=Sum(NET_JOBS), low=Min("oldest"), high=Max("newest"))
            )
        for ended in rest:
            parts.append(jobs.filter(ended, tallied=True).values_list(Coalesce("status", "status")).annotate(**sums))
            if self._group_arrays:
                superseded = jobs.filter(ended, member_of__gt=0).exclude(latest_try=None)
                parts.append(
                    superseded.values_list(Coalesce("status", "status")).annotate(**sums | {"jobs": -Count("*")})
                )
        if self._id_match:
            parts.append(jobs.filter(when, self._id_match).values_list("status").annotate(**sums))
        return list(parts[0].union(*parts[1:], all=True))

    def _split_by_tally(self) -> tuple[Q | None, list[Q]]:
        """Decides how to count the matching jobs that have been tallied.

        Returns a condition on `Tally`, or None if no tally fits the filters, and conditions on `Job` for the tallied
        jobs that must be counted row by row instead.
        """
        when = self._period.job_filter
        if not (self._job_filter or when) and len(self._facets) <= 1:
            return self._facets[0] if self._facets else Q(facet=Tally.Facet.ALL, value=""), []
        if not (self._job_filter or self._facets) and (months := self._period.whole_months()):
            return months.tally_filter, [end.job_filter for end in self._period.around(months)]
        return None, [self._names & when]

    def _allows(self, status: str) -> bool:
        return self._statuses is None or status in self._statuses

    def _filter_names(self, names: list[str]) -> None:
        self._names &= Q(name__in=names)
        self._names_unindexed &= among("name", names)
        self._facets.append(Q(facet=Tally.Facet.NAME, value__in=names))

    def _filter_name_part(self, part: str) -> None:
        if len(names := _names_with(part)) <= MAX_NAMES:
            self._filter_names(sorted(names))
        else:
            self._names &= Q(name__icontains=part)
            self._names_unindexed &= Q(name__icontains=part)
            self._facets.append(Q(facet=Tally.Facet.NAME, value__icontains=part))


def _has_retries(array: int) -> bool:
    """Whether a member of the array has been retried, or the array is itself such a retry."""
    first = Job.objects.filter(submission=array).order_by("rank").values("member_of")[:1]
    return Job.objects.filter(member_of=Coalesce(Subquery(first), array, output_field=BigIntegerField())).exists()


def _windows(limit: int, oldest: int, newest: int) -> Iterator[tuple[int, int]]:
    """Yields growing ranges of submission ids, newest first, so that even a bad query plan cannot scan every job."""
    width = limit
    while newest >= oldest:
        width *= WINDOW_GROWTH
        yield max(oldest, newest - width + 1), newest
        newest -= width


def _names_with(part: str) -> set[str]:
    """Returns the job names that contain `part`, stopping once there are more than MAX_NAMES.

    The names of untallied jobs come from `Job`, and all others from `NameList`. `Job` is read first, so that a job
    which is tallied between the two queries is not missed.
    """
    untallied = Job.objects.filter(tallied=False, name__icontains=part)
    names = set(untallied.values_list(Coalesce("name", "name"), flat=True).distinct()[: MAX_NAMES + 1])
    part = part.lower()
    for listed in NameList.objects.filter(lowered__contains=part).values_list("names", flat=True)[: MAX_NAMES + 1]:
        names.update(name for name in listed.split("\n") if part in name.lower())
        if len(names) > MAX_NAMES:
            break
    return names


def _ids(rows: QuerySet[Any]) -> list[int]:
    return list(rows.values_list("id", flat=True))


def _parse_cursor(cursor: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", cursor)):
        raise Refused("cursor: pass back the `next` of the page before, unchanged.")
    return int(match[1]), int(match[2])
