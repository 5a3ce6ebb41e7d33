"""`envs`, `secrets` and sweeps."""

import re
from dataclasses import dataclass, field
from itertools import chain

from skyweb.spec.containers import REGISTRY_VARIABLES
from skyweb.spec.limits import MAX_ENVIRONMENT_BYTES
from skyweb.spec.overrides import Flags
from skyweb.spec.problems import Report
from skyweb.spec.redaction import Secrets
from skyweb.spec.text import unfit_for_exec, unfit_text
from skyweb.spec.values import REDACTED
from skyweb.spec.yaml_tree import Node

CREDENTIAL = re.compile(r"(?i)(?:^|_)(?:TOKEN|PASSWORD|PASSWD|SECRET|APIKEY|KEY)$")


@dataclass
class Variables:
    swept: set[str]
    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str | None] = field(default_factory=dict)  # As in TaskSpec.
    secret_values: dict[str, str] = field(default_factory=dict, repr=False)
    mount_paths: dict[str, Node] = field(default_factory=dict)  # Of the secrets that are files as well.


def read_variables(task: Node, flags: Flags, sweep: dict[str, Node], known: Secrets, report: Report) -> Variables:
    found = Variables(set(sweep))
    _read_references(task, found, report)
    for name, node in (task["secrets"].entries | flags.secrets).items():
        if node.value is None:
            _refer(found, name)
        elif name.startswith("secrets:"):
            report.error(node, "refers to a stored secret, so it takes no value; remove the value or the prefix")
        else:
            found.secrets[name], found.secret_values[name] = None, _value(name, node, report)
            if node.value == REDACTED:
                report.warn(node, "this is the placeholder for a hidden value; pass the real one with --secret")
    for name, node in (task["envs"].entries | flags.envs).items():
        if node.value is None:
            if name not in sweep and name not in found.secrets and not unfit_text(node.text):
                report.error(node, f"needs a value; write one, or pass --env {name}=VALUE")
        elif name not in sweep and known.copied_to(node):
            report.warn(node, "holds the value of a secret, so it is treated as one; move it to `secrets`")
            if name not in found.secrets:
                found.secrets[name], found.secret_values[name] = None, _value(name, node, report)
        elif name not in sweep:
            found.envs[name] = _value(name, node, report)
            if node.value and CREDENTIAL.search(name):
                report.warn(node, "looks like a credential, and envs are stored readable; use `secrets` or --secret")
    for name, node in sweep.items():
        if name in found.secrets:
            report.error(node, "is also a secret, and a sweep's values are shown; rename one of them")
    if 0 < len(missing := set(REGISTRY_VARIABLES) - {*found.envs, *found.secrets}) < len(REGISTRY_VARIABLES):
        report.error(task["envs"], f"a private registry also needs {' and '.join(sorted(missing))}; add it")
    size = sum(len(f"{name}={value}\0".encode()) for name, value in (found.envs | found.secret_values).items())
    if size > MAX_ENVIRONMENT_BYTES:
        report.error(task["envs"], f"envs and secrets come to over {MAX_ENVIRONMENT_BYTES:,} bytes; use files")
    return found


def sweep_values(name: str, node: Node, report: Report) -> tuple[str, ...]:
    listed = chain.from_iterable(node.value) if isinstance(node.value, tuple) else node.plain() or ()
    values = tuple(value for value in listed if value is not None)
    if reason := unfit_for_exec(name, max(values, key=lambda value: len(value.encode()), default="")):
        report.error(node, reason)
    return values


def _read_references(task: Node, found: Variables, report: Report) -> None:
    for node in (*task["secrets"].items, *task["managed_secrets"].items):
        if isinstance(node.value, str):
            _refer(found, node.value)
        for name, options in node.entries.items():
            _refer(found, name)
            if options.get("mount_path"):
                found.mount_paths[name.rpartition(".")[2]] = options["mount_path"]


def _refer(found: Variables, written: str) -> None:
    reference = written.removeprefix("secrets:")
    found.secrets[reference.rpartition(".")[2]] = reference


def _value(name: str, node: Node, report: Report) -> str:
    if reason := unfit_for_exec(name, node.value):
        report.error(node, reason)
    return str(node.value)
