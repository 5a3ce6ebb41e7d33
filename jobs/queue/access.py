"""Decides which limits a caller may see."""

from django.db.models import Q, QuerySet

from jobs.models import Limit
from users.access import Caller, visible_users, visible_workspaces


def visible_limits(caller: Caller) -> QuerySet[Limit]:
    seen = (
        Q(user__in=visible_users(caller)) | Q(workspace__in=visible_workspaces(caller)) | Q(user=None, workspace=None)
    )
    return Limit.objects.filter(seen).select_related("user", "workspace").order_by("id")
