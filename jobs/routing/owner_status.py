"""Whether a job's owner could launch it today. It is SQL, so that a pass reads it within its other queries."""

from enum import StrEnum


class OwnerStatus(StrEnum):
    ADMIN = "admin"
    MEMBER = "member"
    OUTSIDER = "outsider"  # Of a private workspace.
    VIEWER = "viewer"
    DEACTIVATED = "deactivated"
    DELETED = "deleted"


def status_of(owner_id: str, workspace_id: str) -> str:
    """The expression for an OwnerStatus. The arguments are columns, with their table's name."""
    return f"""(SELECT CASE WHEN person.removed_at IS NOT NULL THEN 'deleted' WHEN NOT is_active THEN 'deactivated'
        WHEN role IN ('admin', 'viewer') THEN role
        WHEN private AND NOT EXISTS (SELECT 1 FROM users_workspace_members
            WHERE user_id = person.id AND workspace_id = place.id) THEN 'outsider' ELSE 'member' END
        FROM users_user person, users_workspace place WHERE person.id = {owner_id} AND place.id = {workspace_id})"""


def status_for_job(job_id: str) -> str:
    return f"(SELECT {status_of('owned.owner_id', 'owned.workspace_id')} FROM jobs_job owned WHERE owned.id = {job_id})"
