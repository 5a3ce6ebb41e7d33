"""Reads a task's `resources`, and expands `any_of`, `ordered` and accelerator lists into alternatives."""

import re
from dataclasses import dataclass, replace

from skyweb.spec.containers import image_of
from skyweb.spec.limits import MAX_ALTERNATIVES, MAX_LABELS, MAX_NUMBER
from skyweb.spec.overrides import Flags
from skyweb.spec.problems import Problems
from skyweb.spec.quantities import parse_accelerator
from skyweb.spec.unsupported import PROVIDERS
from skyweb.spec.values import Accelerator, Recovery, Resources, SpecError
from skyweb.spec.yaml_tree import Node

INFRA_PARTS = ("cloud", "region", "zone")
EMPTY_RESOURCES_LENGTH = len(repr(Resources()))


@dataclass(frozen=True)
class ResourceSection:
    """A task's parsed `resources`."""

    alternatives: tuple[Resources, ...]
    ordered: bool
    recovery: Recovery
    labels: dict[str, str]
    # Each entry of `any_of` or `ordered`, merged with the other keys of `resources` and with the overrides. If the task
    # has neither list, there is one entry.
    choices: list[Node]


def read_resources(resources: Node, flags: Flags, problems: Problems) -> ResourceSection:
    if resources.get("any_of") and resources.get("ordered"):
        problems.error(resources["ordered"], "cannot be combined with any_of; keep one of them")
    entries = resources["ordered"].items or resources["any_of"].items
    outer = _resolve_synonyms(resources, problems)
    given = _resolve_synonyms(Node(flags.resources), problems)
    outer_list = len(outer["accelerators"].items) > 1
    if entries and (outer_list or (bool(outer.get("ordered")) and len(outer["accelerators"].entries) > 1)):
        problems.error(outer["accelerators"], "has no clear order beside any_of or ordered; give each entry its own")
    inner = [_resolve_synonyms(entry, problems) for entry in entries]
    for entry in inner:
        if max(len(entry["accelerators"].items), len(entry["accelerators"].entries)) > 1:
            problems.error(entry["accelerators"], "an entry takes one accelerator; make an entry for each")
    choices = [_overlay(_overlay(outer, entry), given) for entry in inner or [Node({})]]
    found: dict[str, Resources] = {}
    for choice in choices:
        if len(found) > MAX_ALTERNATIVES:
            break
        for each in _alternatives(choice, problems):
            found[key := repr(each)] = each
            problems.count_expansion(resources, len(key) - EMPTY_RESOURCES_LENGTH)
    if len(found) > MAX_ALTERNATIVES:
        problems.error(resources, f"makes over {MAX_ALTERNATIVES} alternatives; remove some")
    recoveries = [_recovery(choice["job_recovery"], flags) for choice in choices]
    for choice, recovery in zip(choices, recoveries, strict=True):
        if recovery != recoveries[0]:
            problems.error(
                choice["job_recovery"], "job_recovery differs between alternatives; set it once, beside them"
            )
    labels: dict[str, str] = {}
    for source in (outer, *inner):
        labels |= source["labels"].plain() or {}
    if len(labels) > MAX_LABELS:
        problems.error(resources, f"has over {MAX_LABELS} labels; remove some")
    ordered = bool(outer.get("ordered")) or len(choices[0]["accelerators"].items) > 1
    return ResourceSection(tuple(found.values()), ordered, recoveries[0], labels, choices)


def _resolve_synonyms(entry: Node, problems: Problems) -> Node:
    """Renames `gpus` to `accelerators`, and reports keys that conflict, such as `infra` with `cloud`."""
    if entry.get("gpus") and entry.get("accelerators"):
        problems.error(entry["gpus"], "is another name for accelerators; keep one of them")
    for key in INFRA_PARTS:
        if entry.get(key) and entry.get("infra"):
            problems.error(entry[key], "cannot be combined with infra; write infra as provider/region/zone")
    return entry.updated({"accelerators": entry["gpus"]}, without=("gpus",)) if entry.get("gpus") else entry


def _overlay(defaults: Node, entry: Node) -> Node:
    """Merges `entry` over `defaults`. A null in the entry, such as `image_id: null`, removes the default."""
    replaced = ("infra", *INFRA_PARTS) if "infra" in entry or ("cloud" in entry and "infra" in defaults) else ()
    return defaults.updated(entry.entries, without=replaced)


def _alternatives(choice: Node, problems: Problems) -> list[Resources]:
    problems.check_keys_support("resources", choice)
    memory, per_cpu = choice.get("memory", (None, False))
    if per_cpu:
        memory *= choice.get("cpus", 1)
        if memory > MAX_NUMBER:
            problems.error(choice["memory"], f"comes to over {MAX_NUMBER:,} GiB; ask for less")
    base = Resources(choice.get("cpus"), memory, None, choice.get("use_spot"), _image(choice), _infra(choice, problems))
    keys = ("instance_type", "max_hourly_cost", "disk_size", "disk_tier")
    ports = (str(node.value) for node in choice["ports"].items or [choice["ports"]] if node.value)
    base = replace(
        base,
        **{key: choice.get(key) for key in keys},
        ports=tuple(re.findall("[0-9-]+", ",".join(ports).replace(" ", ""))),
        memory_or_more=bool(memory) and (per_cpu or choice["memory"].text.strip().endswith("+")),
    )
    is_container = str(base.image_id).startswith("docker:") or image_of(base)
    if is_container and not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]*", image_of(base)):
        problems.check_support("bad image", choice["image_id"])
    return [replace(base, accelerator=each) for each in _accelerators(choice["accelerators"], problems)] or [base]


def _accelerators(node: Node, problems: Problems) -> list[Accelerator]:
    found = [each.value for each in node.items or [node] if isinstance(each.value, Accelerator)]
    for name, count in node.entries.items():
        try:
            found.append(parse_accelerator(name if count.value is None else f"{name}:{count.value}"))
        except SpecError as error:
            problems.error(count, str(error))
    return found


def _image(choice: Node) -> str | dict[str, str] | None:
    image = choice["image_id"].plain()
    if isinstance(image, dict) and len(image) == 1:
        [(key, name)] = image.items()
        if key == "docker" and name:
            return "docker:" + name.removeprefix("docker:")
        if key in ("null", "~", "", choice.get("region")):
            return name
    return image or None


def _infra(choice: Node, problems: Problems) -> str | None:
    parts = [*choice.get("infra", choice.get("cloud", "*")).split("/", 2), "*", "*"][:3]
    parts[1:] = choice.get("region", parts[1]), choice.get("zone", parts[2])
    while parts and parts[-1] == "*":
        parts.pop()
    if not parts:
        return None
    if parts[0] not in PROVIDERS:
        for key in ("infra", *INFRA_PARTS):
            if choice.get(key):
                problems.check_support("pin", choice[key])
    return "/".join(parts)


def _recovery(node: Node, flags: Flags) -> Recovery:
    node = Node({"strategy": node} if isinstance(node.value, str) else node.entries).updated(flags.recovery)
    codes = node["recover_on_exit_codes"].plain()
    return Recovery(
        strategy="FAILOVER" if node.get("strategy") == "FAILOVER" else "EAGER_NEXT_REGION",
        max_restarts_on_errors=node.get("max_restarts_on_errors", 0),
        recover_on_exit_codes=tuple(sorted(set(codes if isinstance(codes, list) else [codes]) - {None})),
    )
