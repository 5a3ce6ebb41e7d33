"""The cancel button, and helpers for every form that acts on jobs or creates them."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.views.decorators.http import require_POST

from jobs.actions.cancel import cancel
from jobs.actions.submit import Submitted, fingerprint_of
from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.pages import redirect_back
from skyweb.base.wording import listed
from users.access import caller_of

NO_CACHE_LABEL = "Rebuild environments (--no-cache)"


@require_POST
def cancel_jobs(request: HttpRequest) -> HttpResponse:
    cancelled = cancel(caller_of(request), selected_targets(request))
    if not cancelled.job_ids:
        raise Conflict("There is nothing to cancel: every job that you chose has ended.")
    ended = f" {cancelled.already_ended:,} had already ended." * bool(cancelled.already_ended)
    messages.success(request, f"Cancelling {describe_jobs(cancelled.job_ids)}.{ended}")
    return redirect_back(request, "jobs")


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


def selected_targets(request: HttpRequest) -> list[str]:
    """The job and array ids that the form sent. Refuses a form with none."""
    if targets := request.POST.getlist("job"):
        return targets
    raise Refused("Tick at least one job first.")


def describe_jobs(job_ids: list[int]) -> str:
    return f"job{'s' * (len(job_ids) > 1)} {listed(job_ids, 5)}"
