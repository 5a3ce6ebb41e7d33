"""Reads a task's `envs` and `secrets`, and the values of a sweep."""

import re
from dataclasses import dataclass, field
from itertools import chain

from skyweb.protocol import GPU_VARIABLES
from skyweb.spec.containers import REGISTRY_VARIABLES
from skyweb.spec.limits import MAX_ENVIRONMENT_BYTES
from skyweb.spec.overrides import Flags
from skyweb.spec.problems import Problems
from skyweb.spec.redaction import Redactor
from skyweb.spec.text import unfit_for_exec, unfit_text
from skyweb.spec.values import REDACTED
from skyweb.spec.yaml_tree import Node

CREDENTIAL = re.compile(r"(?i)(?:^|_)(?:TOKEN|PASSWORD|PASSWD|SECRET|APIKEY|KEY)$")
_HAS_SYSTEM_FOLDERS = re.compile(r"\$\{?PATH\b|(?:^|:)(?:/usr)?/bin/?(?::|$)")


@dataclass
class Variables:
    swept: set[str]
    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str | None] = field(default_factory=dict)  # See `TaskSpec.secrets`.
    secret_values: dict[str, str] = field(default_factory=dict, repr=False)
    mount_paths: dict[str, Node] = field(default_factory=dict)  # Secret's name -> its `mount_path`, if it has one.


def read_variables(
    task: Node, flags: Flags, sweep: dict[str, Node], redactor: Redactor, problems: Problems
) -> Variables:
    variables = Variables(set(sweep))
    _read_references(task, variables, problems)
    for name, node in (task["secrets"].entries | flags.secrets).items():
        if node.value is None:
            _add_reference(variables, name)
        elif name.startswith("secrets:"):
            problems.error(node, "refers to a stored secret, so it takes no value; remove the value or the prefix")
        else:
            variables.secrets[name], variables.secret_values[name] = None, _checked_value(name, node, problems)
            if node.value == REDACTED:
                problems.warn(node, "this is the placeholder for a hidden value; pass the real one with --secret")
    for name, node in (task["envs"].entries | flags.envs).items():
        if node.value is None:
            if name not in sweep and name not in variables.secrets and not unfit_text(node.text):
                problems.error(node, f"needs a value; write one, or pass --env {name}=VALUE")
        elif name not in sweep and redactor.contains_secret(node):
            problems.warn(node, "holds the value of a secret, so it is treated as one; move it to `secrets`")
            if name not in variables.secrets:
                variables.secrets[name], variables.secret_values[name] = None, _checked_value(name, node, problems)
        elif name not in sweep:
            variables.envs[name] = _checked_value(name, node, problems)
            if node.value and CREDENTIAL.search(name):
                problems.warn(node, "looks like a credential, and envs are stored readable; use `secrets` or --secret")
            if name == "PATH" and not _HAS_SYSTEM_FOLDERS.search(str(node.value)):
                problems.warn(node, "replaces the whole search path, so even `ls` may not be found; add :$PATH")
    for name, node in sweep.items():
        if name in variables.secrets:
            problems.error(node, "is also a secret, and a sweep's values are shown; rename one of them")
    for name, node in (task["envs"].entries | flags.envs | task["secrets"].entries | flags.secrets | sweep).items():
        if name in GPU_VARIABLES:
            problems.warn(node, "has no effect, since the scheduler chooses the GPUs; ask for them with `accelerators`")
    if 0 < len(missing := set(REGISTRY_VARIABLES) - {*variables.envs, *variables.secrets}) < len(REGISTRY_VARIABLES):
        problems.error(task["envs"], f"a private registry also needs {' and '.join(sorted(missing))}; add it")
    size = sum(len(f"{name}={value}\0".encode()) for name, value in (variables.envs | variables.secret_values).items())
    if size > MAX_ENVIRONMENT_BYTES:
        problems.error(task["envs"], f"envs and secrets come to over {MAX_ENVIRONMENT_BYTES:,} bytes; use files")
    return variables


def sweep_values(name: str, node: Node, problems: Problems) -> tuple[str, ...]:
    listed = chain.from_iterable(node.value) if isinstance(node.value, tuple) else node.plain() or ()
    values = tuple(value for value in listed if value is not None)
    if reason := unfit_for_exec(name, max(values, key=lambda value: len(value.encode()), default="")):
        problems.error(node, reason)
    return values


def _read_references(task: Node, variables: Variables, problems: Problems) -> None:
    for node in (*task["secrets"].items, *task["managed_secrets"].items):
        if isinstance(node.value, str):
            _add_reference(variables, node.value)
        for name, options in node.entries.items():
            _add_reference(variables, name)
            if options.get("mount_path"):
                variables.mount_paths[name.rpartition(".")[2]] = options["mount_path"]


def _add_reference(variables: Variables, written: str) -> None:
    reference = written.removeprefix("secrets:")
    variables.secrets[reference.rpartition(".")[2]] = reference


def _checked_value(name: str, node: Node, problems: Problems) -> str:
    if reason := unfit_for_exec(name, node.value):
        problems.error(node, reason)
    return str(node.value)
