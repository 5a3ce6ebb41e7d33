"""From the client's rewrite of a task file back to a file that a person would write, and that is safe to keep."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any
from urllib.parse import unquote

import yaml

from skyweb.spec import SpecError
from skyweb.spec.text import read_text
from skyweb.spec.values import UNVERIFIED, Problem
from skyweb.spec.yaml_tree import Loader, Node

FILE = "task.yaml"
# `_user_specified_yaml` repeats the whole file, with the secrets in it that flags have replaced.
BOOKKEEPING = ("_user_specified_yaml", "_metadata", "file_mounts_mapping")
# The address may hold a password. A job gets an address and a token of its own.
ADDRESS = "SKYPILOT_API_SERVER_ENDPOINT"
GIT_VARIABLES = ("GIT_URL", "GIT_BRANCH", "GIT_TAG", "GIT_COMMIT_HASH")  # Added for a git workdir.
ADDED_DEFAULTS = {"num_nodes": 1, "disk_size": 256, "strategy": "EAGER_NEXT_REGION"}
SHORTEST_SOUGHT = 4
SUBSTITUTED = ("workdir", "file_mounts", "volumes")


@dataclass(frozen=True)
class Restored:
    yaml: str
    paths: dict[str, str]  # A local path as the file has it -> its place in the upload.
    git_commit: str


def restore(sent: str, credential: str) -> Restored:
    """Whatever is not as the client would send it is passed on unchanged, for the parser to refuse."""
    documents = [node.plain() for node in Loader(read_text(sent, FILE), FILE).documents()]
    paths, commit = dict[str, str](), ""
    for task in (document for document in documents if isinstance(document, dict)):
        paths |= {written: str(place) for written, place in _mapping(task, "file_mounts_mapping").items()}
        if not _mapping(task, "workdir"):  # For a git workdir it gives the ref, and the worker records the commit.
            commit = commit or str(_mapping(task, "_metadata").get("git_commit") or "")
        _refuse_secrets_in_paths(task)
        _restore_variables(task, credential)
        _restore_resources(task)
        _restore_numbers(task)
        if "pool" in _mapping(task, "service"):
            task["pool"] = task.pop("service")["pool"]
        _tidy(task, *BOOKKEEPING)
    if len(documents) == 2 and isinstance(documents[1], dict) and list(_as_mapping(documents[0])) in ([], ["name"]):
        header, task = documents
        documents = [_as_mapping(header) | task | _as_mapping(header)]
    elif documents and documents[0] == {}:
        del documents[0]
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
    return Restored(text, paths, commit + UNVERIFIED if re.fullmatch("[0-9a-zA-Z-]{1,64}", commit) else "")


def without_places(message: str) -> str:
    """Lines and columns are those of the rewrite, which the user has never seen."""
    return re.sub(rf"(?m)^{re.escape(FILE)}(:[0-9]+)*: ", "", message)


def holds(text: str, credential: str) -> bool:
    """In the server's address, a password is percent-encoded."""
    return len(credential) >= SHORTEST_SOUGHT and (credential in text or credential in unquote(text))


def _refuse_secrets_in_paths(task: dict[str, Any]) -> None:
    """The client has put the value in place of `$NAME`, so the parser's own refusal cannot see it."""
    text, secrets = task.get("_user_specified_yaml"), _mapping(task, "secrets")
    if not (secrets and isinstance(text, str)):
        return
    try:
        originals = [_as_mapping(node.plain()) for node in Loader(text, FILE).documents()]
    except SpecError:  # The client takes some YAML that we would not.
        originals = [dict.fromkeys(SUBSTITUTED, text)]
    for original, key in product(originals, SUBSTITUTED):
        for name in secrets.keys() & re.findall(r"\$\{?(\w+)", str(original.get(key))):
            # --env-file sends each variable as an env too, and those may name paths.
            is_secret = name in _mapping(original, "secrets") or name not in _mapping(task, "envs")
            if is_secret and str(secrets[name]) in str(task.get(key)):
                raise SpecError(
                    Problem(f"${name} is a secret, and paths are stored readable; use a plain env", field=key)
                )


def _restore_variables(task: dict[str, Any], credential: str) -> None:
    envs, secrets = _mapping(task, "envs"), _mapping(task, "secrets")
    written = f"{task.get('_user_specified_yaml')} {task.get('setup')} {task.get('run')}"
    unused = [name for name in GIT_VARIABLES if _mapping(task, "workdir") and name not in written]
    added = [ADDRESS] * (task.get("api_server_access") is not False)
    for name in (*added, *unused, *secrets):  # --env-file sends each variable as both.
        envs.pop(name, None)
    copies = {name: value for name, value in envs.items() if holds(str(value), credential)}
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
        _tidy(_mapping(choice, "job_recovery"))
        image = _mapping(choice, "image_id")
        if len(image) == 1 and image.keys() & {"null", *str(choice.get("infra")).split("/")[1:2]}:
            [choice["image_id"]] = image.values()
        _tidy(choice, *(key for key in choice if key.startswith("_")))  # One holds a copy of the registry's password.
    if isinstance(resources.get("any_of"), list):
        resources["any_of"].sort(key=repr)  # It comes from a set, and a pool would get a new version for each order.


def _restore_numbers(task: dict[str, Any]) -> None:
    """The client respells `3.10` as `3.1`. Only the SDK's `Task.from_yaml` sends the user's own text beside that."""
    if not isinstance(text := task.get("_user_specified_yaml"), str):
        return
    with suppress(SpecError):
        for typed in Loader(text, FILE).documents()[:1]:
            _as_typed(_mapping(task, "envs"), typed["envs"])
            _as_typed(_mapping(task, "secrets"), typed["secrets"])
            _as_typed(
                _mapping(_mapping(_mapping(task, "config"), "skyweb"), "sweep"), typed["config"]["skyweb"]["sweep"]
            )


def _as_typed(sent: Any, typed: Node) -> Any:
    if isinstance(sent, dict):
        sent |= {name: _as_typed(sent[name], node) for name, node in typed.entries.items() if name in sent}
    elif isinstance(sent, list) and len(sent) == len(typed.items):
        return list(map(_as_typed, sent, typed.items))
    elif typed.is_number and str(sent) == str(typed.value):
        is_the_clients_dump = typed.text == yaml.safe_dump(typed.value).split()[0]
        return sent if is_the_clients_dump else typed.text
    return sent


def _tidy(mapping: dict[str, Any], *unwanted: str) -> None:
    for key, value in list(mapping.items()):
        if key in unwanted or (value in (None, {}, []) and key != "pool") or value == ADDED_DEFAULTS.get(key, ...):
            del mapping[key]


def _mapping(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return _as_mapping(parent.get(key))


def _as_mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        odd_breaks = re.search("[\x85\u2028\u2029]", value)
        return super().represent_scalar(tag, value, '"' if odd_breaks else "|" if "\n" in value else style)
