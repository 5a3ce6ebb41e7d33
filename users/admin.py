"""The audit log in Django admin. Also imports each subpackage's `admin`, which Django would not find by itself."""

import django.contrib.auth.admin  # noqa: F401  Registers Group now, so that it can be unregistered below.
from django.contrib import admin
from django.contrib.auth.models import Group

from skyweb.base.web.admin import RecordAdmin
from users.accounts import admin as accounts_admin  # noqa: F401
from users.models import AuditEntry
from users.secrets import admin as secrets_admin  # noqa: F401
from users.tokens import admin as tokens_admin  # noqa: F401
from users.workspaces import admin as workspaces_admin  # noqa: F401

admin.site.unregister(Group)  # Permissions come only from `User.role`, so groups would have no effect.


@admin.register(AuditEntry)
class AuditEntryAdmin(RecordAdmin):
    list_display = ["at", "actor", "action", "detail"]
    list_filter = ["at", "action"]
    search_fields = ["=actor", "^action", "detail"]
    ordering = ["-id"]
    sortable_by = ()
