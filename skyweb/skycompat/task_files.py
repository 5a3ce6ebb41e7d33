"""Undoes the `sky` client's rewriting of a task file, so that the stored file is readable and holds no credentials."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from urllib.parse import unquote

import yaml

from skyweb.spec import SpecError
from skyweb.spec.mounts import SECRET_IN_PATH
from skyweb.spec.text import read_text
from skyweb.spec.values import UNVERIFIED, Problem
from skyweb.spec.yaml_tree import Loader, Node

FILE = "task.yaml"
# Keys that the client adds to each task. They are dropped: `_user_specified_yaml` is the original text, with secrets.
CLIENT_KEYS = ("_user_specified_yaml", "_metadata", "file_mounts_mapping")
# The client adds this variable with the server's URL, which may contain a password. It is dropped, because skyweb sets
# the variable for each job itself.
ENDPOINT_VARIABLE = "SKYPILOT_API_SERVER_ENDPOINT"
GIT_VARIABLES = ("GIT_URL", "GIT_BRANCH", "GIT_TAG", "GIT_COMMIT_HASH")  # The client adds these for a git workdir.
ADDED_DEFAULTS = {"num_nodes": 1, "disk_size": 256, "strategy": "EAGER_NEXT_REGION"}
MIN_CREDENTIAL_LENGTH = 4  # A shorter password is not searched for, because it would match unrelated text.
PATH_KEYS = ("workdir", "file_mounts", "volumes")


@dataclass(frozen=True)
class Restored:
    yaml: str
    # A path on the client's machine, as written in the task file -> its path in the uploaded zip.
    paths: dict[str, str]
    git_commit: str


def restore(sent: str, credential: str) -> Restored:
    """Returns the task file without what the `sky` client added. Malformed parts are left for the parser to reject."""
    documents = [node.plain() for node in Loader(read_text(sent, FILE), FILE).documents()]
    paths, commit = dict[str, str](), ""
    for task in (document for document in documents if isinstance(document, dict)):
        paths |= {written: str(zip_path) for written, zip_path in _mapping(task, "file_mounts_mapping").items()}
        # Skip a git workdir: its `git_commit` is only a ref, and the worker records the commit that it checks out.
        if not _mapping(task, "workdir"):
            commit = commit or str(_mapping(task, "_metadata").get("git_commit") or "")
        _refuse_secrets_in_paths(task)
        _restore_variables(task, credential)
        _restore_resources(task)
        _restore_numbers(task)
        if "pool" in _mapping(task, "service"):
            task["pool"] = task.pop("service")["pool"]
        _drop_keys(task, *CLIENT_KEYS)
    if len(documents) == 2 and isinstance(documents[1], dict) and list(_as_mapping(documents[0])) in ([], ["name"]):
        header, task = documents
        documents = [_as_mapping(header) | task | _as_mapping(header)]
    elif documents and documents[0] == {}:
        del documents[0]
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
    return Restored(text, paths, commit + UNVERIFIED if re.fullmatch("[0-9a-zA-Z-]{1,64}", commit) else "")


def without_positions(*problems: Problem) -> str:
    """Formats problems without line numbers, which refer to the rewritten task file that the user has never seen."""
    return "\n".join(str(replace(problem, file="", line=None, column=None)) for problem in problems)


def contains_credential(text: str, credential: str) -> bool:
    """Whether `text` holds the token or password, plain or percent-encoded as it is in the server's URL."""
    return len(credential) >= MIN_CREDENTIAL_LENGTH and (credential in text or credential in unquote(text))


def _refuse_secrets_in_paths(task: dict[str, Any]) -> None:
    """Refuses a task that uses a secret's `$NAME` in its workdir, mounts or volumes, which are stored unencrypted.

    The parser has the same rule, but cannot see a breach here, because the `sky` client has already replaced `$NAME`
    with the value.
    """
    text, secrets = task.get("_user_specified_yaml"), _mapping(task, "secrets")
    if not (secrets and isinstance(text, str)):
        return
    try:
        originals = [_as_mapping(node.plain()) for node in Loader(text, FILE).documents()]
    # The client accepts some YAML that Loader rejects. Then look for `$NAME` in the whole text, not just the paths.
    except SpecError:
        originals = [dict.fromkeys(PATH_KEYS, text)]
    for original, key in product(originals, PATH_KEYS):
        for name in secrets.keys() & re.findall(r"\$\{?(\w+)", str(original.get(key))):
            # --env-file sends each variable as both an env and a secret. Such variables are allowed in paths.
            is_secret = name in _mapping(original, "secrets") or name not in _mapping(task, "envs")
            if is_secret and str(secrets[name]) in str(task.get(key)):
                raise SpecError(Problem(SECRET_IN_PATH.format(name=name), field=key))


def _restore_variables(task: dict[str, Any], credential: str) -> None:
    """Drops the `envs` that the client added, and moves to `secrets` any that hold the caller's token or password."""
    envs, secrets = _mapping(task, "envs"), _mapping(task, "secrets")
    written = f"{task.get('_user_specified_yaml')} {task.get('setup')} {task.get('run')}"
    unused = [name for name in GIT_VARIABLES if _mapping(task, "workdir") and name not in written]
    added = [ENDPOINT_VARIABLE] * (task.get("api_server_access") is not False)
    for name in (*added, *unused, *secrets):  # --env-file sends each variable as both an env and a secret.
        envs.pop(name, None)
    copies = {name: value for name, value in envs.items() if contains_credential(str(value), credential)}
    references = task.get("secrets") if isinstance(task.get("secrets"), list) else []
    if copies:
        task["envs"] = {name: value for name, value in envs.items() if name not in copies}
        task["secrets"] = dict.fromkeys(map(str, references or ())) | secrets | copies
    if isinstance(stored := task.get("managed_secrets"), list):
        task["managed_secrets"] = [one.removeprefix("secrets:") if isinstance(one, str) else one for one in stored]


def _restore_resources(task: dict[str, Any]) -> None:
    resources = _mapping(task, "resources")
    listed = resources.get("any_of") or resources.get("ordered")
    for choice in map(_as_mapping, [resources, *listed] if isinstance(listed, list) else [resources]):
        if config := _mapping(choice, "_cluster_config_overrides"):
            task["config"] = config | _mapping(task, "config")
        _drop_keys(_mapping(choice, "job_recovery"))
        image = _mapping(choice, "image_id")
        if len(image) == 1 and image.keys() & {"null", *str(choice.get("infra")).split("/")[1:2]}:
            [choice["image_id"]] = image.values()
        # Drop the client's internal keys, which start with `_`. One of them holds the container registry's password.
        _drop_keys(choice, *(key for key in choice if key.startswith("_")))
    if isinstance(resources.get("any_of"), list):
        # The client sends `any_of` in random order. Sort it, or applying an unchanged pool file would add a version.
        resources["any_of"].sort(key=repr)


def _restore_numbers(task: dict[str, Any]) -> None:
    """Restores the spelling of numbers in `envs`, `secrets` and sweeps, where the client turns `3.10` into `3.1`.

    This needs the user's original text, which the client sends only for a task loaded by its SDK's `Task.from_yaml`.
    """
    if not isinstance(text := task.get("_user_specified_yaml"), str):
        return
    with suppress(SpecError):
        for original in Loader(text, FILE).documents()[:1]:
            _with_original_spelling(_mapping(task, "envs"), original["envs"])
            _with_original_spelling(_mapping(task, "secrets"), original["secrets"])
            _with_original_spelling(
                _mapping(_mapping(_mapping(task, "config"), "skyweb"), "sweep"), original["config"]["skyweb"]["sweep"]
            )


def _with_original_spelling(sent: Any, original: Node) -> Any:
    if isinstance(sent, dict):
        sent |= {
            name: _with_original_spelling(sent[name], node) for name, node in original.entries.items() if name in sent
        }
    elif isinstance(sent, list) and len(sent) == len(original.items):
        return list(map(_with_original_spelling, sent, original.items))
    elif original.is_number and str(sent) == str(original.value):
        is_the_clients_dump = original.text == yaml.safe_dump(original.value).split()[0]
        return sent if is_the_clients_dump else original.text
    return sent


def _drop_keys(mapping: dict[str, Any], *unwanted: str) -> None:
    """Deletes the `unwanted` keys, empty values, and the defaults that the client filled in."""
    for key, value in list(mapping.items()):
        if key in unwanted or (value in (None, {}, []) and key != "pool") or value == ADDED_DEFAULTS.get(key, ...):
            del mapping[key]


def _mapping(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return _as_mapping(parent.get(key))


def _as_mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


class _Dumper(yaml.SafeDumper):
    """Writes multi-line text as a YAML `|` block, but quotes text with Unicode line breaks, which a block alters."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        odd_breaks = re.search("[\x85\u2028\u2029]", value)
        return super().represent_scalar(tag, value, '"' if odd_breaks else "|" if "\n" in value else style)
