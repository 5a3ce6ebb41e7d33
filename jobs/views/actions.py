"""The buttons that cancel and retry, for one job or for those that are ticked."""

import json
import secrets

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from jobs.actions.cancel import cancel
from jobs.actions.retry import retry
from jobs.actions.submit import Submitted, fingerprint_of
from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.pages import back
from skyweb.base.wording import listed
from users.access import caller_of


@require_POST
def cancel_jobs(request: HttpRequest) -> HttpResponse:
    cancelled = cancel(caller_of(request), ticked(request))
    if not cancelled.job_ids:
        raise Conflict("There is nothing to cancel: all that you chose has ended.")
    ended = f" {cancelled.already_ended:,} had already ended." * bool(cancelled.already_ended)
    messages.success(request, f"Cancelling {named_jobs(cancelled.job_ids)}.{ended}")
    return back(request, "jobs")


@require_POST
def retry_jobs(request: HttpRequest) -> HttpResponse:
    made = retry(caller_of(request), ticked(request), idempotency_key(request))
    messages.success(request, f"Retrying as {named_jobs(made.job_ids)}.")
    return redirect(page_of(made))


def page_of(made: Submitted) -> str:
    if made.array:
        return reverse("jobs", query={"array": made.array})
    return reverse("job", args=made.job_ids) if len(made.job_ids) == 1 else reverse("jobs")


def new_key() -> str:
    """For the hidden field `key` of a form that makes jobs."""
    return secrets.token_hex(16)


def idempotency_key(request: HttpRequest) -> str:
    """The same for a double click, and another once anything in the form is changed."""
    return fingerprint_of(json.dumps(sorted(request.POST.lists()))) if request.POST.get("key") else ""


def ticked(request: HttpRequest) -> list[str]:
    if targets := request.POST.getlist("job"):
        return targets
    raise Refused("Tick at least one job first.")


def named_jobs(job_ids: list[int]) -> str:
    return f"job{'s' * (len(job_ids) > 1)} {listed(job_ids, 5)}"
