"""Filtered pages of jobs and their exact counts, at a cost that does not grow with the history."""

import re
from collections import Counter
from functools import cached_property
from typing import Any

from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet, Subquery, Sum
from django.db.models.functions import Coalesce

from jobs.access import among, parse_target
from jobs.listing.filters import Filters, statuses_of
from jobs.listing.pages import Page, page_of
from jobs.listing.periods import Period
from jobs.models import Job, Label, NameList, Submission, Tally
from pools.models import Pool
from skyweb.base.errors import Refused
from users.access import Caller, visible_workspaces
from users.models import User, Workspace, fold

MOST_NAMES = 300  # A search that finds more tests each name, where it would have looked each up.
MOST_PROBED = 500  # Submissions.
WIDENING = 8  # How much further back a page looks, each time that it has not found enough.


class Selection:
    """The jobs that a caller may see and that match. `also` is for conditions on jobs that no filter can state.

    `scope` narrows by `owner`, `pool` or `workspace`, each a query for those to keep. `name_part` is a search that
    takes no id.
    """

    def __init__(
        self, caller: Caller, filters: Filters, also: Q | None = None, name_part: str = "", **scope: QuerySet[Any]
    ) -> None:
        self._statuses = statuses_of(filters)
        named = [
            ("owner", filters.user, User.objects.filter(folded_name=fold(filters.user or ""))),
            ("pool", filters.pool, Pool.objects.filter(name=filters.pool)),
            ("workspace", filters.workspace, Workspace.objects.filter(name=filters.workspace)),
        ]
        self._named = {column: _ids(rows) for column, name, rows in named if name}
        # Tallies have these columns too.
        self._whose = Q(*(among(column, kept) for column, kept in (*self._named.items(), *scope.items())))
        if not caller.is_admin:
            self._whose &= among("workspace", _ids(visible_workspaces(caller)))

        self._others = (also or Q()) & (Q(submission=parse_target(filters.array)[1]) if filters.array else Q())
        self._period = Period.between(filters.submitted_after, filters.submitted_before)
        self._facets: list[Q] = []
        self._names = self._names_unindexed = self._id_alone = Q()
        self._labels: QuerySet[Label] | None = None
        if filters.name:
            self._keep_names([filters.name])
        if search := (filters.search or "").strip():
            exact = self._names
            self._search(search)
            if search.isdecimal() and len(search) < 18:
                self._id_alone = exact & Q(id=int(search)) & ~Q(name__icontains=search)
        if name_part:
            self._search(name_part)
        if filters.label:
            key, has_value, value = (part.strip() for part in filters.label.partition("="))
            self._labels = Label.objects.filter(key=key, value=value) if has_value else Label.objects.filter(key=key)
            self._facets.append(
                Q(facet=Tally.Facet.LABEL if has_value else Tally.Facet.KEY, value=key + has_value + value)
            )
        self._members_are_alike = self._statuses is None and not (also or self._id_alone or filters.pool or scope)

    @property
    def counts(self) -> Counter[str]:
        return Counter({status: jobs for status, jobs in self.counts_of_any_status.items() if self._wants(status)})

    @property
    def counts_of_any_status(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for status, jobs, _, _ in self._sums:
            counts[status] += int(jobs)
        return counts

    def jobs(self, oldest: int = 0, newest: int = 2**62) -> QuerySet[Job]:
        """Those whose submissions' ids are in that range."""
        jobs = Job.objects.filter(self._whose, self._others, self._period.of_jobs, self._names | self._id_alone)
        jobs = jobs.filter(submission__gte=oldest, submission__lte=newest)
        if not self._names:  # A name has a narrower index than these.
            jobs = jobs.filter(**{f"{column}__in": ids for column, ids in self._named.items()})
        if self._labels is not None:
            labels = self._labels.filter(submission__gte=oldest, submission__lte=newest)
            jobs = jobs.filter(submission__in=labels.values("submission"))
        return jobs if self._statuses is None else jobs.filter(status__in=sorted(self._statuses))

    def newest_ids(self, most: int, cursor: str | None = None, group_arrays: bool = False) -> list[int]:
        """It reads a range of submissions at a time, so that no plan of the database's can read them all."""
        before, before_job = _place(cursor) if cursor else (2**62, None)
        if not (ranges := [(oldest, newest) for status, _, oldest, newest in self._sums if self._wants(status)]):
            return []
        oldest, newest = min(first for first, _ in ranges), min(before, max(last for _, last in ranges))
        found: list[int] = []
        reach = most
        while len(found) < most and newest >= oldest:
            reach *= WIDENING
            jobs = self.jobs(max(oldest, newest - reach + 1), newest)
            jobs = jobs if before_job is None else jobs.filter(id__lt=before_job)
            if group_arrays and self._members_are_alike and reach <= MOST_PROBED:
                # Only each one's first job is tested, so a page of large arrays costs no more than any other.
                first = Job.objects.filter(submission=OuterRef("id")).order_by("rank").values("id")[:1]
                submissions = Submission.objects.filter(id__gt=newest - reach, id__lte=newest)
                jobs = jobs.filter(id__in=submissions.values_list(Subquery(first)))
            if group_arrays:
                firsts = jobs.order_by("-submission_id").values_list("submission_id").annotate(Min("id"))
                found += [first for _, first in firsts[: most - len(found)]]
            else:
                found += jobs.order_by("-submission_id", "-id").values_list("id", flat=True)[: most - len(found)]
            newest -= reach
        return found

    def page(self, limit: int, cursor: str | None = None, group_arrays: bool = False) -> Page:
        """Newest first. A folded array is one row: its first matching member."""
        job_ids = self.newest_ids(limit + 1, cursor, group_arrays)
        return page_of(job_ids[:limit], group_arrays, has_more=len(job_ids) > limit)

    @cached_property
    def _sums(self) -> list[tuple[str, int, int, int]]:
        """Rows of a status, how many jobs have it, and their first and last submissions.

        One statement reads them all, so that a job which is being tallied counts once.
        """
        when = self._period.of_jobs
        jobs = Job.objects.filter(self._whose, self._others)
        if self._labels is not None:
            jobs = jobs.filter(Exists(self._labels.filter(submission=OuterRef("submission"))))
        sums = {"jobs": Count("*"), "oldest": Min("submission"), "newest": Max("submission")}
        parts: list[QuerySet[Any, Any]] = [
            jobs.filter(when, self._names_unindexed, tallied=False).values_list("status").annotate(**sums)
        ]
        facet, rest = self._split_by_tally()
        if facet:
            tallies = Tally.objects.filter(self._whose, facet)
            parts.append(tallies.values_list("status").annotate(Sum("jobs"), Min("oldest"), Max("newest")))
        for ended in rest:
            parts.append(jobs.filter(ended, tallied=True).values_list(Coalesce("status", "status")).annotate(**sums))
        if self._id_alone:
            parts.append(jobs.filter(when, self._id_alone).values_list("status").annotate(**sums))
        return list(parts[0].union(*parts[1:], all=True))

    def _split_by_tally(self) -> tuple[Q | None, list[Q]]:
        """The tallies that count the ended matches, and the matches that none counts, which must be read."""
        when = self._period.of_jobs
        if not (self._others or when) and len(self._facets) <= 1:
            return self._facets[0] if self._facets else Q(facet=Tally.Facet.ALL, value=""), []
        if not (self._others or self._facets) and (months := self._period.whole_months()):
            return months.of_tallies, [end.of_jobs for end in self._period.around(months)]
        return None, [self._names & when]

    def _wants(self, status: str) -> bool:
        return self._statuses is None or status in self._statuses

    def _keep_names(self, names: list[str]) -> None:
        self._names &= Q(name__in=names)
        self._names_unindexed &= among("name", names)
        self._facets.append(Q(facet=Tally.Facet.NAME, value__in=names))

    def _search(self, part: str) -> None:
        if len(names := _names_with(part)) <= MOST_NAMES:
            self._keep_names(sorted(names))
        else:
            self._names &= Q(name__icontains=part)
            self._names_unindexed &= Q(name__icontains=part)
            self._facets.append(Q(facet=Tally.Facet.NAME, value__icontains=part))


def _names_with(part: str) -> set[str]:
    """It stops at more than MOST_NAMES. A name that is being tallied is in the first query, if not in the second."""
    untallied = Job.objects.filter(tallied=False, name__icontains=part)
    names = set(untallied.values_list(Coalesce("name", "name"), flat=True).distinct()[: MOST_NAMES + 1])
    part = part.lower()
    for listed in NameList.objects.filter(lowered__contains=part).values_list("names", flat=True)[: MOST_NAMES + 1]:
        names.update(name for name in listed.split("\n") if part in name.lower())
        if len(names) > MOST_NAMES:
            break
    return names


def _ids(rows: QuerySet[Any]) -> list[int]:
    return list(rows.values_list("id", flat=True))


def _place(cursor: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", cursor)):
        raise Refused("cursor: pass back the `next` of the page before, unchanged.")
    return int(match[1]), int(match[2])
