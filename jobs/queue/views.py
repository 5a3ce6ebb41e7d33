"""The buttons for priority, hold and preemption."""

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_POST

from jobs.queue import actions
from jobs.views.actions import describe_jobs, selected_targets
from pools import actions as pool_actions
from pools.access import get_pool
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.web.pages import redirect_back
from users.access import caller_of


class PriorityForm(forms.Form):
    priority = forms.IntegerField()


@require_POST
def set_priority(request: HttpRequest) -> HttpResponse:
    priority = clean_or_refuse(PriorityForm(request.POST))["priority"]
    changed = actions.set_priority(caller_of(request), selected_targets(request), priority)
    return _report_change(request, f"Set the priority to {priority} for", changed)


@require_POST
def set_held(request: HttpRequest, held: bool) -> HttpResponse:
    return _report_change(
        request,
        "Holding" if held else "Released",
        actions.set_held(caller_of(request), selected_targets(request), held),
    )


@require_POST
def set_preemption(request: HttpRequest, pool: str) -> HttpResponse:
    caller = caller_of(request)
    pool_actions.set_preemption(caller, get_pool(caller, pool), request.POST.get("preemption") == "on")
    return redirect_back(request, "pool", pool)


def _report_change(request: HttpRequest, what: str, changed: actions.Changed) -> HttpResponse:
    others = f" {changed.not_waiting:,} had already started or ended." * bool(changed.not_waiting)
    messages.success(request, f"{what} {describe_jobs(changed.job_ids)}.{others}")
    return redirect_back(request, "jobs")
