"""The output on a job's page, and the button that deletes it."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from jobs.access import get_job
from jobs.models import Job
from jobs.outputs import reading, selection, space
from jobs.outputs.api.users import outputs_out, snapshots_out
from skyweb.base.errors import Conflict
from users.access import caller_of

MAX_FILES = 50


def section(job: Job) -> dict[str, Any]:
    """Returns the context of templates/jobs/outputs/section.html. It reads only the first files of a large output."""
    if not (snapshots := selection.listed(job)):
        return {}
    context: dict[str, Any] = {"snapshots": snapshots_out(snapshots, selection.retry_starts(job, snapshots))[::-1]}
    try:
        with reading.held(job) as found:
            context |= {**outputs_out(job, found, MAX_FILES), "count": sum(one.snapshot.files for one in found)}
    except Conflict as error:
        context["warning"] = str(error)
    return context


@require_POST
def delete_output(request: HttpRequest, job_id: int) -> HttpResponse:
    caller = caller_of(request)
    space.delete(caller, get_job(caller, job_id))
    messages.success(request, f"Deleted the output of job {job_id}.")
    return redirect("job", job_id)
