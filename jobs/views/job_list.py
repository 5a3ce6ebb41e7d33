"""The job list. The URL holds all its state: the tab, the filters, the page and the expanded row."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.access import LATEST_TRY, parse_target
from jobs.listing.array_detail import array_detail
from jobs.listing.counts import job_owners
from jobs.listing.filters import Filters
from jobs.listing.search import Selection
from jobs.models import Job, Submission
from jobs.states import UNFINISHED
from jobs.views.rows import STATUS_GROUPS, array_progress, job_rows, job_url_builder
from pools.access import visible_pools
from skyweb.base.web.forms import clean_or_refuse
from users.access import Caller, caller_of, visible_workspaces
from users.models import fold

PAGE_SIZE = 50
GRID_SIZE = 200
PERIODS = {  # Each value of `?since=`, with its label and its length in hours.
    "1h": ("Last hour", 1),
    "24h": ("Last 24 hours", 24),
    "7d": ("Last 7 days", 168),
    "30d": ("Last 30 days", 720),
}
FILTERS = ("search", "user", "pool", "workspace", "label", "array", "error_key", "failed_on")


class ListQuery(forms.Form):
    since = forms.ChoiceField(required=False, choices=[(name, name) for name in PERIODS])

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request.GET)
        for name in (*FILTERS, "status", "cursor", "open"):
            self.fields[name] = forms.CharField(required=False, max_length=255)


@require_safe
def show(request: HttpRequest) -> HttpResponse:
    caller, query = caller_of(request), clean_or_refuse(ListQuery(request))
    tab, filters = query["status"].lower(), filters_of(query)
    jobs = Selection(caller, filters, group_arrays=not filters.array)
    counts = jobs.counts_of_any_status
    page = jobs.page(PAGE_SIZE, query["cursor"])
    rows = job_rows(caller, page)
    for row, job in zip(rows, page.jobs, strict=True):
        if row["target"] == query["open"]:
            row["opened"] = (
                {"grid": _array_grid(job.member_of or job.submission)} if "parts" in row else {"stages": _stages(job)}
            )
    context = {
        "query": query,
        "filtered": any(query[name] for name in (*FILTERS, "since", "status")),
        "tab": tab,
        "tabs": [(name, group.label, group.count(counts)) for name, group in STATUS_GROUPS.items()],
        "total": counts.total(),
        "rows": rows,
        "may_act_on_all": _may_act_on_all(caller, filters, jobs),
        "next": page.next,
        "array": filters.array and _array_summary(caller, filters.array),
        # These querysets are lazy. A live refresh omits the filter form, so it never runs them.
        "users": _names(job_owners(caller), "username"),
        "pools": _names(visible_pools(caller)),
        "workspaces": _names(visible_workspaces(caller)),
        "periods": [(name, label) for name, (label, _) in PERIODS.items()],
    }
    return render(request, "jobs/list.html", context)


def filters_of(query: dict[str, Any]) -> Filters:
    """Returns the filters of a cleaned ListQuery."""
    given: dict[str, Any] = {name: query[name] for name in FILTERS if query[name]}
    if tab := STATUS_GROUPS.get(query["status"].lower()):
        given["status"] = list(tab.statuses)
    elif query["status"]:
        given["status"] = [query["status"]]
    if query["since"]:
        given["submitted_after"] = timezone.now() - timedelta(hours=PERIODS[query["since"]][1])
    return Filters(**given)


def redirect_to_array(request: HttpRequest, number: int) -> HttpResponse:
    return redirect(reverse("jobs", query={"array": f"A{number}"}))


def _may_act_on_all(caller: Caller, filters: Filters, jobs: Selection) -> bool:
    if not caller.may_change(caller.user.id) or not jobs.counts.keys() & set(UNFINISHED):
        return False
    return caller.is_admin or not filters.user or fold(filters.user) == caller.user.folded_name


def _names(rows: QuerySet[Any], column: str = "name") -> Iterable[str]:
    return rows.order_by(column).values_list(column, flat=True)


def _array_summary(caller: Caller, array_id: str) -> dict[str, Any]:
    number = parse_target(array_id)[1]
    detail = array_detail(caller, f"A{number}", timezone.now())
    first = Job.objects.filter(submission=number).select_related("submission").earliest("rank")
    return {
        "id": first.submission.array_id,
        "part_of": detail["part_of"],
        "name": first.name,
        "first": first.id,
        "may_change": caller.may_change(first.owner_id),
        "grid": _array_grid(first.submission),
        "detail": detail,
        **array_progress(detail["status_counts"]),
    }


def _array_grid(array: Submission) -> list[dict[str, Any]]:
    """The latest tries of the array's first GRID_SIZE ranks."""
    job_url = job_url_builder()
    firsts = array.jobs.order_by("rank").values_list(LATEST_TRY, "rank", Coalesce("latest_try__status", "status"))
    return [
        {"id": job_id, "url": job_url(job_id), "rank": rank, "status": status, "sweep": array.sweep_values(rank)}
        for job_id, rank, status in firsts[:GRID_SIZE]
    ]


def _stages(job: Job) -> list[dict[str, Any]]:
    now = timezone.now()
    return [{"task": task, "duration": task.duration(now)} for task in job.tasks.order_by("stage")]
