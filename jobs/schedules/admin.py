"""Schedules and their runs in Django admin. The encrypted `sealed_launch` is not shown."""

from django.contrib import admin

from jobs.models import Schedule, ScheduledRun
from jobs.schedules import actions, forms, views
from skyweb.base.web.admin import RecordAdmin
from users.web.action_admin import ActionAdmin, row_action


@admin.register(Schedule)
class ScheduleAdmin(ActionAdmin):
    list_display = ["id", "name", "owner", "workspace", "cron", "time_zone", "next_at", "refusal"]
    list_filter = ["workspace"]
    search_fields = ["name", "owner__username"]
    change_forms = [forms.EditSchedule]
    actions = [
        row_action("pause", lambda caller, row: actions.set_paused(caller, row.id, True)),
        row_action("resume", lambda caller, row: actions.set_paused(caller, row.id, False)),
        row_action("delete", lambda caller, row: actions.delete_schedule(caller, row.id), ask=views.ask_to_delete),
    ]


@admin.register(ScheduledRun)
class ScheduledRunAdmin(RecordAdmin):
    list_display = ["id", "schedule", "due_at", "outcome", "target", "message"]
    list_select_related = ["schedule"]
    list_filter = ["outcome"]
    search_fields = ["schedule__name"]
