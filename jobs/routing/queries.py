"""Plain SQL that runs on every launch or scheduler pass: shapes, limits, and the status of a job's owner."""

from collections.abc import Collection
from typing import Any

from jobs.models import Shape
from jobs.planner.accounts import Payer
from jobs.routing.owner_status import OwnerStatus
from skyweb.base.db import sql

LimitKey = tuple[int | None, int | None]  # A Limit's (user id, workspace id).


def shape_with_digest(pool_id: int, digest: str) -> Shape | None:
    return next(iter(sql.select(Shape, "pool_id = %s AND digest = %s", pool_id, digest)), None)


def limits_and_owner_statuses(
    columns: Collection[str], payers: Collection[Payer]
) -> tuple[dict[LimitKey, dict[str, Any]], dict[Payer, OwnerStatus]]:
    """Returns those of the `columns` that each Limit has set, and the OwnerStatus of each payer.

    One statement reads both, so that checking the owners costs a pass no extra query. The last column is empty in a
    Limit's row, and holds the status in a payer's row.
    """
    statement = f"SELECT user_id, workspace_id, {', '.join(columns)}, '' FROM jobs_limit"
    if payers:
        pairs = ", ".join(f"({user:d}, {workspace:d})" for user, workspace in sorted(set(payers)))
        statement += f""" UNION ALL SELECT column1, column2, {"NULL, " * len(columns)}
            {_owner_status_sql("payer.column1", "payer.column2")} FROM (VALUES {pairs}) AS payer"""
    limits, statuses = {}, {}
    for user, workspace, *values, status in sql.values(statement):
        if status:
            statuses[user, workspace] = OwnerStatus(status)
        else:
            named = zip(columns, values, strict=True)
            limits[user, workspace] = {name: value for name, value in named if value is not None}
    return limits, statuses


def job_owner_status_sql(job_id_column: str) -> str:
    """Returns an SQL expression for the OwnerStatus of a job's owner, for use inside another query."""
    status = _owner_status_sql("owned.owner_id", "owned.workspace_id")
    return f"(SELECT {status} FROM jobs_job owned WHERE owned.id = {job_id_column})"


def _owner_status_sql(owner_id: str, workspace_id: str) -> str:
    """Returns an SQL expression for the OwnerStatus of a user in a workspace, given the columns with their ids.

    Qualify each column with its table, or it could match a column of this subquery's own tables.
    """
    return f"""(SELECT CASE WHEN person.removed_at IS NOT NULL THEN 'deleted' WHEN NOT is_active THEN 'deactivated'
        WHEN role IN ('admin', 'viewer') THEN role
        WHEN private AND NOT EXISTS (SELECT 1 FROM users_workspace_members
            WHERE user_id = person.id AND workspace_id = place.id) THEN 'outsider' ELSE 'member' END
        FROM users_user person, users_workspace place WHERE person.id = {owner_id} AND place.id = {workspace_id})"""
