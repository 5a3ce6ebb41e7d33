"""Keeps a schedule or a retry from following a name to another member's volume or stored secret.

Either may be deleted and made again, so what is held is whose it was. A pool is held by its id.
"""

from jobs.models import Submission
from pools.volumes.rules import named_in
from skyweb.base.errors import Conflict
from users.access import Caller
from users.models import User
from users.secrets import stored_secrets

Owners = dict[str, int]  # By what is named, as in `volume data`.


def owners_now(submission: Submission, with_secrets: bool = False) -> Owners:
    spec, workspace = submission.spec, submission.workspace
    owners = {f"volume {one}": one.owner_id for task in spec.tasks for one in named_in(task, workspace.id)}
    secrets = stored_secrets(Caller(submission.owner), workspace, spec) if with_secrets else {}
    return owners | {f"secret {reference}": one.owner_id for reference, one in secrets.items()}


def require_same_volume_owners(original: Submission, again: Submission) -> None:
    if now := owners_now(again):
        used = original.uses.exclude(volume=None).values_list("volume__name", "volume__owner")
        require_same_owners({f"volume {name}": owner_id for name, owner_id in used}, now, again.owner)


def require_same_owners(before: Owners, now: Owners, user: User) -> None:
    """What has become the user's own, or an admin's, is taken."""
    for named, owner_id in now.items():
        if owner_id not in (before.get(named, owner_id), user.id):
            owner = User.objects.get(id=owner_id)
            if not Caller(owner).is_admin:
                raise Conflict(
                    f"The {named} now belongs to {owner}, and is not the one that this was made for."
                    " To use it, launch or schedule the file anew."
                )
