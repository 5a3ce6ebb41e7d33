"""The pages that list, show and create schedules, and the buttons that pause and delete them."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST, require_safe

from jobs.models import Schedule
from jobs.schedules import actions
from jobs.schedules.api import schedule_detail, schedules_out
from jobs.views.launch import LaunchForm
from skyweb.base.web import file_editor
from skyweb.base.web.pages import redirect_back
from users.access import caller_of


class ScheduleForm(LaunchForm):
    cron = forms.CharField(max_length=255, initial="0 2 * * *", help_text="Minute, hour, day, month, day of week.")
    time_zone = forms.CharField(max_length=255, initial="UTC", help_text="Such as Europe/Berlin.")
    overlap = forms.ChoiceField(label="If the previous run has not ended", choices=Schedule.Overlap)
    missed = forms.ChoiceField(label="After the scheduler was down", choices=Schedule.Missed)

    def timing(self) -> actions.Timing:
        return actions.Timing(*(self.cleaned_data[name] for name in ("cron", "time_zone", "overlap", "missed")))


@require_safe
def show_all(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    found = list(actions.visible_schedules(caller))
    replies = zip(found, schedules_out(found), strict=True)
    rows = [{**reply, "may_change": caller.may_change(one.owner_id)} for one, reply in replies]
    return render(request, "jobs/schedules/list.html", {"schedules": rows})


@require_safe
def show(request: HttpRequest, schedule_id: int) -> HttpResponse:
    schedule = actions.get_schedule(caller := caller_of(request), schedule_id)
    reply = {**schedule_detail(schedule), "may_change": caller.may_change(schedule.owner_id)}
    return render(request, "jobs/schedules/schedule.html", {"schedule": reply, "row": schedule})


def create(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    caller.require_member("make schedules")
    form = ScheduleForm(caller, None, request.POST if request.method == "POST" else None, {})

    def check() -> dict[str, Any]:
        schedule, submission = actions.draft_schedule(caller, form.launch(), form.timing())
        return {"schedule": schedule, "warnings": submission.warning_texts}

    def perform() -> HttpResponse:
        return redirect("schedule", actions.create_schedule(caller, form.launch(), form.timing())[0].id)

    return file_editor.respond(request, form, "jobs/schedules/new.html", {}, check, perform)


@require_POST
def set_paused(request: HttpRequest, schedule_id: int, paused: bool) -> HttpResponse:
    schedule = actions.set_paused(caller_of(request), schedule_id, paused)
    messages.success(request, f"{'Paused' if paused else 'Resumed'} {schedule}.")
    return redirect_back(request, "schedules")


@require_POST
def delete(request: HttpRequest, schedule_id: int) -> HttpResponse:
    actions.delete_schedule(caller_of(request), schedule_id)
    messages.success(request, f"Deleted schedule {schedule_id}.")
    return redirect("schedules")
