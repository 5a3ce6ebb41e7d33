"""Resolves the references to stored secrets in a task file."""

import re

from cryptography.fernet import InvalidToken
from django.db.models import Q

from skyweb.base.errors import Conflict, Refused
from skyweb.spec.limits import MAX_ENVIRONMENT_BYTES
from skyweb.spec.text import VARIABLE_NAME
from skyweb.spec.values import Parsed, Spec
from users.access import Caller, visible_secrets
from users.encryption import seal, unseal
from users.models import Secret, Workspace

REFERENCE = re.compile(rf"(?:({'|'.join(Secret.Scope.values)})\.)?({VARIABLE_NAME})")
MAX_NAME = 255


def seal_secrets(caller: Caller, workspace: Workspace, parsed: Parsed) -> str:
    """Returns the values of a task file's secrets, as a sealed list of one {name: value} for each task, or "" if none.

    Stored secrets are looked up now, at launch, so that a missing one is reported before the job waits in the queue.
    """
    found = stored_secrets(caller, workspace, parsed.spec)
    stored = {reference: _value_of(secret) for reference, secret in found.items()}
    values = []
    for task, given in zip(parsed.spec.tasks, parsed.secret_values, strict=True):
        values.append(given | {name: stored[reference] for name, reference in task.secrets.items() if reference})
        size = sum(len(f"{name}={value}\0".encode()) for name, value in (task.envs | values[-1]).items())
        if size > MAX_ENVIRONMENT_BYTES:
            raise Refused(
                f"With its stored secrets, {task.name} has over {MAX_ENVIRONMENT_BYTES:,} bytes of variables."
            )
    return seal(values) if any(values) else ""


def split_reference(reference: str) -> tuple[str | None, str]:
    """Splits `global.NAME` into its scope and name. The scope of a plain `NAME` is None."""
    if (match := REFERENCE.fullmatch(reference)) and len(match[2]) <= MAX_NAME:
        return match[1], match[2]
    # Do not quote the input: the user may have typed NAME=VALUE, and the message would reveal the value.
    raise Refused(
        f"A secret's name has up to {MAX_NAME} letters, digits and _, with no digit first."
        " It may follow `personal.`, `workspace.` or `global.`."
    )


def stored_secrets(caller: Caller, workspace: Workspace, spec: Spec) -> dict[str, Secret]:
    """Returns the stored secret for each reference in `spec`. Raises Refused if any is missing."""
    if not (references := {reference for task in spec.tasks for reference in task.secrets.values() if reference}):
        return {}
    wanted = {reference: split_reference(reference) for reference in sorted(references)}
    usable = visible_secrets(caller).filter(Q(workspace=None) | Q(workspace=workspace))
    named = usable.filter(name__in={name for _, name in wanted.values()})
    candidates = {(secret.scope, secret.name): secret for secret in named}
    resolved, missing = {}, []
    for reference, (scope, name) in wanted.items():
        scopes = [scope] if scope else Secret.Scope.values
        if found := next((candidates[each, name] for each in scopes if (each, name) in candidates), None):
            resolved[reference] = found
        else:
            missing.append(_missing_message(caller, workspace, scope, name))
    if missing:
        raise Refused("\n".join(missing[:20]))
    return resolved


def _value_of(secret: Secret) -> str:
    try:
        return unseal(secret.sealed_value)
    except InvalidToken:
        raise Conflict(
            f"The stored secret {secret} cannot be decrypted. Store it again, or have an admin restore the key."
        ) from None


def _missing_message(caller: Caller, workspace: Workspace, scope: str | None, name: str) -> str:
    problem = f"secrets.{name} has no value, and no {f'{scope} ' if scope else ''}secret of that name is stored"
    if caller.job_workspace_id is not None:
        return f"{problem} that a job's token may use. It cannot use personal secrets. Pass --secret {name}."
    target = {"workspace": f"{name} --workspace {workspace}", "global": f"global.{name}"}.get(scope or "", name)
    return f"{problem}. Pass --secret {name}=VALUE, or store it with `skyweb secrets set {target}`."
