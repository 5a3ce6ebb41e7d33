"""Destinations and notifications in Django admin. The encrypted `sealed_address` is not shown."""

from django.contrib import admin

from jobs.models import Destination, Notification
from jobs.notifications import actions, forms, views
from skyweb.base.web.admin import RecordAdmin
from users.web.action_admin import ActionAdmin, row_action


@admin.register(Destination)
class DestinationAdmin(ActionAdmin):
    list_display = ["name", "kind", "workspace"]
    add_forms, change_forms = [forms.AddDestination], [forms.EditDestination]
    actions = [
        row_action("send_a_test", lambda caller, row: actions.send_test(caller, row.name)),
        row_action("delete", lambda caller, row: actions.delete_destination(caller, row.name), ask=views.ask_to_delete),
    ]


@admin.register(Notification)
class NotificationAdmin(RecordAdmin):
    list_display = ["id", "created_at", "destination", "occasion", "job_id", "tries", "due_at", "delivered_at", "error"]
    list_select_related = ["destination"]
    list_filter = ["destination"]
