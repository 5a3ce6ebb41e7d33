"""Helpers for every form that acts on jobs or creates them."""

from django.contrib import messages
from django.http import HttpRequest
from django.urls import reverse

from jobs.actions.submit import Submitted, fingerprint_of
from skyweb.base.web.admin import is_admin_page
from skyweb.base.wording import listed

NO_CACHE_LABEL = "Rebuild environments"
MAX_NOTES = 3  # With more, the message would fill the page. Each job's events have its note.


def submitted_url(submitted: Submitted) -> str:
    """The page to show after a launch: the new array, the new job, or the job list if there are several jobs."""
    if submitted.array:
        return reverse("jobs", query={"array": submitted.array})
    return reverse("job", args=submitted.job_ids) if len(submitted.job_ids) == 1 else reverse("jobs")


def idempotency_key(request: HttpRequest) -> str:
    """Identifies a click, so that a form that is sent again after a lost reply creates its jobs only once.

    forms.js makes a new key after each reply, and on Back. Without it, the CSRF token serves: each page has its own.
    """
    click = request.headers.get("Idempotency-Key") or request.POST.get("csrfmiddlewaretoken")
    fields = sorted(pair for pair in request.POST.lists() if pair[0] != "csrfmiddlewaretoken")
    return fingerprint_of([click, fields]) if click else ""


def report_retry(request: HttpRequest, submitted: Submitted, more: str = "") -> None:
    if submitted.job_ids == submitted.already_retried:
        messages.warning(request, " ".join(["Nothing new was started.", *submitted.notes]))
        return
    notes = submitted.notes * (len(submitted.notes) <= MAX_NOTES)
    summary = [f"Retrying as {describe_jobs(submitted.job_ids)}."] * (len(submitted.job_ids) > 1)
    messages.success(request, " ".join(summary + notes) + more)
    for warning in submitted.warnings[:MAX_NOTES]:
        messages.warning(request, warning)
    if len(submitted.warnings) > MAX_NOTES:
        messages.warning(request, "There are more warnings, on the pages of the new jobs.")
    # The dashboard shows a single job's page next, which has a button for these.
    if submitted.cancelled_dependents and (len(submitted.job_ids) > 1 or is_admin_page(request)):
        names = listed(submitted.cancelled_dependents)
        messages.warning(request, f"Cancelled because of these: {names}. Retry those too to bring them back.")


def describe_jobs(job_ids: list[int]) -> str:
    return f"job{'s' * (len(job_ids) > 1)} {listed(job_ids, 5)}"
