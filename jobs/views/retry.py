"""The retry buttons, and the form that retries a job with changes."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from jobs.access import get_job, latest_tries, parse_target, require_job_owner
from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.actions.submit import Submitted
from jobs.models import Job, Snapshot
from jobs.states import Status
from jobs.views.actions import (
    NO_CACHE_LABEL,
    describe_jobs,
    idempotency_key,
    selected_targets,
    submitted_url,
)
from pools.access import visible_pools
from skyweb.base.errors import Refused
from skyweb.base.web.file_editor import VariablesForm
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.wording import listed
from skyweb.sizes import size_text
from skyweb.spec import SpecError
from users.access import Caller, caller_of

MAX_SNAPSHOT_CHOICES = 50
MAX_NOTES = 3  # With more, the message would fill the page. Each job's events have its note.


class WorkerForm(forms.Form):
    worker = forms.CharField(required=False, max_length=255)


class RetryForm(VariablesForm):
    start = forms.ChoiceField(label="Start from", required=False)
    resume = forms.BooleanField(label="Resume even though the variables or secrets change (--resume)", required=False)
    pool = forms.ChoiceField(required=False)
    cpus = forms.CharField(label="CPUs", required=False, max_length=50)
    memory = forms.CharField(label="Memory (GiB)", required=False, max_length=50)
    gpus = forms.CharField(label="GPUs", required=False, max_length=100)
    time_limit = forms.CharField(required=False, max_length=50)
    priority = forms.IntegerField(required=False)
    no_cache = forms.BooleanField(label=NO_CACHE_LABEL, required=False)
    with_dependents = forms.BooleanField(label="Also retry the jobs that were cancelled because of it", required=False)

    def __init__(self, caller: Caller, job: Job, data: Any, start: str) -> None:
        latest = latest_tries(Job.objects.filter(id=job.id)).first() or job
        self.named_pool = latest.submission.named_pool
        super().__init__(data, initial={"pool": self.named_pool, "start": start})
        self.initial["no_cache"] = any(task.no_cache for task in latest.submission.spec.tasks)
        pools = {*visible_pools(caller).filter(job_id=None).values_list("name", flat=True), self.named_pool} - {""}
        choices = {
            "pool": [("", "Automatic"), *((name, name) for name in sorted(pools))],
            "start": _starts(job, latest),
        }
        for name, options in choices.items():
            self.fields[name].choices = options  # type: ignore[attr-defined]

    def options(self) -> Retry:
        given = self.cleaned_data
        flags = {name: given[name] for name in ("cpus", "memory", "gpus", "time_limit", "priority")}
        if given["no_cache"] != self.initial["no_cache"]:
            flags["no_cache"] = given["no_cache"]
        overrides = self.overrides(**{name: value for name, value in flags.items() if value != ""})
        return Retry(
            fresh=given["start"] == "fresh",
            resume=given["resume"],
            snapshot=int(given["start"]) if given["start"].isdecimal() else None,
            with_dependents=given["with_dependents"],
            edits=Edits(overrides, pool=None if given["pool"] == self.named_pool else given["pool"]),
        )


@require_POST
def retry_jobs(request: HttpRequest) -> HttpResponse:
    options = Retry(
        fresh="fresh" in request.POST, worker=clean_or_refuse(WorkerForm(request.POST)).get("worker") or None
    )
    return _show_result(
        request, retry(caller_of(request), selected_targets(request), idempotency_key(request), options)
    )


def show_form(request: HttpRequest, job_id: int) -> HttpResponse:
    caller = caller_of(request)
    caller.require_member("retry jobs")
    job = get_job(caller, job_id)
    require_job_owner(caller, Job.objects.filter(id=job.id), "retry")
    form = RetryForm(caller, job, request.POST if request.method == "POST" else None, request.GET.get("start", ""))
    if form.is_valid():
        try:
            return _show_result(request, retry(caller, [job.id], idempotency_key(request), form.options()))
        except (Refused, SpecError) as error:
            form.add_error(None, str(error))
    return render(request, "jobs/retry.html", {"job": job, "form": form})


def _starts(job: Job, latest: Job) -> list[tuple[str, str]]:
    fresh = "Nothing, with a new task id (--fresh)"
    starts = [("fresh", fresh)] if latest.status == Status.SUCCEEDED else [("", "Where it stopped"), ("fresh", fresh)]
    for one in Snapshot.objects.filter(task__job=job).select_related("task").order_by("-id")[:MAX_SNAPSHOT_CHOICES]:
        starts.append((str(one.id), f"Snapshot {one.id} of {one.task.name} ({one.kind}, {size_text(one.size)})"))
    return starts


def _show_result(request: HttpRequest, submitted: Submitted) -> HttpResponse:
    summary = [f"Retrying as {describe_jobs(submitted.job_ids)}."] * (len(submitted.job_ids) > 1)
    messages.success(request, " ".join(summary + submitted.notes * (len(submitted.notes) <= MAX_NOTES)))
    for warning in submitted.warnings:
        messages.warning(request, warning)
    # A single job's page has a button for these.
    if submitted.cancelled_dependents and len(submitted.job_ids) > 1:
        names = listed(submitted.cancelled_dependents)
        messages.warning(request, f"Cancelled because of these: {names}. Retry those too to bring them back.")
    targets = request.POST.getlist("job")
    if submitted.array or (len(targets) == 1 and parse_target(targets[0])[0]):
        return redirect(reverse("jobs", query={"array": Job.objects.get(id=submitted.job_ids[0]).array_id}))
    return redirect(submitted_url(submitted))
