"""Django's lists, search and filters, over the same forms and actions as the dashboard. Nothing saves a row itself."""

import django.contrib.auth.admin  # noqa: F401  It registers Group, which is taken out below.
from django.contrib import admin
from django.contrib.auth.models import Group

from skyweb.base.web.admin import RecordAdmin
from users.accounts import admin as accounts_admin  # noqa: F401
from users.models import AuditEntry
from users.secrets import admin as secrets_admin  # noqa: F401
from users.tokens import admin as tokens_admin  # noqa: F401
from users.workspaces import admin as workspaces_admin  # noqa: F401

admin.site.unregister(Group)  # The role is the only permission.


@admin.register(AuditEntry)
class AuditEntryAdmin(RecordAdmin):
    list_display = ["at", "actor", "action", "detail"]
    list_filter = ["at", "action"]
    search_fields = ["=actor", "^action", "detail"]
    ordering = ["-id"]
    sortable_by = ()
