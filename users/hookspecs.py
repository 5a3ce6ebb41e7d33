"""What `users` needs from the apps that refer to its rows. jobs/hooks.py and pools/hooks.py implement these hooks."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from skyweb.base.hooks import Hook
from users.access import Caller
from users.models import User, Workspace


class JobIdentity(NamedTuple):
    """What authenticating a job token needs: the job's owner and workspace, and the time that the token signs."""

    owner_id: int
    workspace_id: int
    submitted_at: datetime


# Implemented by `jobs`.


@Hook
def job_identity(job_id: int) -> JobIdentity | None:
    """None if the job does not exist, has ended, or belongs to a user who is not active."""
    raise NotImplementedError


@Hook
def unfinished_job_ids(owner: User) -> list[int]:
    """The ids of the user's jobs that have not ended, in order."""
    raise NotImplementedError


@Hook
def count_jobs(workspace: Workspace) -> int:
    """Counts the workspace's jobs, including those that have ended."""
    raise NotImplementedError


@Hook
def schedule_labels(workspace: Workspace) -> list[str]:
    """A label for each of the workspace's schedules, for use in an error message."""
    raise NotImplementedError


@Hook
def schedules_using(
    viewer: Caller, kind: str, name: str, workspace: Workspace | None, outside: bool = False
) -> list[str]:
    """Sentences that say what deleting something would do to schedules. Those that `viewer` may not see are counted.

    `kind` is "volume", "storage", "destination", "secret" or "pool". A secret's `name` has its scope, as in
    `global.TOKEN`, and a personal secret is the viewer's. `workspace` is the one that the thing belongs to, if any.
    With `outside`, they are about the schedules of other workspaces, which lose it when it is limited to that one.
    """
    raise NotImplementedError


# Implemented by `pools`.


@Hook
def infra_by_pool(workspace: Workspace) -> dict[str, str]:
    """Maps the name of each of the workspace's pools, except removed ones, to its infra ("" if joined by hand)."""
    raise NotImplementedError


@Hook
def volume_names(workspace: Workspace) -> list[str]:
    """The names of the workspace's volumes that have not been deleted."""
    raise NotImplementedError


@Hook
def move_pools(source: Workspace, target: Workspace) -> None:
    """Moves the rows of all of a workspace's pools, including removed pools, to another workspace."""
    raise NotImplementedError


@Hook
def revoke_join_tokens(parent_token_ids: Collection[int]) -> None:
    """Revokes the join tokens that were created with any of these API tokens. Pass at most 10,000 ids at once."""
    raise NotImplementedError


@Hook
def revoke_unentitled_join_tokens() -> None:
    """Revokes each join token whose creator is no longer allowed to create it.

    Call this after any change that can reduce a user's permissions, such as a new role or leaving a workspace.
    """
    raise NotImplementedError
