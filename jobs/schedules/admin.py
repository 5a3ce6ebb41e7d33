"""Schedules in Django admin. The encrypted `sealed_launch` is not shown."""

from django.contrib import admin

from jobs.models import Schedule, ScheduledRun
from jobs.schedules import actions
from skyweb.base.web.admin import RecordAdmin, RecordInline
from users.web.action_admin import row_action


class RunInline(RecordInline):
    model = ScheduledRun
    ordering = ["-due_at"]


@admin.register(Schedule)
class ScheduleAdmin(RecordAdmin):
    list_display = ["id", "name", "owner", "workspace", "cron", "time_zone", "next_at"]
    list_filter = ["workspace", "owner"]
    search_fields = ["name"]
    exclude = ["sealed_launch"]
    inlines = [RunInline]
    actions = [
        row_action("pause", lambda caller, row: actions.set_paused(caller, row.id, True)),
        row_action("resume", lambda caller, row: actions.set_paused(caller, row.id, False)),
        row_action("delete", lambda caller, row: actions.delete_schedule(caller, row.id)),
    ]
