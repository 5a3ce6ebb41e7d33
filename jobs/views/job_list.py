"""The job list. The URL holds all its state: the tab, the filters, the page and the expanded row."""

from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.access import LATEST_TRY, members_of, parse_target
from jobs.listing.array_detail import array_detail
from jobs.listing.counts import job_owners
from jobs.listing.filters import Filters, searched_id
from jobs.listing.pages import Page, page_of
from jobs.listing.search import Selection
from jobs.models import Job, Submission
from jobs.states import WAITING
from jobs.views.rows import STATUS_GROUPS, array_progress, job_rows, job_url_builder
from jobs.views.sweep_labels import SweepLabels
from pools.access import visible_pools
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.wording import listed
from users.access import Caller, caller_of, visible_workspaces

PAGE_SIZE = 50
GRID_SIZE = 200
MAX_TICKED = 500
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
    rows = _rows(caller, jobs, page, query)
    rows += _ticked_rows(request, jobs, rows, query)
    context = {
        "query": query,
        "filtered": any(query[name] for name in (*FILTERS, "since", "status")),
        "tab": tab,
        "tabs": [(name, group.label, group.count(counts)) for name, group in STATUS_GROUPS.items()],
        "total": counts.total(),
        "matching": jobs.counts.total(),
        "rows": rows,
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


def describe_filters(query: dict[str, Any]) -> str:
    tab = STATUS_GROUPS.get(query["status"].lower())
    values = query | {"status": tab.label if tab else query["status"], "since": PERIODS.get(query["since"], [""])[0]}
    words = {"status": "tab", "since": "period", "error_key": "error", "failed_on": "failed on worker"}
    parts = {
        name: f"{words.get(name, name)} “{values[name]}”" for name in ("status", *FILTERS, "since") if values[name]
    }
    is_array, number = searched_id(query["search"])
    if number is not None:  # The reader may have meant only a name, as `a100` often is.
        parts["search"] += f" (in a name, or as {'array A' if is_array else 'job '}{number})"
    return listed(parts.values())


def redirect_to_array(request: HttpRequest, number: int) -> HttpResponse:
    return redirect(reverse("jobs", query={"array": f"A{number}"}))


def _rows(caller: Caller, jobs: Selection, page: Page, query: dict[str, Any]) -> list[dict[str, Any]]:
    search = query["search"].lower()
    for job in page.jobs:
        if search.removeprefix("#") == str(job.id) and search not in job.name.lower():
            page.array_counts.pop(job.array_number, None)  # A member that was found by its id gets its own row.
    rows = job_rows(caller, page)
    labels, matching = cache(SweepLabels), jobs.matching_members(page)
    for row, job in zip(rows, page.jobs, strict=True):
        if "parts" in row:  # Ticking an array's row means only the members that match the tab and the filters.
            row["matching"] = matching[job.array_number]
        elif row["array"]:
            row["member"] = labels(job.submission).of(job.rank) or [f"rank {job.rank}"]
        if row["target"] == query["open"]:
            row["opened"] = (
                {"grid": _array_grid(job.member_of or job.submission)} if "parts" in row else {"stages": _stages(job)}
            )
    return rows


def _ticked_rows(
    request: HttpRequest, jobs: Selection, rows: list[dict[str, Any]], query: dict[str, Any]
) -> list[dict[str, Any]]:
    """The ticked rows that still match, and that newer ones have pushed off the page. app.js names them."""
    missing = set(request.headers.get("X-Ticked", "").split(",")) - {"", *(row["target"] for row in rows)}
    targets = sorted(map(parse_target, missing))[-MAX_TICKED:]
    single = jobs.matching().filter(id__in=[number for is_array, number in targets if not is_array])
    members = (jobs.matching().filter(members_of([number])) for is_array, number in targets if is_array)
    pages = [
        page_of(list(single.values_list("id", flat=True))),
        page_of([one for found in members for one in found.values_list("id", flat=True)[:1]], group_arrays=True),
    ]
    found = [row for page in pages if page.jobs for row in _rows(caller_of(request), jobs, page, query)]
    return sorted((row for row in found if row["target"] in missing), key=lambda row: -row["job_id"])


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
        "may_hold": detail["progress"]["held"] < detail["progress"]["waiting"],
        "grid": _array_grid(first.submission),
        "detail": detail,
        **array_progress(detail["status_counts"], detail["progress"]["held"]),
    }


def _array_grid(array: Submission) -> list[dict[str, Any]]:
    """The latest tries of the array's first GRID_SIZE ranks."""
    job_url, labels = job_url_builder(), SweepLabels(array)
    status, held = Coalesce("latest_try__status", "status"), Coalesce("latest_try__held", "held")
    firsts = array.jobs.order_by("rank").values_list(LATEST_TRY, "rank", status, held)
    return [
        {"id": job_id, "url": job_url(job_id), "rank": rank, "sweep": labels.of(rank)}
        | {"status": status, "on_hold": held and status in WAITING}
        for job_id, rank, status, held in firsts[:GRID_SIZE]
    ]


def _stages(job: Job) -> list[dict[str, Any]]:
    now = timezone.now()
    return [{"task": task, "duration": task.duration(now)} for task in job.tasks.order_by("stage")]
