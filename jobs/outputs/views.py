"""The output on a job's page, the page that lists all its files, and the button that deletes it."""

from itertools import accumulate
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.defaultfilters import filesizeformat, pluralize
from django.utils.dateparse import parse_datetime
from django.views.decorators.http import require_POST, require_safe

from jobs.access import get_job
from jobs.models import Job
from jobs.outputs import folders, reading, selection, space, unsaved
from jobs.outputs.api.users import outputs_out, snapshots_out
from jobs.states import Status
from skyweb.base.errors import Conflict
from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.web.paging import page_of
from skyweb.base.wording import count
from skyweb.snapshots.listing import file_row
from skyweb.snapshots.manifest import Entry
from users.access import Caller, caller_of

FILES_ON_JOB_PAGE, ROWS_PER_PAGE = 50, 200


class PlaceForm(forms.Form):
    snapshot = forms.IntegerField(required=False, min_value=1, max_value=10**18)
    folder = forms.CharField(required=False, strip=False)
    search = forms.CharField(required=False)


def section(job: Job) -> dict[str, Any]:
    """Returns the context of templates/jobs/outputs/section.html. It reads only the first files of a large output."""
    if not (snapshots := selection.listed(job)):
        return {}
    context: dict[str, Any] = {"snapshots": snapshots_out(snapshots, selection.retry_starts(job, snapshots))[::-1]}
    try:
        with reading.held(job) as found:
            context |= {**outputs_out(job, found, FILES_ON_JOB_PAGE), "count": sum(one.snapshot.files for one in found)}
    except Conflict as error:
        context["warning"] = str(error)
    return context


@require_safe
def show(request: HttpRequest, job_id: int) -> HttpResponse:
    job, place = get_job(caller_of(request), job_id), clean_or_refuse(PlaceForm(request.GET))
    names = [name for name in place["folder"].split("/") if name]
    paths = list(accumulate(f"{name}/" for name in names))
    folder = paths[-1] if paths else ""
    with reading.held(job, None, place["snapshot"]) as found:
        rows = folders.contents(reading.files(job, found), folder, place["search"])
        outputs = outputs_out(job, found, 0)
    page = page_of(request, rows, ROWS_PER_PAGE)
    context = {
        **place,
        "job_id": job.id,
        "job_name": job.name,
        "outputs": outputs,
        "count": sum(one.snapshot.files for one in found),
        "folder": folder,
        "parents": list(zip(names, paths, strict=True)),
        "page": page,
        "folders": [row for row in page if isinstance(row, folders.Folder)],
        "files": [
            file | {"name": file["path"].removeprefix(folder), "modified_at": parse_datetime(file["modified_at"])}
            for file in (file_row(row) for row in page if isinstance(row, Entry))
        ],
    }
    return render(request, "jobs/outputs/files.html", context)


@require_POST
def delete_output(request: HttpRequest, job_id: int) -> HttpResponse:
    caller = caller_of(request)
    confirm(request, ask_to_delete(caller, job := get_job(caller, job_id)))
    space.delete(caller, job)
    messages.success(request, f"Deleted the output of job {job_id}.")
    return redirect("job", job_id)


def ask_to_delete(caller: Caller, job: Job) -> Question:
    space.require_deletable(caller, job)
    snapshots, losses = selection.listed(job), []
    if latest := [one.snapshot for one in selection.shown_among(job, snapshots)]:
        files, size = sum(one.files for one in latest), filesizeformat(sum(one.size for one in latest))
        losses.append(
            f"This deletes {count(len(snapshots), 'snapshot')} for good."
            f" The output has {files:,} file{pluralize(files)}, {size}."
        )
    losses += [
        f"Worker {one['worker']} drops the only copy of {filesizeformat(one['size'])} that it has not saved yet."
        for one in unsaved.of_job(job)
    ]
    if losses and job.status != Status.SUCCEEDED and not job.latest_try_id:
        losses.append("A retry can no longer go on from where the job stopped, and must start afresh.")
    notes = ["What its other tries share with it stays."] * bool(job.origin_id or job.latest_try_id)
    return Question(f"Delete the output of job {job.id}?", "Delete", losses, notes if losses else ["Nothing is saved."])
