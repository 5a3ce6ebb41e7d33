"""Schedules and notifications in Django admin. Sealed columns are left out."""

from django.contrib import admin

from jobs.models import Destination, Notification, Schedule, ScheduledRun
from jobs.notifications import actions as notifications_actions
from jobs.schedules import actions as schedules_actions
from skyweb.base.web.admin import RecordAdmin, RecordInline
from users.admin import row_action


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
        row_action("pause", lambda caller, row: schedules_actions.set_paused(caller, row.id, True)),
        row_action("resume", lambda caller, row: schedules_actions.set_paused(caller, row.id, False)),
        row_action("delete", lambda caller, row: schedules_actions.delete_schedule(caller, row.id)),
    ]


@admin.register(Destination)
class DestinationAdmin(RecordAdmin):
    list_display = ["name", "kind", "workspace"]
    exclude = ["sealed_address"]
    actions = [
        row_action("send_a_test", lambda caller, row: notifications_actions.send_test(caller, row.name)),
        row_action("delete", lambda caller, row: notifications_actions.delete_destination(caller, row.name)),
    ]


@admin.register(Notification)
class NotificationAdmin(RecordAdmin):
    list_display = ["id", "created_at", "destination", "occasion", "job_id", "tries", "due_at", "delivered_at", "error"]
    list_select_related = ["destination"]
    list_filter = ["destination"]
