"""Runs the admin policy: a function or plugin, named by SKYWEB_ADMIN_POLICY, that may change or refuse a task file.

It is in `users` because both `jobs` and `pools` call it. Plugins import `Request` and `Refusal` from here.
"""

import logging
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, Literal

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from skyweb.base import plugins
from skyweb.base.db.json_values import from_json, to_json
from skyweb.base.errors import Forbidden
from skyweb.base.wording import listed
from skyweb.spec import limits
from skyweb.spec.text import VARIABLE_NAME, unfit_for_exec
from skyweb.spec.values import Spec, TaskSpec
from users.access import Caller

Action = Literal["launch", "retry", "pool"]
logger = logging.getLogger(__name__)

# Spec fields that the admin policy may not change. Secrets, uploads and the number of jobs are worked out from them
# before the policy runs, and job lists show the names.
FIXED = {"kind", "name", "workspace", "array.sweep", "secrets", "workdir", "local_mounts"}


@dataclass(frozen=True)
class Request:
    """The argument that the admin policy is called with. It never contains a secret's value."""

    action: Action
    user: str
    role: str
    workspace: str
    pool: str | None
    num_jobs: int
    spec: Spec


class Refusal(Exception):
    """A policy raises this to refuse a request. The message is shown to the user."""


def review(
    caller: Caller, action: Action, spec: Spec, workspace: str, pool: str | None, num_jobs: int = 0
) -> tuple[Spec, list[str]]:
    """Runs the admin policy, and returns the resulting spec, with a warning if the policy changed it.

    If the policy crashes, the request is refused, so that a broken policy lets nothing through. Call this outside any
    `writing()` transaction, or a slow policy would block every other write.
    """
    try:
        if (policy := load()) is None:
            return spec, []
        request = Request(action, caller.user.username, caller.user.role, workspace, pool, num_jobs, deepcopy(spec))
        result = policy(request)
        reviewed = _validate(request.spec if result is None else result)
        changed = _changed_fields(spec, reviewed)
    except Refusal as refusal:
        raise Forbidden(f"Refused by the admin policy: {refusal}") from None
    except (Exception, SystemExit):
        logger.exception("The admin policy %s failed", settings.ADMIN_POLICY)
        raise Forbidden(
            "The admin policy failed, so nothing was made. Tell an admin; the server's log says why."
        ) from None
    return reviewed, [f"The admin policy changed {listed(changed)}."] if changed else []


def load() -> Callable[[Request], object] | None:
    """Returns the policy, or None if none is configured."""
    if not (name := settings.ADMIN_POLICY):
        return None
    module, _, attribute = name.replace(":", ".").rpartition(".")
    if not module:
        try:
            return plugins.load("policy", name.lower())
        except plugins.PluginError as error:
            raise ImproperlyConfigured(f"SKYWEB_ADMIN_POLICY is {name!r}, not MODULE.FUNCTION. {error}") from None
    try:
        policy = getattr(import_module(module), attribute)
    except (Exception, SystemExit) as error:
        problem = f"it cannot be imported ({type(error).__name__}: {error})"
    else:
        if callable(policy):
            return policy
        problem = "it cannot be called"
    raise ImproperlyConfigured(
        f"SKYWEB_ADMIN_POLICY is {name!r}, but {problem}."
        " Set it to MODULE.FUNCTION, with the module installed or its folder on PYTHONPATH."
    )


def check_setting(**options: Any) -> list[checks.CheckMessage]:
    """A Django system check that the policy can be loaded."""
    try:
        load()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="users.E001")]
    return []


def _validate(result: object) -> Spec:
    """Validates the spec that a policy returned. The parser never sees it, so a bad value would reach the scheduler."""
    if not isinstance(result, Spec):
        raise TypeError(f"A policy returns a Spec or None, not {type(result).__name__}.")
    spec = from_json(Spec, to_json(result))
    spec_rules = {
        "priority": abs(spec.priority) <= limits.MAX_NUMBER,
        "array": _positive(spec.array.max_parallel, spec.array.max_failures),
        "pool": (spec.kind == "pool") == bool(spec.pool)
        and (not spec.pool or 0 <= spec.pool.min_workers <= spec.pool.max_workers <= limits.MAX_WORKERS),
    }
    for rules in (spec_rules, *map(_task_rules, spec.tasks)):
        if wrong := [name for name, is_valid in rules.items() if not is_valid]:
            raise ValueError(f"The policy gave an impossible value for {listed(wrong)}.")
    return spec


def _task_rules(task: TaskSpec) -> dict[str, bool]:
    counts = [one.accelerator.count for one in task.resources if one.accelerator]
    amounts = [*counts, *(amount for one in task.resources for amount in (one.cpus, one.memory))]
    return {
        "num_nodes": 1 <= task.num_nodes <= limits.MAX_NODES,
        "resources": bool(task.resources) and _positive(*(amount or None for amount in amounts)),
        "time_limit": _positive(task.time_limit),
        "labels": all(len(text) <= limits.MAX_LABEL_LENGTH for label in task.labels.items() for text in label),
        "envs": all(re.fullmatch(VARIABLE_NAME, one[0]) and not unfit_for_exec(*one) for one in task.envs.items()),
    }


def _positive(*amounts: float | None) -> bool:
    return all(amount is None or 0 < amount < float("inf") for amount in amounts)


def _changed_fields(before: Spec, after: Spec) -> list[str]:
    if len(after.tasks) != len(before.tasks):
        raise ValueError("A policy may not add or remove tasks.")
    changed = _differences(before, after) - {"tasks", "array"}
    changed |= {f"array.{name}" for name in _differences(before.array, after.array)}
    changed = changed.union(*map(_differences, before.tasks, after.tasks))
    if changed & FIXED:
        raise ValueError(f"A policy may not change {listed(sorted(changed & FIXED))}.")
    return sorted(changed)


def _differences(before: Any, after: Any) -> set[str]:
    return {field.name for field in fields(before) if getattr(before, field.name) != getattr(after, field.name)}
