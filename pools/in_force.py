"""Finds what is in force for a pool but is not in its file: what a flag, a resize or `skyweb pool health` has set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pools.models import Pool
from skyweb.base.wording import count, listed
from skyweb.durations import format_duration
from skyweb.spec import REDACTED, Overrides, Spec, SpecError, parse
from skyweb.spec.values import Accelerator, GitSource, PoolSpec, TaskSpec
from skyweb.spec.yaml_tree import Loader

MAX_QUOTED = 200
Values = tuple[tuple[Any, ...], ...]  # The distinct values of a setting's fields. Only `resources` may have several.


@dataclass(frozen=True)
class Setting:
    """Something that a pool file states, and that can also be set outside the file."""

    label: str
    section: str  # "pool", "resources", "task" or "spec".
    fields: tuple[str, ...]

    def read(self, spec: Spec) -> Values:
        task = spec.tasks[0]
        holders: Any = {"pool": [spec.pool], "resources": task.resources, "task": [task], "spec": [spec]}[self.section]
        values = (tuple(getattr(holder, name) for name in self.fields) for holder in holders)
        return tuple({repr(value): value for value in values}.values())

    def write(self, spec: Spec, values: Values) -> Spec:
        assert spec.pool
        changes, task = dict(zip(self.fields, values[0], strict=True)), spec.tasks[0]
        if self.section == "spec":
            return replace(spec, **changes)
        if self.section == "pool":
            return replace(spec, pool=replace(spec.pool, **changes))
        if self.section == "resources":
            alternatives = (replace(one, **changes) for one in task.resources)
            changes = {"resources": tuple({repr(one): one for one in alternatives}.values())}
        return replace(spec, tasks=(replace(task, **changes),))

    def describe(self, values: Values) -> str:
        return " or ".join(self._describe(*value) for value in values)

    def _describe(self, value: Any, second: Any = None) -> str:
        if self == SIZE:
            return size_text(value, second)
        if self == HEALTH_INTERVAL:
            return format_duration(value)
        if isinstance(second, GitSource):
            return quoted(second.url)
        if isinstance(value, Accelerator):
            return f"{value.label or 'any'}:{value.count:g}"
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, int | float):
            return f"{value:g}{'+' if second else ''}"
        return quoted(", ".join(value) if isinstance(value, tuple) else str(value)) if value else "none"


SIZE = Setting("Size", "pool", ("min_workers", "max_workers"))
HEALTH_INTERVAL = Setting("Health interval", "pool", ("health_interval",))
SHARED_PATHS = Setting("Shared paths", "pool", ("shared_paths",))
SETTINGS = (
    SIZE,
    Setting("Health check", "pool", ("health_check",)),
    HEALTH_INTERVAL,
    SHARED_PATHS,
    Setting("Real home", "pool", ("real_home",)),
    Setting("On-demand workers", "pool", ("on_demand_base",)),
    Setting("On-demand fallback", "pool", ("on_demand_fallback",)),
    Setting("CPUs", "resources", ("cpus",)),
    Setting("Memory in GiB", "resources", ("memory", "memory_or_more")),
    Setting("GPUs", "resources", ("accelerator",)),
    Setting("Spot", "resources", ("use_spot",)),
    Setting("Image", "resources", ("image_id",)),
    Setting("Infra", "resources", ("infra",)),
    Setting("Instance type", "resources", ("instance_type",)),
    Setting("Disk in GiB", "resources", ("disk_size",)),
    Setting("Disk tier", "resources", ("disk_tier",)),
    Setting("Workdir", "task", ("workdir", "git")),
    Setting("Destinations to notify", "spec", ("notify",)),
)


@dataclass(frozen=True)
class OutsideFile:
    """What is in force for a pool, and differs from what its file says."""

    written: Spec  # What the file says.
    settings: Mapping[Setting, Values]
    envs: dict[str, str]
    secrets: list[str]  # Only the names.


def spec_in_force(pool: Pool) -> Spec:
    """The spec of the pool's version, with the settings that the pool's own row has."""
    spec = pool.version.spec if pool.version else Spec("pool", pool.name, (TaskSpec(pool.name),))
    limits = replace(
        spec.pool or PoolSpec(),
        health_check=pool.health_check,
        health_interval=pool.health_interval,
        shared_paths=tuple(sorted(pool.shared_paths)),
    )
    spec = replace(spec, pool=limits)
    return SIZE.write(spec, ((pool.min_workers, pool.max_workers),)) if pool.infra else spec


def outside_file(pool: Pool) -> OutsideFile:
    actual = spec_in_force(pool)
    written, envs, secrets = pool.version.spec if pool.version else replace(actual, pool=PoolSpec()), {}, []
    if pool.version:
        task = actual.tasks[0]
        given = {name: REDACTED for name, reference in task.secrets.items() if not reference}
        try:
            file = Loader(pool.version.yaml, "pool.yaml").documents()[-1]
            nodes = {name: node for name, node in file["envs"].entries.items() if node.value is not None}
            in_file = {name: node.text if node.is_number else str(node.plain()) for name, node in nodes.items()}
            envs = {name: value for name, value in task.envs.items() if in_file.get(name) != value}
            secrets = [name for name in given if file["secrets"].get(name) is None and name not in in_file]
            written = parse(pool.version.yaml, "pool.yaml", Overrides(envs=envs, secrets=given), as_pool=True).spec
        except SpecError:  # An earlier release may have accepted a file that this one refuses.
            pass
    # A flag gives all alternatives one value. Other differences come from the admin policy, which runs at each apply.
    settings = {one: values for one, (_, values) in differences(written, actual).items() if len(values) == 1}
    return OutsideFile(written, settings, envs, secrets)


def differences(first: Spec, second: Spec) -> dict[Setting, tuple[Values, Values]]:
    pairs = {setting: (setting.read(first), setting.read(second)) for setting in SETTINGS}
    paths = [values[0][0] for values in pairs[SHARED_PATHS]]
    if None in paths or set(paths[0]) == set(paths[1]):  # A file without the key leaves the paths as they are.
        del pairs[SHARED_PATHS]
    return {setting: pair for setting, pair in pairs.items() if pair[0] != pair[1]}


def describe_dropped(pool: Pool, applied: Spec, overrides: Overrides) -> list[str]:
    """Returns a warning if `applied` undoes anything that was set outside the pool's file."""
    outside, task = outside_file(pool), applied.tasks[0]
    dropped = [
        f"{setting.label} was {setting.describe(values)}"
        for setting, values in outside.settings.items()
        if setting.read(applied) == setting.read(outside.written)
    ]
    names = [
        name for name, value in outside.envs.items() if name not in overrides.envs and task.envs.get(name) != value
    ]
    names += [name for name in outside.secrets if name not in task.secrets]
    dropped += [f"values were given for {listed(names)}"] * bool(names)
    advice = "To keep any of it, apply again with its flag, or with its key in the file."
    return [f"This apply drops what was set outside the file: {'; '.join(dropped)}. {advice}"] if dropped else []


def size_text(min_workers: int, max_workers: int) -> str:
    return count(max_workers, "worker") if min_workers == max_workers else f"{min_workers} to {max_workers} workers"


def quoted(text: str) -> str:
    """Quotes the start of a user's text, on one line."""
    line = " ".join(text.split())
    return f"“{line[:MAX_QUOTED]}{'…' * (len(line) > MAX_QUOTED)}”"
