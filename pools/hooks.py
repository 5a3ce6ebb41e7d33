"""Implements the hooks that users/hookspecs.py declares for pools, volumes and join tokens."""

from collections.abc import Collection

from django.db.models import F, Q
from django.utils import timezone

from pools.models import JoinToken, Pool, Volume
from users import hookspecs
from users.models import Role, Workspace


@hookspecs.infra_by_pool.implement
def infra_by_pool(workspace: Workspace) -> dict[str, str]:
    return dict(Pool.objects.filter(workspace=workspace, removed_at=None).values_list("name", "infra"))


@hookspecs.volume_names.implement
def volume_names(workspace: Workspace) -> list[str]:
    return list(Volume.objects.filter(workspace=workspace, removed_at=None).values_list("name", flat=True))


@hookspecs.move_pools.implement
def move_pools(source: Workspace, target: Workspace) -> None:
    Pool.objects.filter(workspace=source).update(workspace=target)


@hookspecs.revoke_join_tokens.implement
def revoke_join_tokens(parent_token_ids: Collection[int]) -> None:
    JoinToken.objects.filter(parent__in=parent_token_ids, revoked_at=None).update(revoked_at=timezone.now())


@hookspecs.revoke_unentitled_join_tokens.implement
def revoke_unentitled_join_tokens() -> None:
    sees_pool = Q(pool__workspace__private=False) | Q(pool__workspace__members=F("created_by"))
    owns_pool = Q(sees_pool, created_by__role=Role.USER, pool__owner=F("created_by"))
    entitled = JoinToken.objects.filter(Q(created_by__role=Role.ADMIN) | owns_pool, created_by__is_active=True)
    made_by_users = JoinToken.objects.filter(created_by__isnull=False, revoked_at=None)
    made_by_users.exclude(id__in=entitled.values("id")).update(revoked_at=timezone.now())
