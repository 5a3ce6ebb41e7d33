"""Puts secret values back into a task or pool file that was shown redacted and then edited, to save retyping them."""

from collections.abc import Iterator

import yaml
from cryptography.fernet import InvalidToken

from skyweb.base.errors import Conflict
from skyweb.spec import REDACTED, Spec
from skyweb.spec.parser import has_header
from skyweb.spec.yaml_tree import Loader, Node, read_source
from users.encryption import unseal


def restore_secrets(edited: str, shown: str, spec: Spec, sealed: str, file: str) -> tuple[str, dict[str, str]]:
    """Returns `edited` with each REDACTED replaced by its value, and the original's secrets that came from `--secret`.

    The original is the task or pool file before the edit: `shown` is its redacted text, `spec` its spec, and `sealed`
    its encrypted secrets. Line numbers are preserved, so that errors point at the right line.
    """
    given = given_secrets(spec, sealed)
    if not any(given):
        return edited, {}
    text = read_source(edited, file)
    tasks, stages = _tasks(text, file), {task.name: stage for stage, task in enumerate(spec.tasks)}
    restored = {}
    for position, task in enumerate(tasks):
        stage = stages.get(task["name"].text, min(position, len(given) - 1))
        for name, node in task["secrets"].entries.items():
            if node.value == REDACTED and node.span and name in given[stage]:
                restored[node.span] = given[stage][name]
    for (start, end), value in sorted(restored.items(), reverse=True):
        anchor, _, rest = text[start:end].rpartition(REDACTED)
        text = text[:start] + anchor.rstrip("'\"") + _quoted(value) + rest.lstrip("'\"") + text[end:]
    named_in_file = {*_with_values(tasks), *_with_values(_tasks(shown, file))}
    return text, {name: value for own in given for name, value in own.items() if name not in named_in_file}


def given_secrets(spec: Spec, sealed: str) -> tuple[dict[str, str], ...]:
    """Returns, for each task, the values that its file or `--secret` gave.

    Stored secrets are left out. They are looked up again for each launch and retry.
    """
    try:
        values = unseal(sealed) if sealed else [{}] * len(spec.tasks)
    except InvalidToken:
        raise Conflict("The original's secrets cannot be decrypted. Restore encryption.key in SKYWEB_HOME.") from None
    return tuple(
        {name: value for name, value in own.items() if task.secrets.get(name) is None}
        for task, own in zip(spec.tasks, values, strict=True)
    )


def _tasks(text: str, file: str) -> list[Node]:
    documents = Loader(text, file).documents()
    return documents[has_header(documents) :]


def _with_values(tasks: list[Node]) -> Iterator[str]:
    return (name for task in tasks for name, node in task["secrets"].entries.items() if node.value is not None)


def _quoted(value: str) -> str:
    return yaml.safe_dump(value, default_style='"', width=float("inf")).rstrip()
