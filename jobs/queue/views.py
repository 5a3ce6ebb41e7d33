"""The limits page, and the buttons for priority, hold and preemption."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from jobs.queue import actions
from jobs.queue.access import visible_limits
from jobs.queue.replies import limit_out
from jobs.routing.limits import RANGES
from jobs.views.actions import describe_jobs, selected_targets
from pools import actions as pool_actions
from pools.access import get_pool
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.web.pages import redirect_back
from users.access import caller_of, visible_users, visible_workspaces
from users.web.action_forms import EditForm


class PriorityForm(forms.Form):
    priority = forms.IntegerField()


class LimitForm(EditForm):
    key, title, button = "limit", "Set limits", "Save"
    who = forms.ChoiceField(
        label="For", help_text="Clear a field to remove that limit. A field that was already empty is not changed."
    )
    weight = forms.FloatField(required=False, help_text="Twice the weight gets twice the share. Default 1.")
    max_gpus = forms.FloatField(label="Max GPUs", required=False)
    max_jobs = forms.IntegerField(label="Max running jobs", required=False)
    max_priority = forms.IntegerField(label="Max priority", required=False)
    max_output_gib = forms.FloatField(label="Max outputs (GiB)", required=False, help_text="Of all jobs together.")

    def prepare(self) -> None:
        users = [f"user {user}" for user in visible_users(self.caller)]
        workspaces = [f"workspace {one}" for one in visible_workspaces(self.caller).order_by("name")]
        self.fields["who"].choices = [(one, one) for one in ("each user", *workspaces, *users)]  # type: ignore[attr-defined]
        if self.subject:
            self.initial = {"who": str(self.subject), **limit_out(self.subject, self.caller)}

    def save(self, **edits: Any) -> str:
        values = {name: edits[name] for name in RANGES if name in edits}
        # The admin changed whom the limits are for, so the fields began with another's values. Save every filled field,
        # edited or not.
        if "who" in edits:
            values |= {name: self.cleaned_data[name] for name in RANGES if self.cleaned_data[name] is not None}
        kind, name = self.cleaned_data["who"].split(" ", 1)
        user, workspace = (name if kind == wanted else None for wanted in ("user", "workspace"))
        return f"Saved the limits for {actions.set_limit(self.caller, user, workspace, values)}."


def show_limits(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    if request.method == "POST":
        caller.require_admin("set limits")
    limits = list(visible_limits(caller))
    chosen = next((limit for limit in limits if str(limit) == request.GET.get("for", "each user")), None)
    page_forms = [LimitForm(request, chosen)] if caller.is_admin else []
    if any(form.submit() for form in page_forms):
        return redirect(request.path)
    rows = [limit_out(limit, caller) for limit in limits]
    return render(request, "jobs/queue/limits.html", {"limits": rows, "forms": page_forms})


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
