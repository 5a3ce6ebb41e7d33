"""Volumes and named storage in Django admin."""

from functools import partial

from django.contrib import admin

from jobs.models import Storage
from jobs.storage import actions as storage_actions
from jobs.storage.views import ask_to_delete
from pools.models import Volume
from skyweb.base.web.admin import RecordAdmin
from users.web.action_admin import row_action


@admin.register(Volume, Storage)
class VolumeOrStorageAdmin(RecordAdmin):
    list_display = ["name", "workspace", "owner", "created_at", "removed_at", "cleanup_job", "problem"]
    exclude = ["error"]
    readonly_fields = ["problem"]
    list_select_related = ["workspace", "owner"]
    list_filter = ["workspace", ("removed_at", admin.EmptyFieldListFilter)]
    search_fields = ["name"]
    actions = [
        row_action("delete", storage_actions.delete, "Delete, with the data that skyweb created", ask_to_delete),
        row_action(
            "purge",
            partial(storage_actions.delete, purge=True),
            "Purge: forget, and leave the data",
            partial(ask_to_delete, purge=True),
        ),
    ]

    @admin.display(description="Why it was not deleted")
    def problem(self, item: storage_actions.VolumeOrStorage) -> str:
        return item.error
