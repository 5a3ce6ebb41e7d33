"""How task files refer to stored secrets."""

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
    """Settles every secret of a file, before anything waits for a GPU. Gives one sealed mapping for each task."""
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
    """`global.NAME` gives the scope and the name; `NAME` has no scope."""
    if (match := REFERENCE.fullmatch(reference)) and len(match[2]) <= MAX_NAME:
        return match[1], match[2]
    # Not quoted: NAME=VALUE is a likely slip.
    raise Refused(
        f"A secret's name has up to {MAX_NAME} letters, digits and _, with no digit first."
        " It may follow `personal.`, `workspace.` or `global.`."
    )


def stored_secrets(caller: Caller, workspace: Workspace, spec: Spec) -> dict[str, Secret]:
    """What each of a file's references means now."""
    if not (references := {reference for task in spec.tasks for reference in task.secrets.values() if reference}):
        return {}
    wanted = {reference: split_reference(reference) for reference in sorted(references)}
    in_reach = visible_secrets(caller).filter(Q(workspace=None) | Q(workspace=workspace))
    named = in_reach.filter(name__in={name for _, name in wanted.values()})
    candidates = {(secret.scope, secret.name): secret for secret in named}
    meant, missing = {}, []
    for reference, (scope, name) in wanted.items():
        scopes = [scope] if scope else Secret.Scope.values
        if found := next((candidates[each, name] for each in scopes if (each, name) in candidates), None):
            meant[reference] = found
        else:
            missing.append(_how_to_supply(caller, workspace, scope, name))
    if missing:
        raise Refused("\n".join(missing[:20]))
    return meant


def _value_of(secret: Secret) -> str:
    try:
        return unseal(secret.sealed_value)
    except InvalidToken:
        raise Conflict(
            f"The stored secret {secret} cannot be decrypted. Store it again, or have an admin restore the key."
        ) from None


def _how_to_supply(caller: Caller, workspace: Workspace, scope: str | None, name: str) -> str:
    problem = f"secrets.{name} has no value, and no {f'{scope} ' if scope else ''}secret of that name is stored"
    if caller.job_workspace_id is not None:
        return f"{problem} within reach of a job's token, which gets no personal ones. Pass --secret {name}."
    target = {"workspace": f"{name} --workspace {workspace}", "global": f"global.{name}"}.get(scope or "", name)
    return f"{problem}. Pass --secret {name}=VALUE, or store it with `skyweb secrets set {target}`."
