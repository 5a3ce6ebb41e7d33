"""The pages that list, show, create and edit schedules, and the buttons that pause and delete them."""

from typing import Any

from django.contrib import messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST, require_safe

from jobs.models import Schedule
from jobs.schedules import actions
from jobs.schedules.api import schedule_detail, schedules_out
from jobs.schedules.forms import EditSchedule, NewSchedule, describe_flags
from jobs.views.actions import idempotency_key
from skyweb.base.web import file_editor
from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.web.pages import redirect_back
from skyweb.base.web.paging import page_of
from users.access import Caller, caller_of
from users.models import fold


@require_safe
def show_all(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    found = actions.visible_schedules(caller)
    if search := request.GET.get("search", "").strip():
        found = found.filter(Q(name__icontains=search) | Q(owner__folded_name__contains=fold(search)))
    page = page_of(request, found)
    replies = zip(page, schedules_out(list(page)), strict=True)
    rows = [{**reply, "may_change": caller.may_change(one.owner_id)} for one, reply in replies]
    return render(request, "jobs/schedules/list.html", {"schedules": rows, "page": page, "search": search})


@require_safe
def show(request: HttpRequest, schedule_id: int) -> HttpResponse:
    schedule = actions.get_schedule(caller := caller_of(request), schedule_id)
    detail = schedule_detail(schedule)
    context = {
        "schedule": {**detail, "may_change": caller.may_change(schedule.owner_id)},
        "row": schedule,
        "flags": describe_flags(detail["overrides"], detail["secret_names"]).values(),
    }
    return render(request, "jobs/schedules/schedule.html", context)


def create(request: HttpRequest) -> HttpResponse:
    caller_of(request).require_member("make schedules")
    form = NewSchedule(request)

    def check() -> dict[str, Any]:
        schedule, warnings = form.create(dry_run=True)
        return {"checked": schedule, "warnings": warnings}

    def perform() -> HttpResponse:
        return redirect("schedule", form.create(idempotency_key(request))[0].id)

    return file_editor.respond(request, form, "jobs/schedules/form.html", {}, check, perform)


def edit(request: HttpRequest, schedule_id: int) -> HttpResponse:
    form = EditSchedule(request, actions.get_to_change(caller_of(request), schedule_id))

    def check() -> dict[str, Any]:
        edits = {name: form.cleaned_data[name] for name in form.edited_fields()}
        schedule, warnings = form.update(edits, dry_run=True)
        return {"checked": schedule, "warnings": warnings} if edits else {}

    def perform() -> HttpResponse:
        messages.success(request, form.perform())
        return redirect("schedule", schedule_id)

    return file_editor.respond(request, form, "jobs/schedules/form.html", {"original": form.subject}, check, perform)


@require_POST
def set_paused(request: HttpRequest, schedule_id: int, paused: bool) -> HttpResponse:
    schedule = actions.set_paused(caller_of(request), schedule_id, paused)
    messages.success(request, f"{'Paused' if paused else 'Resumed'} {schedule}.")
    return redirect_back(request, "schedules")


@require_POST
def delete(request: HttpRequest, schedule_id: int) -> HttpResponse:
    caller = caller_of(request)
    confirm(request, ask_to_delete(caller, actions.get_to_change(caller, schedule_id)))
    actions.delete_schedule(caller, schedule_id)
    messages.success(request, f"Deleted schedule {schedule_id}.")
    return redirect("schedules")


def ask_to_delete(caller: Caller, schedule: Schedule) -> Question:
    return Question(f"Delete {schedule}, of {schedule.owner}?", "Delete", actions.deletion_losses(schedule))
