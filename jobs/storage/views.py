"""The page of volumes and named storage."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from jobs.models import Storage
from jobs.storage import actions, losses
from jobs.storage.api.volumes import visible_out
from pools.models import Volume
from pools.removal.losses import of_replaced_machines
from pools.volumes import actions as volume_actions
from skyweb.base.errors import Refused
from skyweb.base.web.confirmation import Question, confirm
from skyweb.spec.limits import MAX_PATH_LENGTH
from users.access import Caller, caller_of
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
        volume = volume_actions.create_volume(self.caller, volume_actions.NewVolume(**values))
        for warning in of_replaced_machines(volume):
            messages.warning(self.request, warning)
        return f"Created volume {volume}."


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
    actions.require_may_delete(caller, row)
    confirm(request, ask_to_delete(caller, row, purge := "purge" in request.POST))
    messages.success(request, actions.delete(caller, row, purge))
    return redirect("volumes")


def ask_to_delete(caller: Caller, item: actions.VolumeOrStorage, purge: bool = False) -> Question:
    verb = "Purge" if purge else "Delete"
    title = f"{verb} {type(item).__name__.lower()} {item} of workspace {item.workspace}?"
    try:
        actions.require_may_delete(caller, item)
    except Refused as refusal:  # In the admin, the other selected rows can still be deleted.
        return Question(title, verb, [f"It will be skipped. {refusal}"])
    return Question(title, verb, losses.of_deletion(caller, item, purge))
