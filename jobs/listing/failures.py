"""Groups an array's failed members by their error line, and by the worker on which they failed."""

from collections import defaultdict
from typing import NamedTuple

from django.db.models import Count, Max, Min, Q, QuerySet
from typing_extensions import TypedDict

from jobs.access import among
from jobs.listing.error_keys import without_worker
from jobs.listing.filters import Filters
from jobs.models import Job, Suspicion
from jobs.states import FAILURES
from pools.models import Worker
from skyweb.base.errors import Refused

MAX_GROUPS = 20


class ErrorGroup(TypedDict):
    error_key: str  # A filter of the job list.
    count: int
    message: str  # The error line of `job_id`, or else the reason for its failure.
    varies: bool  # Other jobs' lines differ from it, in numbers or ids.
    job_id: int


class WorkerGroup(TypedDict):
    worker: str
    pool: str
    gone: bool
    count: int
    message: str  # That of its commonest error.
    job_id: int
    verdict: str | None  # Set if the fault has been found to be the worker's.


class Failures(TypedDict):
    """The largest groups of each kind, and how many groups there are in all."""

    by_error: list[ErrorGroup]
    by_worker: list[WorkerGroup]
    errors: int
    workers: int


class _Cell(NamedTuple):
    """The jobs that failed in one way on one worker."""

    error_key: str
    worker_id: int | None
    jobs: int
    first_job: int
    lowest_line: str
    highest_line: str


def failed_on(worker: str) -> Q:
    """Selects the jobs that failed on any worker that has had this name."""
    return Q(failed_on__in=Worker.objects.filter(name=worker).values("id"))


def group_filter(filters: Filters) -> Q:
    """Selects the jobs of the groups that the filters name, if any."""
    chosen = Q(error_key=filters.error_key) if filters.error_key else Q()
    chosen &= failed_on(filters.failed_on) if filters.failed_on else Q()
    if chosen and not filters.array:  # No index has these columns, so the search must be limited to one array.
        raise Refused("error_key and failed_on select among an array's jobs, so give the array too.")
    return chosen & among("status", FAILURES) if chosen else chosen


def verdicts(array: int) -> dict[int, str]:
    """Returns a sentence for each worker that is to blame for the array's failures, by the worker's id."""
    blamed = Suspicion.objects.filter(array=array).exclude(blamed_on="")
    return {row.worker_id: f"The array keeps off this worker: {row.verdict}." for row in blamed}


def group(members: QuerySet[Job], array: int) -> Failures:
    """Groups the failed jobs among `members`, which are of the array with that number."""
    rows = members.filter(status__in=FAILURES).order_by().values_list("error_key", "failed_on")
    cells = sorted(
        map(_Cell._make, rows.annotate(Count("id"), Min("id"), Min("error_line"), Max("error_line"))),
        key=lambda cell: (-cell.jobs, cell.first_job),
    )
    workers = Worker.objects.only("name", "state", "pool__name").select_related("pool")
    workers_by_id = workers.in_bulk({cell.worker_id for cell in cells if cell.worker_id})
    by_error, by_worker = defaultdict(list), defaultdict(list)
    for cell in cells:
        by_error[cell.error_key].append(cell)
        if worker := workers_by_id.get(cell.worker_id):
            by_worker[worker.name].append(cell)
    blamed = {workers_by_id[key].name: text for key, text in verdicts(array).items() if key in workers_by_id}
    errors = sorted(by_error, key=lambda key: -_size(by_error[key]))[:MAX_GROUPS]
    names = sorted(by_worker, key=lambda name: (name not in blamed, -_size(by_worker[name])))[:MAX_GROUPS]
    messages = _messages(
        [by_error[key][0].first_job for key in errors] + [by_worker[one][0].first_job for one in names]
    )

    def error_group(key: str, cells: list[_Cell]) -> ErrorGroup:
        lines, job_id = {line for cell in cells for line in (cell.lowest_line, cell.highest_line)}, cells[0].first_job
        count, message = _size(cells), messages[job_id]
        return {"error_key": key, "count": count, "message": message, "varies": len(lines) > 1, "job_id": job_id}

    def worker_group(name: str, cells: list[_Cell]) -> WorkerGroup:
        newest = workers_by_id[max(cell.worker_id for cell in cells if cell.worker_id)]
        return {
            "worker": name,
            "pool": newest.pool.name,
            "gone": newest.state == Worker.State.GONE,
            "count": _size(cells),
            "message": messages[cells[0].first_job],
            "job_id": cells[0].first_job,
            "verdict": blamed.get(name),
        }

    return {
        "by_error": [error_group(key, by_error[key]) for key in errors],
        "by_worker": [worker_group(name, by_worker[name]) for name in names],
        "errors": len(by_error),
        "workers": len(by_worker),
    }


def _size(cells: list[_Cell]) -> int:
    return sum(cell.jobs for cell in cells)


def _messages(job_ids: list[int]) -> dict[int, str]:
    rows = Job.objects.filter(id__in=job_ids).values_list("id", "error_line", "failure_reason")
    return {job_id: line or without_worker(reason) for job_id, line, reason in rows}
