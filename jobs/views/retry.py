"""The form that retries a job with changes."""

from dataclasses import replace
from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from jobs.access import get_job, require_job_owner
from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.actions.shown import Shown
from jobs.models import Job, Snapshot
from jobs.states import UNFINISHED, Status
from jobs.views import questions
from jobs.views.actions import NO_CACHE_LABEL, idempotency_key, report_retry, submitted_url
from pools.access import visible_pools
from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.confirmation import confirm
from skyweb.base.web.file_editor import VariablesForm
from skyweb.base.web.forms import add_refusal, with_labels
from skyweb.sizes import size_text
from skyweb.spec import SpecError
from users.access import Caller, caller_of


class RetryForm(VariablesForm):
    start = forms.ChoiceField(label="Start from", required=False)
    resume = forms.BooleanField(
        label="Resume", required=False, help_text="Goes on even though the variables or secrets change."
    )
    pool = forms.ChoiceField(required=False)
    cpus = forms.CharField(label="CPUs", required=False, max_length=50)
    memory = forms.CharField(label="Memory (GiB)", required=False, max_length=50)
    gpus = forms.CharField(label="GPUs", required=False, max_length=100)
    time_limit = forms.CharField(required=False, max_length=50)
    priority = forms.IntegerField(required=False)
    no_cache = forms.BooleanField(label=NO_CACHE_LABEL, required=False)
    with_dependents = forms.BooleanField(label="Also retry the jobs that were cancelled because of it", required=False)

    fields_by_flag = {"--fresh": "start", "--from": "start"}

    def __init__(self, caller: Caller, job: Job, latest: Job, data: Any, start: str) -> None:
        self.named_pool = latest.submission.named_pool
        super().__init__(data, initial={"pool": self.named_pool, "start": start})
        self.initial["no_cache"] = any(task.no_cache for task in latest.submission.spec.tasks)
        if latest.priority != latest.submission.spec.priority:  # It was changed after the launch.
            self.initial["priority"] = latest.priority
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


def show_form(request: HttpRequest, job_id: int) -> HttpResponse:
    caller = caller_of(request)
    caller.require_member("retry jobs")
    job = get_job(caller, job_id)
    require_job_owner(caller, Job.objects.filter(id=job.id), "retry")
    latest = get_job(caller, job.latest_try_id) if job.latest_try_id else job
    data = request.POST if request.method == "POST" else None
    form = RetryForm(caller, job, latest, data, request.GET.get("start", ""))
    # The fields that were not touched have the values of the try that the page showed, and would undo a newer one's.
    if data and data.get("shown_try", str(latest.id)) != str(latest.id):
        raise Conflict(
            f"Nothing new was started: job {job.id} has been retried since this page was loaded, as job {latest.id}."
            " To retry that one, reload the page."
        )
    if form.is_valid():
        try:
            return _retry(request, job, latest, form)
        except (Refused, SpecError) as refusal:
            add_refusal(form, refusal)
    return render(request, "jobs/retry.html", {"job": job, "latest": latest, "form": form})


def _retry(request: HttpRequest, job: Job, latest: Job, form: RetryForm) -> HttpResponse:
    caller, options = caller_of(request), form.options()
    if options.fresh and latest.status not in UNFINISHED:
        rows = questions.rows_of(Job.objects.filter(id=latest.id))
        confirm(request, questions.about_retry(caller, Shown([latest.id]), rows, fresh=True))
    submitted = retry(caller, [job.id], idempotency_key(request), options)
    report_retry(request, replace(submitted, warnings=[with_labels(form, one) for one in submitted.warnings]))
    return redirect(submitted_url(submitted))


def _starts(job: Job, latest: Job) -> list[tuple[str, str]]:
    fresh = "Nothing, with a new task id"
    starts = [("fresh", fresh)] if latest.status == Status.SUCCEEDED else [("", "Where it stopped"), ("fresh", fresh)]
    for one in Snapshot.objects.filter(task__job=job).select_related("task").order_by("-id"):
        starts.append((str(one.id), f"Snapshot {one.id} of {one.task.name} ({one.kind}, {size_text(one.size)})"))
    return starts
