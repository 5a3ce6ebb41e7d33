"""Volumes, named storage and outputs in Django admin."""

from functools import partial

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from jobs.models import Output, Storage
from jobs.storage import actions as storage_actions
from jobs.storage import outputs
from pools.models import Volume
from skyweb.base.web.admin import RecordAdmin
from users.access import Caller
from users.web.action_admin import row_action


@admin.register(Volume, Storage)
class VolumeOrStorageAdmin(RecordAdmin):
    list_display = ["name", "workspace", "owner", "created_at", "removed_at", "cleanup_job", "error"]
    list_select_related = ["workspace", "owner"]
    list_filter = ["workspace", ("removed_at", admin.EmptyFieldListFilter)]
    search_fields = ["name"]
    actions = [
        row_action("delete", storage_actions.delete, "Delete, with the data that skyweb created"),
        row_action("purge", partial(storage_actions.delete, purge=True), "Purge: forget, and leave the data"),
    ]


def _delete_output(caller: Caller, output: Output) -> str:
    outputs.delete(caller, output.task.job)
    return f"Deleted the output of job {output.task.job_id}."


@admin.register(Output)
class OutputAdmin(RecordAdmin):
    list_display = ["task", "attempt", "size", "saved_at", "error"]
    exclude = ["manifest"]
    actions = [row_action("delete_outputs", _delete_output, "Delete the whole output of these tasks' jobs")]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Output]:
        return super().get_queryset(request).select_related("task").defer("manifest")
