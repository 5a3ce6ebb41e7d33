"""Chooses the jobs that a cancel, hold, release or change of priority acts on: by id, or by the job list's filters."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from django.db.models import Q, QuerySet
from pydantic import Field

from jobs.access import Target, among, require_job_owner, select_jobs
from jobs.actions.id_ranges import as_ranges, id_filter, within
from jobs.actions.shown import Shown
from jobs.listing.filters import ID_PATTERN, Filters, refuse_empty
from jobs.listing.search import Selection
from jobs.models import Job
from jobs.states import UNFINISHED
from pools.access import get_pool
from skyweb.base.database import writing
from skyweb.base.errors import NotFound, Refused
from skyweb.base.web.fields import Text
from skyweb.base.wording import listed
from users.access import Caller, get_user, get_workspace
from users.models import User, fold

BATCH_SIZE = 5000  # The most jobs that one transaction changes. On PostgreSQL, that takes about a second.


class Matching(Filters):
    """Selects unfinished jobs. They are the caller's own, unless `user`, `array` or `all_users` says otherwise."""

    search: Text | None = Field(default=None, description="Part of a name. Unlike in a list, it is never an id.")
    all: bool = Field(default=False, description="Only your own jobs. With no filter, all of them.")
    all_users: bool = Field(default=False, description="Everyone's jobs. Only an admin may set it.")
    counted: str | None = Field(default=None, description="A dry run's `matched.counted`. Other jobs are spared.")

    @property
    def filters(self) -> dict[str, str]:
        """The filters that are given, as text. `skip_finished` is not one here, because it rules out no job."""
        values = {name: getattr(self, name) for name in Filters.model_fields if name != "skip_finished"}
        values["status"] = ",".join(self.status) if self.status else None
        return {name: str(value) for name, value in values.items() if value is not None}

    @property
    def selectors(self) -> set[str]:
        return {*self.filters, *(name for name in ("all", "all_users") if getattr(self, name))}

    def __str__(self) -> str:
        return listed(f"{name} {value!r}" for name, value in self.filters.items())


Choice = Sequence[Target] | Matching | Shown


@dataclass(frozen=True)
class Matched:
    users: dict[str, int]  # How many of the jobs each user owns, most first.
    others: int  # For an admin whose filters meant their own jobs: how many of other users' match too.
    counted: str  # The jobs' ids, for `Matching.counted`.


@dataclass(frozen=True)
class Chosen:
    ids: list[int]  # Sorted.
    query: QuerySet[Job]  # What found them.
    unsuited: int  # How many more jobs were named or match, but are not in a state for the action.
    matched: Matched | None = None
    note: str = ""  # For the audit log.

    def change(self, act: Callable[[QuerySet[Job]], None], newest_first: bool = False) -> list[int]:
        """Calls `act` on the jobs that still suit, and returns their ids.

        Each batch has a `writing()` transaction of its own, so that a large array does not keep other writers out.
        """
        batches = [self.ids[start : start + BATCH_SIZE] for start in range(0, len(self.ids), BATCH_SIZE)]
        changed: set[int] = set()
        for batch in reversed(batches) if newest_first else batches:
            with writing():
                in_range = self.query.filter(id__range=(batch[0], batch[-1]))
                if ids := set(batch).intersection(in_range.values_list("id", flat=True)):
                    act(Job.objects.filter(id_filter(sorted(ids))))
            changed |= ids
        return sorted(changed)


def choice_of(job_ids: Sequence[Target] | None, matching: Matching) -> Choice:
    """Returns the one of the two that a request gives."""
    if job_ids is None:
        return matching
    if matching.selectors or matching.counted is not None:
        raise Refused("Give exactly one of job_ids and filters. To filter an array's members, use the filter `array`.")
    return job_ids


def choose(
    caller: Caller, choice: Choice, verb: str, state: str = "unfinished", suits: Q | None = None, or_none: bool = False
) -> Chosen:
    """Returns the chosen jobs, all of which the caller may change.

    It chooses only unfinished jobs that meet `suits`, which the word `state` describes. If filters find none, this
    raises NotFound, unless `or_none` is set.
    """
    caller.require_member(f"{verb} jobs")
    suited = suits or Q()
    if isinstance(choice, Shown):
        query = choice.jobs(caller, verb, UNFINISHED).filter(suited)
        return Chosen(choice.ids_of(query), query, 0, note=f" (matching {choice.filters})" * bool(choice.filters))
    if not isinstance(choice, Matching):
        if not choice:
            raise Refused("job_ids: it is empty. Name at least one job.")
        jobs = select_jobs(caller, choice)
        require_job_owner(caller, jobs, verb)
        query = jobs.filter(among("status", UNFINISHED), suited)
        ids = sorted(query.values_list("id", flat=True))
        return Chosen(ids, query, jobs.count() - len(ids))

    _check(caller, choice, verb)
    # A list's search also takes an id. Here `a100`, meant as part of a name, must not reach the array A100.
    name_part = (choice.search or "").strip()
    unfinished = Selection(caller, choice.model_copy(update={"search": None}), name_part=name_part).unfinished()
    is_own_only = not caller.is_admin or choice.all or not (choice.all_users or choice.user or choice.array)
    others = 0
    if is_own_only:
        own = among("owner", [caller.user.id])
        if caller.is_admin and not choice.all:
            others = unfinished.filter(suited).exclude(own).count()
        unfinished = unfinished.filter(own)
    owners = dict(unfinished.filter(suited).values_list("id", "owner"))
    unsuited = unfinished.count() - len(owners) if suits else 0
    if choice.counted is not None:
        owners = {job_id: owners[job_id] for job_id in within(choice.counted, owners)}
    if not owners:
        _require_names(caller, choice)
        if not or_none:
            raise NotFound(_no_match(choice, state, is_own_only, others))

    counts = Counter(owners.values())
    names = dict(User.objects.filter(id__in=counts).values_list("id", "username"))
    ids = sorted(owners)
    matched = Matched({names[owner]: jobs for owner, jobs in counts.most_common()}, others, as_ranges(ids))
    note = f" (matching {choice})" if choice.filters else ""
    return Chosen(ids, unfinished.filter(suited), max(unsuited, 0), matched, note)


def _check(caller: Caller, choice: Matching, verb: str) -> None:
    for name, value in choice.filters.items():
        refuse_empty(name, [value])
    if "status" in choice.model_fields_set:
        refuse_empty("status", choice.status)
    if not choice.selectors:
        raise Refused(f"Say which jobs to {verb}: give job_ids, a filter, all or all_users.")
    if len(choice.selectors & {"user", "all", "all_users"}) > 1:
        raise Refused("Give only one of user, all and all_users.")
    if choice.all_users or (choice.user and fold(choice.user) != caller.user.folded_name):
        caller.require_admin(f"{verb} other users' jobs")


def _require_names(caller: Caller, choice: Matching) -> None:
    """Raises NotFound for a filter that names something which does not exist, or which the caller may not see."""
    for name, get in ((choice.user, get_user), (choice.pool, get_pool), (choice.workspace, get_workspace)):
        if name:
            get(caller, name)
    if choice.array:
        select_jobs(caller, ["A" + choice.array.strip().lstrip("Aa")])


def _no_match(choice: Matching, state: str, is_own_only: bool, others: int) -> str:
    if choice.counted is not None:
        return "None of the jobs that were counted still matches, so nothing was changed."
    sentence = f"{'You have' if is_own_only else 'There is'} no {state} job{f' with {choice}' * bool(choice.filters)}."
    if re.fullmatch(ID_PATTERN, (choice.search or "").strip()):
        sentence += " Here a search matches only names. To choose a job or an array, give its id in place of filters."
    return sentence + f" Other users have {others:,}: add --user NAME or --all-users." * bool(others)
