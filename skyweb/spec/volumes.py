"""Reads a task's `volumes`, and the volume files that `skyweb volumes create` takes."""

import posixpath
from typing import Any

from skyweb.spec import keys, quantities, validators
from skyweb.spec.mounts import read_destination, substitute
from skyweb.spec.problems import Problems, quote
from skyweb.spec.values import SpecError, VolumeMount
from skyweb.spec.variables import Variables
from skyweb.spec.yaml_tree import Loader, Node, read_source

_TEXT_KEYS = ("name", "type", "workspace", "pool", "worker", "infra")
_FILE = validators.table(
    dict.fromkeys(_TEXT_KEYS, validators.scalar(str.strip))
    | {"path": keys.PATH, "size": validators.scalar(quantities.parse_disk), "use_existing": validators.BOOLEAN}
    | {"labels": keys.LABELS, "config": validators.mapping(keys.TEXT, validators.scalar(str))}
)


def read_volume_file(source: bytes, file: str, flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the body of the API request that creates the volume. `flags` override the file's keys."""
    loader, problems = Loader(read_source(source, file), file), Problems()
    documents = loader.documents() or [Node({}, file=file)]
    for extra in (*documents[1:], *(second for _, second in loader.repeats)):
        problems.error(extra, "a volume's file has one document, with each key once")
    given = Node({key: Node.of(value, "") for key, value in flags.items()})
    volume = _FILE.check(documents[0], problems).updated(_FILE.check(given, problems).entries)
    if not volume.get("name"):
        problems.error(volume, "a volume needs a name")
    if problems.errors:
        raise SpecError(*problems.errors)
    return {key: value for key, value in volume.plain().items() if value is not None}


def read_volumes(volumes: Node, taken: list[str], variables: Variables, problems: Problems) -> tuple[VolumeMount, ...]:
    """Reads a task's `volumes`. `taken` lists the paths of its other mounts, which a volume must not hide."""
    found: list[VolumeMount] = []
    for written, node in volumes.entries.items():
        destination = read_destination(
            substitute(written, node, variables, problems).rstrip("/") or "/", node, problems
        )
        name, sub_path = (
            substitute(part.value, part, variables, problems) if isinstance(part.value, str) else ""
            for part in (node if isinstance(node.value, str) else node["name"], node["sub_path"])
        )
        if node.get("host_path"):
            problems.error(node["host_path"], "name a volume instead; an admin makes one with `skyweb volumes create`")
        elif not name and not node.get("size"):
            problems.error(node, "needs a volume's name, or a `size` for one that ends with the attempt")
        elif not name:
            problems.warn(node, "is an empty folder on the worker's disk that ends with the attempt; it has no size")
        if sub_path.startswith("/") or ".." in sub_path.split("/"):
            problems.error(node["sub_path"], "must be a relative path inside the volume")
        for other in (*taken, *(volume.destination for volume in found)):
            if f"{other}/".startswith(f"{destination}/"):
                problems.error(node, f"would hide {quote(other)}, where something else is mounted; move one")
        found.append(VolumeMount(destination, name.strip(), sub_path and posixpath.normpath(sub_path)))
    return tuple(found)
