"""The pages that list, add, edit, test and delete notification destinations."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from jobs.models import Destination
from jobs.notifications import actions
from jobs.notifications.api import destination_out
from jobs.notifications.forms import AddDestination, EditDestination
from skyweb.base.web.confirmation import Question, confirm
from users.access import Caller, caller_of


def show_all(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    if request.method == "POST":
        caller.require_admin("set destinations")
    page_forms = [AddDestination(request)] if caller.is_admin else []
    if any(form.submit() for form in page_forms):
        return redirect(request.path)
    rows = [destination_out(caller, one) for one in actions.visible_destinations(caller)]
    return render(request, "jobs/notifications/destinations.html", {"destinations": rows, "forms": page_forms})


def edit(request: HttpRequest, name: str) -> HttpResponse:
    form = EditDestination(request, actions.get_destination(caller_of(request), name))
    if form.submit():
        return redirect("destinations")
    return render(request, "jobs/notifications/destination.html", {"destination": form.subject, "forms": [form]})


@require_POST
def send_test(request: HttpRequest, name: str) -> HttpResponse:
    actions.send_test(caller_of(request), name)
    messages.success(request, f"Sending a test to {name}.")
    return redirect("destinations")


@require_POST
def delete(request: HttpRequest, name: str) -> HttpResponse:
    caller = caller_of(request)
    confirm(request, ask_to_delete(caller, actions.get_destination(caller, name)))
    actions.delete_destination(caller, name)
    messages.success(request, f"Deleted the destination {name}.")
    return redirect("destinations")


def ask_to_delete(caller: Caller, destination: Destination) -> Question:
    return Question(f"Delete the destination {destination}?", "Delete", actions.deletion_losses(caller, destination))
