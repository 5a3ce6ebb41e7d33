"""The list of jobs. All its state is in the address: the tab, the filters, the page, and which row is open."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.access import select_jobs
from jobs.listing.counts import array_counts, job_owners
from jobs.listing.filters import Filters
from jobs.listing.search import Selection
from jobs.models import Job
from jobs.views.actions import new_key
from jobs.views.rows import GROUPS, progress_of, rows_of
from pools.access import visible_pools
from skyweb.base.web.pages import cleaned
from users.access import Caller, caller_of, visible_workspaces

PAGE_SIZE = 50
GRID_SIZE = 200
PERIODS = {
    "1h": ("Last hour", 1),
    "24h": ("Last 24 hours", 24),
    "7d": ("Last 7 days", 168),
    "30d": ("Last 30 days", 720),
}
FILTERS = ("search", "user", "pool", "workspace", "label", "array")


class ListQuery(forms.Form):
    since = forms.ChoiceField(required=False, choices=[(name, name) for name in PERIODS])

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request.GET)
        for name in (*FILTERS, "status", "cursor", "open"):
            self.fields[name] = forms.CharField(required=False, max_length=255)


@require_safe
def show(request: HttpRequest) -> HttpResponse:
    caller, query = caller_of(request), cleaned(ListQuery(request))
    tab = query["status"].lower()
    exact: dict[str, Any] = {name: query[name] or None for name in FILTERS}
    filters = Filters(
        **exact,
        status=list(GROUPS[tab].statuses) if tab in GROUPS else [query["status"]],
        submitted_after=timezone.now() - timedelta(hours=PERIODS[query["since"]][1]) if query["since"] else None,
    )
    jobs = Selection(caller, filters)
    counts = jobs.counts_of_any_status
    page = jobs.page(PAGE_SIZE, query["cursor"], group_arrays=not filters.array)
    rows = rows_of(caller, page)
    for row, job in zip(rows, page.jobs, strict=True):
        if row["target"] == query["open"]:
            row["opened"] = {"grid": _grid(job)} if "parts" in row else {"stages": _stages(job)}
    context = {
        "query": query,
        "filtered": any(query[name] for name in (*FILTERS, "since", "status")),
        "tab": tab,
        "tabs": [(name, group.label, group.count(counts)) for name, group in GROUPS.items()],
        "total": counts.total(),
        "rows": rows,
        "next": page.next,
        "array": filters.array and _array(caller, filters.array),
        "key": new_key(),
        # A refresh leaves the filters' form out, and so never runs these.
        "users": _names(job_owners(caller), "username"),
        "pools": _names(visible_pools(caller)),
        "workspaces": _names(visible_workspaces(caller)),
        "periods": [(name, label) for name, (label, _) in PERIODS.items()],
    }
    return render(request, "jobs/list.html", context)


def redirect_to_array(request: HttpRequest, number: int) -> HttpResponse:
    return redirect(reverse("jobs", query={"array": f"A{number}"}))


def _names(rows: QuerySet[Any], column: str = "name") -> Iterable[str]:
    return rows.order_by(column).values_list(column, flat=True)


def _array(caller: Caller, array_id: str) -> dict[str, Any]:
    first = select_jobs(caller, ["A" + array_id.lstrip("Aa")]).select_related("submission").earliest("rank")
    return {
        "id": first.submission.array_id,
        "name": first.name,
        "first": first.id,
        "may_change": caller.may_change(first.owner_id),
        "grid": _grid(first),
        **progress_of(array_counts([first.submission_id])[first.submission_id]),
    }


def _grid(member: Job) -> list[dict[str, Any]]:
    submission = member.submission
    members = submission.jobs.order_by("rank").values_list("id", "rank", "status")[:GRID_SIZE]
    return [
        {"id": job_id, "rank": rank, "status": status, "sweep": submission.sweep_values(rank)}
        for job_id, rank, status in members
    ]


def _stages(job: Job) -> list[dict[str, Any]]:
    now = timezone.now()
    return [{"task": task, "duration": task.duration(now)} for task in job.tasks.order_by("stage")]
