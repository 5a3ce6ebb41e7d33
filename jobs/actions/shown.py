"""The jobs that a button of the dashboard or the admin acts on: what its page showed, as the server finds it now."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from django.db.models import Q, QuerySet

from jobs.access import Target, among, parse_target, require_job_owner, select_jobs, visible_jobs
from jobs.actions.id_ranges import within
from jobs.models import Job
from jobs.states import FAILURES, Status
from users.access import Caller


@dataclass(frozen=True)
class Shown:
    """Unlike a request to the API, this passes over the jobs that are not in a state for the action."""

    ticked: Sequence[Target] | None  # None stands for all of `listed` that the caller may change.
    listed: QuerySet[Job] = field(default_factory=Job.objects.all)  # The jobs that match the tab and the filters.
    filters: str = ""  # The tab and the filters, in words.
    only_succeeded: bool = False  # The list is of succeeded jobs, so a retry means those.
    counted: str | None = None  # The jobs that a question counted, from `as_ranges`. Others are spared.

    @property
    def named_ids(self) -> list[int]:
        """The jobs that were ticked by their own ids, and not as members of an array."""
        return [number for is_array, number in map(parse_target, self.ticked or ()) if not is_array]

    def jobs(self, caller: Caller, verb: str, statuses: Collection[Status]) -> QuerySet[Job]:
        """Checks the caller's rights, and returns the jobs that have these statuses, counted or not."""
        caller.require_member(f"{verb} jobs")
        if self.ticked is None:
            own = Q() if caller.is_admin else among("owner", [caller.user.id])
            return (visible_jobs(caller) & self.listed).filter(own, status__in=statuses)
        ticked = select_jobs(caller, self.ticked)
        require_job_owner(caller, ticked, verb)
        return (ticked & self.listed).filter(among("status", statuses))

    def to_retry(self, caller: Caller) -> QuerySet[Job]:
        """Returns the ended jobs that have not been retried yet. One that succeeded must be asked for."""
        jobs = self.jobs(caller, "retry", [*FAILURES, Status.CANCELLED, Status.SUCCEEDED]).filter(latest_try=None)
        if self.only_succeeded:
            return jobs
        if self.ticked is None:
            return jobs.filter(status__in=[*FAILURES, Status.CANCELLED])
        return jobs.filter(~Q(status=Status.SUCCEEDED) | Q(id__in=self.named_ids))

    def ids_of(self, jobs: QuerySet[Job]) -> list[int]:
        """Returns the sorted ids of those of the jobs that were counted."""
        ids = sorted(jobs.values_list("id", flat=True))
        return ids if self.counted is None else within(self.counted, ids)
