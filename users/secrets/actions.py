"""Stores and deletes secrets. A plain `NAME` means a personal secret, unless a scope prefix or a workspace is given."""

from django.utils import timezone

from skyweb.base.database import writing
from skyweb.base.errors import Forbidden, NotFound, Refused
from skyweb.spec.text import unfit_for_exec
from users import audit
from users.access import Caller, get_workspace, may_change_secret, visible_secrets
from users.encryption import seal
from users.models import DEFAULT_WORKSPACE, Secret
from users.secrets.references import split_reference

Scope = Secret.Scope


def set_secret(caller: Caller, reference: str, value: str, workspace: str | None = None) -> Secret:
    """Creates or replaces a secret. Jobs that were already submitted keep the old value."""
    caller.require_own_credentials("change secrets")
    caller.require_member("store secrets")
    with writing(wake=None):
        secret = _stored_or_new(caller, reference, workspace)
        # Everyone sees a workspace that is not private, so check membership too. Otherwise an outsider could store a
        # value that the workspace's jobs would use.
        if secret.workspace and not caller.is_admin and not secret.workspace.members.contains(caller.user):
            raise Forbidden(
                f"Only its members may store secrets in workspace {secret.workspace}. Ask an admin to add you."
            )
        _require_may_change(caller, secret)
        if problem := unfit_for_exec(secret.name, value) if value else "it is empty; give one":
            raise Refused(f"value: {problem}.")
        secret.sealed_value, secret.updated_at = seal(value), timezone.now()
        secret.save()
        audit.record(caller, "secret.set", describe(secret))
    return secret


def delete_secret(caller: Caller, reference: str, workspace: str | None = None) -> None:
    with writing(wake=None):
        secret = secret_to_change(caller, reference, workspace)
        secret.delete()
        audit.record(caller, "secret.delete", describe(secret))


def secret_to_change(caller: Caller, reference: str, workspace: str | None) -> Secret:
    caller.require_own_credentials("change secrets")
    secret = _stored_or_new(caller, reference, workspace)
    if secret.pk is None:
        raise NotFound(f"There is no secret {describe(secret)}. `skyweb secrets` lists them.")
    _require_may_change(caller, secret)
    return secret


def _stored_or_new(caller: Caller, reference: str, workspace: str | None) -> Secret:
    scope, name = split_reference(reference.strip())
    scope = scope or (Scope.WORKSPACE if workspace else Scope.PERSONAL)
    if workspace and scope != Scope.WORKSPACE:
        raise Refused(f"A {scope} secret has no workspace. Leave out the workspace or the prefix.")
    target = get_workspace(caller, workspace or DEFAULT_WORKSPACE) if scope == Scope.WORKSPACE else None
    stored = visible_secrets(caller).filter(name=name, scope=scope, workspace=target).first()
    return stored or Secret(name=name, scope=scope, workspace=target, owner=caller.user)


def _require_may_change(caller: Caller, secret: Secret) -> None:
    if not may_change_secret(caller, secret):
        who = "an admin" if secret.scope == Scope.GLOBAL else "the member who stored it, or an admin,"
        raise Forbidden(f"Only {who} may change {describe(secret)}.")


def describe(secret: Secret) -> str:
    return f"{secret} in {secret.workspace}" if secret.workspace else str(secret)
