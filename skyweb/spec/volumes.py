"""A task's `volumes`, and the file that describes one volume."""

import posixpath
from typing import Any

from skyweb.spec import keys, quantities, validators
from skyweb.spec.mounts import read_destination, substitute
from skyweb.spec.problems import Report, quote
from skyweb.spec.values import SpecError, VolumeMount
from skyweb.spec.variables import Variables
from skyweb.spec.yaml_tree import Loader, Node, read_source

_WORDS = ("name", "type", "workspace", "pool", "worker", "infra")
_FILE = validators.table(
    dict.fromkeys(_WORDS, validators.word(str.strip))
    | {"path": keys.PATH, "size": validators.word(quantities.parse_disk), "use_existing": validators.BOOLEAN}
    | {"labels": keys.LABELS, "config": validators.mapping(keys.TEXT, validators.word(str))}
)


def read_volume_file(source: bytes, file: str, flags: dict[str, Any]) -> dict[str, Any]:
    """The body of the request that creates the volume. Flags beat the file."""
    loader, report = Loader(read_source(source, file), file), Report()
    documents = loader.documents() or [Node({}, file=file)]
    for extra in (*documents[1:], *(second for _, second in loader.repeats)):
        report.error(extra, "a volume's file has one document, with each key once")
    given = Node({key: Node.of(value, "") for key, value in flags.items()})
    volume = _FILE.check(documents[0], report).updated(_FILE.check(given, report).entries)
    if not volume.get("name"):
        report.error(volume, "a volume needs a name")
    if report.errors:
        raise SpecError(*report.errors)
    return {key: value for key, value in volume.plain().items() if value is not None}


def read_volumes(volumes: Node, taken: list[str], variables: Variables, report: Report) -> tuple[VolumeMount, ...]:
    """`taken` has the destinations of the task's other mounts."""
    found: list[VolumeMount] = []
    for written, node in volumes.entries.items():
        destination = read_destination(substitute(written, node, variables, report).rstrip("/") or "/", node, report)
        name, sub_path = (
            substitute(part.value, part, variables, report) if isinstance(part.value, str) else ""
            for part in (node if isinstance(node.value, str) else node["name"], node["sub_path"])
        )
        if node.get("host_path"):
            report.error(node["host_path"], "name a volume instead; an admin makes one with `skyweb volumes create`")
        elif not name and not node.get("size"):
            report.error(node, "needs a volume's name, or a `size` for one that ends with the attempt")
        elif not name:
            report.warn(node, "is an empty folder on the worker's disk that ends with the attempt; it has no size")
        if sub_path.startswith("/") or ".." in sub_path.split("/"):
            report.error(node["sub_path"], "must be a relative path inside the volume")
        for other in (*taken, *(volume.destination for volume in found)):
            if f"{other}/".startswith(f"{destination}/"):
                report.error(node, f"would hide {quote(other)}, where something else is mounted; move one")
        found.append(VolumeMount(destination, name.strip(), sub_path and posixpath.normpath(sub_path)))
    return tuple(found)
