"""The buttons that cancel, retry, hold, release and prioritise jobs, in the dashboard and in the admin."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from django import forms
from django.contrib import messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from jobs.actions.cancel import cancel
from jobs.actions.dependents import dependents_of
from jobs.actions.id_ranges import as_ranges, id_filter, size_of, within
from jobs.actions.retry import Retry, retry
from jobs.actions.shown import Shown
from jobs.actions.submit import Submitted
from jobs.listing.filters import statuses_of
from jobs.listing.search import Selection
from jobs.models import Job
from jobs.queue.actions import Changed, set_held, set_priority
from jobs.states import UNFINISHED, WAITING, Status
from jobs.views import questions
from jobs.views.actions import describe_jobs, idempotency_key, report_retry, submitted_url
from jobs.views.job_list import ListQuery, describe_filters, filters_of
from skyweb.base.errors import Conflict, Refused
from skyweb.base.web.confirmation import Unconfirmed
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.web.pages import redirect_back
from skyweb.base.web.template_filters import status_words
from skyweb.spec.limits import MAX_PRIORITY
from users.access import caller_of

# The retries of each launch are made one by one, and all in one transaction, which keeps other writers waiting.
MAX_RETRIED_LAUNCHES = 100


class PriorityForm(forms.Form):
    priority = forms.IntegerField(min_value=-MAX_PRIORITY, max_value=MAX_PRIORITY)


@require_POST
def press(request: HttpRequest, button: Callable[[HttpRequest, Shown], None]) -> HttpResponse:
    button(request, _shown(request))
    return redirect_back(request, "jobs")


@require_POST
def press_retry(request: HttpRequest) -> HttpResponse:
    shown = _shown(request)
    submitted = retry_jobs(request, shown, Retry(fresh="fresh" in request.POST))
    if submitted.array or (len(shown.ticked or ()) == 1 and not shown.named_ids):
        return redirect(reverse("jobs", query={"array": Job.objects.get(id=submitted.job_ids[0]).array_id}))
    return redirect(submitted_url(submitted))


def cancel_jobs(request: HttpRequest, shown: Shown) -> None:
    """Cancels what the question counted. A job that it counted as waiting and that has started gets a new question."""
    caller = caller_of(request)
    jobs = shown.jobs(caller, "cancel", UNFINISHED).filter(cancel_requested_at=None)
    if not (rows := questions.rows_of(jobs)):
        raise _none_is(shown, "waiting or running")
    if shown.counted is None:
        raise Unconfirmed(questions.about_cancel(caller, shown, rows, dependents_of(row.id for row in rows)))

    counted = within(shown.counted, (row.id for row in rows))
    dependents = dependents_of(counted)
    named = within(request.POST.get("dependents", ""), dependents)
    if len(named) < len(dependents):
        raise Unconfirmed(questions.about_cancel(caller, shown, rows, dependents_of(row.id for row in rows)))

    # The transaction that cancels a job tests this condition again, so a job that starts even now is spared.
    agreed = Q(status__in=WAITING) | id_filter(within(request.POST.get("running", ""), counted))
    cancelled = cancel(caller, replace(shown, listed=shown.listed.filter(agreed))).job_ids
    # The waiting jobs are gone, so no more can start, and the next answer is the last.
    if spared := questions.rows_of(jobs.filter(id_filter(sorted(set(counted) - set(cancelled))))):
        question = questions.about_cancel(caller, shown, spared, dependents_of(row.id for row in spared))
        title = "Also cancel what has started since you were asked?"
        done = [f"Your answer has cancelled {describe_jobs(cancelled)}."] * bool(cancelled)
        raise Unconfirmed(replace(question, title=title, notes=[*question.notes, *done]))
    if not cancelled:
        raise _none_is(shown, "waiting or running")
    messages.success(request, f"Cancelling {describe_jobs(cancelled)}.{_left_alone(shown, cancelled)}")


def retry_jobs(request: HttpRequest, shown: Shown, options: Retry) -> Submitted:
    caller = caller_of(request)
    if not (rows := questions.rows_of(shown.to_retry(caller))):
        raise _nothing_to_retry(shown)
    if shown.counted is None:
        # The oldest go first, because later jobs may depend on them.
        last = sorted({row.submission_id for row in rows})[:MAX_RETRIED_LAUNCHES][-1]
        taken = [row for row in rows if row.submission_id <= last]
        left = len(rows) - len(taken)
        if left or options.fresh or shown.ticked is None or any(row.status == Status.SUCCEEDED for row in rows):
            question = questions.about_retry(caller, shown, taken, options.fresh)
            rest = (
                f"One retry takes the oldest {MAX_RETRIED_LAUNCHES} launches. Retry again for the other {left:,} jobs."
            )
            raise Unconfirmed(replace(question, notes=[*question.notes, *[rest] * bool(left)]))
    # A job that ends from now on may need a question, so it is left out even if none was asked.
    ids = [row.id for row in rows] if shown.counted is None else within(shown.counted, (row.id for row in rows))
    submitted = retry(caller, replace(shown, counted=as_ranges(ids)), idempotency_key(request), options)
    report_retry(request, submitted, _left_alone(shown, ids))
    return submitted


def hold_jobs(request: HttpRequest, shown: Shown) -> None:
    action = partial(set_held, caller_of(request), shown, True)
    _change_queue(request, shown, action, "Hold {}", "Holding {}", "waiting")


def release_jobs(request: HttpRequest, shown: Shown) -> None:
    action = partial(set_held, caller_of(request), shown, False)
    _change_queue(request, shown, action, "Release {}", "Released {}", "on hold")


def prioritise_jobs(request: HttpRequest, shown: Shown) -> None:
    priority = clean_or_refuse(PriorityForm(request.POST))["priority"]
    action = partial(set_priority, caller_of(request), shown, priority)
    _change_queue(
        request, shown, action, f"Give priority {priority} to {{}}", f"Gave priority {priority} to {{}}", "waiting"
    )


def _shown(request: HttpRequest) -> Shown:
    """The form has the ticked rows, and its address has the list's tab and filters."""
    query, covers_all = clean_or_refuse(ListQuery(request)), request.POST.get("covers") == "all"
    if not (covers_all or "job" in request.POST):
        raise Refused("Tick at least one job first.")
    filters = filters_of(query)
    return Shown(
        ticked=None if covers_all else request.POST.getlist("job"),
        listed=Selection(caller_of(request), filters).matching(),
        filters=describe_filters(query),
        only_succeeded=statuses_of(filters) == {Status.SUCCEEDED},
        counted=request.POST.get("counted"),
    )


def _change_queue(
    request: HttpRequest, shown: Shown, action: Callable[..., Changed], verb: str, done: str, state: str
) -> None:
    """These changes can be undone, so they ask only if they reach beyond the page."""
    asks = shown.ticked is None and shown.counted is None
    if not (ids := action(dry_run=asks).job_ids):
        raise _none_is(shown, state)
    if asks:
        rows = questions.rows_of(Job.objects.filter(id_filter(ids)))
        raise Unconfirmed(questions.about(caller_of(request), shown, rows, verb))
    messages.success(request, f"{done.format(describe_jobs(ids))}.{_left_alone(shown, ids)}")


def _left_alone(shown: Shown, changed: list[int]) -> str:
    if shown.counted is not None and (left := size_of(shown.counted) - len(changed)):
        return f" {left:,} of those counted had changed meanwhile, and {'was' if left == 1 else 'were'} left alone."
    named = sorted(set(shown.named_ids) - set(changed))
    return f" This did not apply to {describe_jobs(named)}." * bool(named and shown.counted is None)


def _none_is(shown: Shown, state: str) -> Conflict:
    """Call this only once `Shown.jobs` has checked that the caller may see the ticked jobs."""
    covered = f" that match {shown.filters}" * bool(shown.filters)
    reason = f"none of these jobs{covered} is {state} now"
    if len(shown.ticked or ()) == len(shown.named_ids) == 1:
        job = Job.objects.get(id=shown.named_ids[0])
        why = f"is not {state}" if shown.listed.filter(id=job.id).exists() else f"no longer matches {shown.filters}"
        reason = f"job {job.id} {why}. Its status is {status_words(job.status)}"
    return Conflict(f"Nothing was changed: {reason}.")


def _nothing_to_retry(shown: Shown) -> Conflict:
    if job := Job.objects.filter(id__in=shown.named_ids).exclude(latest_try=None).order_by("id").first():
        return Conflict(f"Nothing new was started: job {job.id} has already been retried, as job {job.latest_try_id}.")
    return _none_is(shown, "failed or cancelled")
