"""The limits page. An admin first chooses whose limits to set, so the form never starts from another's values."""

from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from jobs.models import Limit
from jobs.queue import actions
from jobs.queue.access import visible_limits
from jobs.queue.replies import limit_out
from jobs.routing.limits import RANGES
from skyweb.base.errors import Conflict, NotFound
from users.access import Caller, caller_of, get_user, get_workspace, visible_users, visible_workspaces
from users.web.action_forms import EditForm

DEFAULTS = str(Limit())


class ChooseWhom(forms.Form):
    def __init__(self, caller: Caller) -> None:
        super().__init__(label_suffix="")
        users = [f"user {name}" for name in visible_users(caller).values_list("username", flat=True)]
        workspaces = [f"workspace {one}" for one in visible_workspaces(caller).order_by("name")]
        choices = [(one, one[0].upper() + one[1:]) for one in (DEFAULTS, *workspaces, *users)]
        self.fields["for"] = forms.ChoiceField(choices=choices)


class LimitForm(EditForm):
    """Its subject is a Limit, which need not be saved yet."""

    key, button = "limit", "Save"
    weight = forms.FloatField(required=False, help_text="Twice the weight gets twice the share.")
    max_gpus = forms.FloatField(label="Max GPUs", required=False)
    max_jobs = forms.IntegerField(label="Max running jobs", required=False)
    max_priority = forms.IntegerField(label="Max priority", required=False)
    max_output_gib = forms.FloatField(label="Max outputs (GiB)", required=False, help_text="Of all jobs together.")

    def prepare(self) -> None:
        self.title = f"Limits for {self.subject}"
        self.initial = {name: _plain(getattr(self.subject, name)) for name in RANGES}
        defaults = limit_for(self.caller, DEFAULTS) if self.subject.user else Limit()
        for name, field in self.fields.items():
            if (default := _plain(getattr(defaults, name))) is not None:
                field.help_text = f"{field.help_text} If empty, the limit for each user applies: {default}.".strip()
            else:
                field.widget.attrs["placeholder"] = "1" if name == "weight" else "No limit"

    def save(self, **edits: Any) -> str:
        user, workspace = (None if one is None else str(one) for one in (self.subject.user, self.subject.workspace))
        return f"Saved the limits for {actions.set_limit(self.caller, user, workspace, edits)}."


def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    if request.method == "POST":
        caller.require_admin("set limits")
    whom = request.GET.get("for") if caller.is_admin else None
    page_forms = [LimitForm(request, limit_for(caller, whom))] if whom else []
    if any(form.submit() for form in page_forms):
        return redirect("limits")
    if request.method == "POST" and not page_forms:
        raise Conflict("Nothing was changed: this page is out of date. Reload it.")
    rows = [limit_out(limit, caller) for limit in visible_limits(caller)]
    context = {"limits": rows, "forms": page_forms, "chooser": caller.is_admin and ChooseWhom(caller)}
    return render(request, "jobs/queue/limits.html", context)


def limit_for(caller: Caller, whom: str) -> Limit:
    """Returns the stored Limit whose `str` is `whom`, or an unsaved one."""
    kind, _, name = whom.partition(" ")
    if whom != DEFAULTS and kind not in ("user", "workspace"):
        raise NotFound("There are no such limits. Choose a user or a workspace on the Limits page.")
    user = get_user(caller, name) if kind == "user" else None
    workspace = get_workspace(caller, name) if kind == "workspace" else None
    return Limit.objects.filter(user=user, workspace=workspace).first() or Limit(user=user, workspace=workspace)


def _plain(value: float | None) -> float | None:
    """Makes a form show 8, and not 8.0."""
    return int(value) if value is not None and value == int(value) else value
