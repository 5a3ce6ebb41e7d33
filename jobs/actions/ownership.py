"""Stops a schedule or a retry from using a volume or stored secret whose name another member has taken over.

A volume or secret can be deleted, and someone else can then create another with the same name. So the original owner is
recorded, and compared with the current owner at launch. Pools need no such check, because they are referred to by id.
"""

from jobs.models import Submission
from pools.volumes.rules import named_in
from skyweb.base.errors import Conflict
from users.access import Caller
from users.models import User
from users.secrets.references import stored_secrets

Owners = dict[str, int]  # Maps "volume NAME" or "secret NAME" to the user id of its owner.


def owners_now(submission: Submission, with_secrets: bool = False) -> Owners:
    """Returns the current owner of each volume, and optionally each stored secret, that the submission names."""
    spec, workspace = submission.spec, submission.workspace
    owners = {f"volume {item}": item.owner_id for task in spec.tasks for item in named_in(task, workspace.id)}
    secrets = stored_secrets(Caller(submission.owner), workspace, spec) if with_secrets else {}
    return owners | {f"secret {reference}": item.owner_id for reference, item in secrets.items()}


def require_same_volume_owners(original: Submission, copy: Submission) -> None:
    if current := owners_now(copy):
        used = original.uses.exclude(volume=None).values_list("volume__name", "volume__owner")
        require_same_owners({f"volume {name}": owner_id for name, owner_id in used}, current, copy.owner)


def require_same_secret_owners(original: Submission, copy: Submission) -> None:
    """Raises Conflict if another member has stored a secret, since `original`, under a name that it uses."""
    used = {reference for task in original.spec.tasks for reference in task.secrets.values()}
    for reference, secret in stored_secrets(Caller(copy.owner), copy.workspace, copy.spec).items():
        if reference in used and secret.created_at and secret.created_at > original.created_at:
            name = f"secret {reference}"
            require_same_owners({name: copy.owner_id}, {name: secret.owner_id}, copy.owner)


def require_same_owners(before: Owners, current: Owners, user: User) -> None:
    """Raises Conflict if a volume or secret has changed owner since `before`, unless to `user` or an admin."""
    for named, owner_id in current.items():
        if owner_id not in (before.get(named, owner_id), user.id):
            owner = User.objects.get(id=owner_id)
            if not Caller(owner).is_admin:
                raise Conflict(
                    f"The {named} now belongs to {owner}, who did not own it when this was first submitted."
                    " To use it anyway, launch or schedule the file again."
                )
