"""Outputs and their snapshots in Django admin."""

from django.contrib import admin
from django.urls import reverse
from django.utils.html import format_html

from jobs.models import Output, Snapshot, UnsavedOutput
from jobs.outputs import space
from jobs.outputs.views import ask_to_delete
from skyweb.base.web.admin import RecordAdmin
from users.access import Caller
from users.web.action_admin import row_action


def _delete_output(caller: Caller, row: Output) -> str:
    space.delete(caller, row.task.job)
    return f"Deleted the output of job {row.task.job_id}."


@admin.register(Output)
class OutputAdmin(RecordAdmin):
    list_display = ["task", "size", "error", "deleted_at"]
    list_select_related = ["task"]
    actions = [
        row_action(
            "delete_outputs",
            _delete_output,
            "Delete the whole output of these tasks' jobs",
            lambda caller, row: ask_to_delete(caller, row.task.job),
        )
    ]


def _discard(caller: Caller, row: UnsavedOutput) -> str:
    space.delete(caller, row.job)
    return f"Deleted the output of job {row.job_id}."


@admin.register(UnsavedOutput)
class UnsavedOutputAdmin(RecordAdmin):
    list_display = ["job", "worker", "size", "why", "since", "worker_kept_until", "hourly_cost", "outcome"]
    list_select_related = ["job", "worker"]
    list_filter = [("outcome", admin.EmptyFieldListFilter), "rented"]
    actions = [
        row_action(
            "discard",
            _discard,
            "Delete the whole output of these jobs",
            lambda caller, row: ask_to_delete(caller, row.job),
        )
    ]


@admin.register(Snapshot)
class SnapshotAdmin(RecordAdmin):
    list_display = ["id", "download", "task", "attempt", "kind", "created_at", "files", "size"]
    list_select_related = ["task"]
    list_filter = ["kind"]

    def download(self, snapshot: Snapshot) -> str:
        route = reverse("api:download_outputs", args=[snapshot.task.job_id])
        return format_html('<a href="{}?snapshot={}">Download</a>', route, snapshot.id)
