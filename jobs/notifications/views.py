"""The page that lists, sets, tests and deletes notification destinations."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from jobs.notifications import actions
from jobs.notifications.api import destination_out
from users.access import caller_of, visible_workspaces
from users.web.action_forms import NO_AUTOCORRECT, ActionForm

SECRET_INPUT = forms.PasswordInput({"autocomplete": "new-password"})


class SetDestination(ActionForm):
    key, title, button = "destination", "Set a destination", "Set"
    name = forms.CharField(
        widget=forms.TextInput(NO_AUTOCORRECT), help_text="An existing destination with this name is replaced."
    )
    url = forms.CharField(
        label="URL", widget=SECRET_INPUT, help_text="A webhook or Apprise URL. It is never shown again."
    )
    secret = forms.CharField(
        label="Signing secret", required=False, widget=SECRET_INPUT, help_text="Only for a webhook."
    )

    def prepare(self) -> None:
        names = visible_workspaces(self.caller).order_by("name").values_list("name", "name")
        self.fields["workspace"] = forms.ChoiceField(required=False, choices=[("", "Every workspace"), *names])

    def perform(self, **values: Any) -> str:
        return f"Set the destination {actions.set_destination(self.caller, **values)}."


def show_all(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    if request.method == "POST":
        caller.require_admin("set destinations")
    page_forms = [SetDestination(request)] if caller.is_admin else []
    if any(form.submit() for form in page_forms):
        return redirect(request.path)
    rows = [destination_out(caller, one) for one in actions.visible_destinations(caller)]
    return render(request, "jobs/notifications/destinations.html", {"destinations": rows, "forms": page_forms})


@require_POST
def send_test(request: HttpRequest, name: str) -> HttpResponse:
    actions.send_test(caller_of(request), name)
    messages.success(request, f"Sending a test to {name}.")
    return redirect("destinations")


@require_POST
def delete(request: HttpRequest, name: str) -> HttpResponse:
    actions.delete_destination(caller_of(request), name)
    messages.success(request, f"Deleted the destination {name}.")
    return redirect("destinations")
