"""The page of volumes and named storage."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from jobs.models import Storage
from jobs.storage import actions
from jobs.storage.api.volumes import visible_out
from pools.models import Volume
from pools.volumes import actions as volume_actions
from skyweb.spec.limits import MAX_PATH_LENGTH
from users.access import caller_of
from users.models import Role
from users.web.action_forms import NO_AUTOCORRECT, ActionForm


def _optional(help_text: str, max_length: int = 255) -> forms.CharField:
    return forms.CharField(
        required=False, max_length=max_length, help_text=help_text, widget=forms.TextInput(NO_AUTOCORRECT)
    )


class NewVolume(ActionForm):
    key, title, button = "volume", "Create a volume", "Create volume"
    name = forms.CharField(max_length=255, widget=forms.TextInput(NO_AUTOCORRECT))
    pool = _optional("Leave it empty for the default pool.")
    worker = _optional(
        "The worker that stores the volume. Leave it empty for a pool with one worker, or a shared path."
    )
    path = _optional("An existing folder. Leave it empty to create a new one.", MAX_PATH_LENGTH)
    workspace = _optional("Leave it empty for the pool's workspace.")

    def perform(self, **values: Any) -> str:
        return f"Created volume {volume_actions.create_volume(self.caller, volume_actions.NewVolume(**values))}."


def show(request: HttpRequest) -> HttpResponse:
    caller, form = caller_of(request), NewVolume(request)
    if request.method == "POST":
        caller.require_member("create volumes")
    if form.submit():
        return redirect(request.path)
    context = {
        "forms": [] if caller.user.role == Role.VIEWER else [form],
        "volumes": visible_out(caller, Volume),
        "storage": visible_out(caller, Storage),
    }
    return render(request, "jobs/storage/volumes.html", context)


@require_POST
def delete(request: HttpRequest, kind: str, name: str) -> HttpResponse:
    caller = caller_of(request)
    row = actions.get(caller, Volume if kind == "volumes" else Storage, name, request.POST.get("workspace"))
    messages.success(request, actions.delete(caller, row, purge="purge" in request.POST))
    return redirect("volumes")
