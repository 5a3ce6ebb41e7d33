"""The dataclasses that a task file is parsed into.

The server stores them as JSON, so a new field needs a default, and a field is never renamed.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["task", "pipeline", "group", "pool"]
Strategy = Literal["EAGER_NEXT_REGION", "FAILOVER"]

# The placeholder for a secret's value. It is a bare word, so it is valid in any YAML string and in a name.
REDACTED = "REDACTED"
# Suffixes of a submission's git commit: the upload differs from the commit, or the client did not check.
DIRTY, UNVERIFIED = "-dirty", "-unverified"


@dataclass(frozen=True)
class Accelerator:
    """`L4:2`, or a GPU chosen by its memory, as in `nvidia:24GB+`."""

    name: str = ""  # Empty means any model.
    count: float = 1
    memory: float | None = None  # GiB.
    memory_or_more: bool = False
    vendor: str = ""

    @property
    def label(self) -> str:
        """The model's name or the memory size, without the count."""
        if self.memory is None:
            return self.name
        size = f"{self.memory:g}GB{'+' if self.memory_or_more else ''}"
        return f"{self.vendor}:{size}" if self.vendor else size


@dataclass(frozen=True)
class Resources:
    """One acceptable set of resources for each node of a task. A field is None if the file leaves it out."""

    cpus: float | None = None
    memory: float | None = None  # GiB.
    accelerator: Accelerator | None = None
    use_spot: bool | None = None
    image_id: str | dict[str, str] | None = None
    infra: str | None = None  # `provider[/region[/zone]]`, also when written as cloud, region and zone.
    instance_type: str | None = None
    max_hourly_cost: float | None = None
    disk_size: int | None = None  # GiB.
    disk_tier: str | None = None
    ports: tuple[str, ...] = ()  # Each is `80` or `90-92`.
    # True for `16+` and `4x`. Comparisons ignore it, so that changing only this does not replace a pool's workers.
    memory_or_more: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Recovery:
    strategy: Strategy = "EAGER_NEXT_REGION"
    max_restarts_on_errors: int = 0
    recover_on_exit_codes: tuple[int, ...] = ()
    max_lost_workers: int = 20  # The task fails once it has lost this many workers.
    max_evictions: int | None = None
    exclusive: bool = False  # Whether two attempts must never run at the same time.


@dataclass(frozen=True)
class LocalMount:
    """A file or folder on the submitter's machine, and where the job finds it."""

    source: str  # As written in the file, with variables substituted. It is a key in the submission's `uploads`.
    destination: str  # Starts with `~/`, unless the file gave an absolute path.


@dataclass(frozen=True)
class BucketMount:
    url: str  # For named storage, it is built from the store and the name, as in `gs://NAME`.
    destination: str
    mode: str = "MOUNT"
    read_only: bool = False
    cache: dict[str, str] = field(default_factory=dict)  # `config.mount_cached`.
    name: str = ""  # Set only for named storage.
    sources: tuple[str, ...] = ()  # Local paths to copy into the bucket. Each is a key in the submission's `uploads`.
    listed: bool = False  # Whether `source` was a list. Each source then goes into the bucket under its own name.
    persistent: bool = True
    erase: bool = False  # Set only by the server, for the job that it launches to delete the bucket.


@dataclass(frozen=True)
class GitSource:
    url: str
    ref: str = ""
    commit: str = field(default="", compare=False)  # What `ref` resolved to. Set once, by the first node's fetch.


@dataclass(frozen=True)
class VolumeMount:
    destination: str
    name: str = ""  # Empty for a scratch folder, which is deleted when the attempt ends.
    sub_path: str = ""


@dataclass(frozen=True)
class TaskSpec:
    name: str
    setup: str = ""
    run: str = ""
    num_nodes: int = 1
    resources: tuple[Resources, ...] = (Resources(),)
    ordered: bool = False  # Whether `resources` is in order of preference.
    recovery: Recovery = Recovery()
    labels: dict[str, str] = field(default_factory=dict)
    envs: dict[str, str] = field(default_factory=dict)
    # The variable's name -> the stored secret that it refers to, or None when the submission brings the value.
    secrets: dict[str, str | None] = field(default_factory=dict)
    workdir: str | None = None  # A local path, which is a key in the submission's `uploads`.
    git: GitSource | None = None  # Set instead of `workdir` when the workdir is a git repository.
    local_mounts: tuple[LocalMount, ...] = ()
    buckets: tuple[BucketMount, ...] = ()
    secret_files: dict[str, str] = field(default_factory=dict)  # Destination -> the secret's variable.
    run_options: tuple[str, ...] = ()
    host_names: bool | None = None  # The group's `inter_connection`: whether members get host names.
    volumes: tuple[VolumeMount, ...] = ()
    time_limit: float | None = None  # Seconds of setup and run, summed over all attempts.
    preemptible: bool = False
    event_callback: str = ""
    api_server_access: bool = True
    primary: bool = True  # False for a group's members that are stopped once the primary ones end.
    termination_delay: float = 0
    provider_config: dict[str, dict[str, Any]] = field(default_factory=dict)  # `config.kubernetes`, `config.slurm`.

    @property
    def local_paths(self) -> list[str]:
        paths = ([self.workdir] if self.workdir else []) + [mount.source for mount in self.local_mounts]
        return paths + [source for bucket in self.buckets for source in bucket.sources]

    @property
    def destinations(self) -> list[str]:
        mounted = [mount.destination for mount in self.local_mounts] + [bucket.destination for bucket in self.buckets]
        return [*mounted, *self.secret_files, *(volume.destination for volume in self.volumes)]


@dataclass(frozen=True)
class ArraySpec:
    sweep: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Name -> values. The last name varies fastest.
    max_parallel: int | None = None
    max_failures: int | None = None


@dataclass(frozen=True)
class IdleRule:
    """When a job's GPUs count as idle, and what happens then. None means that the server's setting applies."""

    below: int | None = None  # Percent.
    after: float | None = None  # Seconds.
    action: str | None = None


@dataclass(frozen=True)
class PoolSpec:
    min_workers: int = 1  # Equal to max_workers for a fixed size.
    max_workers: int = 1
    queue_length_threshold: int | None = None  # This field and the next two are None unless the file sets them.
    upscale_delay_seconds: float | None = None
    downscale_delay_seconds: float | None = None
    health_check: str = ""
    health_interval: float = 60
    real_home: bool = False
    on_demand_base: int = 0  # How many of a spot pool's workers are on-demand.
    on_demand_fallback: bool = False
    any_run_options: bool = False


@dataclass(frozen=True)
class Spec:
    """A whole parsed file. It never holds a secret's value."""

    kind: Kind
    name: str
    tasks: tuple[TaskSpec, ...]
    priority: int = 0
    workspace: str | None = None
    array: ArraySpec = ArraySpec()
    idle_gpu: IdleRule = IdleRule()
    notify: tuple[str, ...] = ()  # Destinations' names.
    notify_on: tuple[str, ...] = ("failure", "success", "idle")
    pool: PoolSpec | None = None


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Flags and API fields that override the task file. Each value has the same syntax as the file's key."""

    name: str | None = None
    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    workdir: str | None = None
    num_nodes: int | None = None
    cpus: str | float | None = None
    memory: str | float | None = None
    gpus: str | None = None
    infra: str | None = None
    cloud: str | None = None
    region: str | None = None
    zone: str | None = None
    instance_type: str | None = None
    use_spot: bool | None = None
    image_id: str | None = None
    disk_size: str | int | None = None
    disk_tier: str | None = None
    network_tier: str | None = None
    ports: str | None = None
    priority: int | None = None
    job_recovery: str | None = None
    max_restarts_on_errors: int | None = None
    # The remaining fields are skyweb's additions. Each overrides the key of the same name under `config.skyweb`.
    time_limit: str | float | None = None
    exclusive: bool | None = None
    preemptible: bool | None = None
    max_lost_workers: int | None = None
    max_evictions: int | None = None
    sweep: dict[str, str] = field(default_factory=dict)  # `0.1,0.01` or `1..5`.
    max_parallel: int | None = None
    max_failures: int | None = None
    idle_gpu_below: int | None = None
    idle_gpu_after: str | float | None = None
    idle_gpu_action: str | None = None
    notify: str | None = None  # `notify` and `notify_on` are comma-separated lists.
    notify_on: str | None = None
    health_check: str | None = None
    health_interval: str | float | None = None
    real_home: bool | None = None
    on_demand_base: int | None = None
    on_demand_fallback: bool | None = None


@dataclass(frozen=True)
class Problem:
    """An error in a file, or a warning about it."""

    message: str  # What is wrong, and the fix.
    file: str = ""
    line: int | None = None  # Counted from 1.
    column: int | None = None
    field: str = ""  # `resources.cpus`, or the flag.
    key: str = ""  # For an unsupported feature, its key in unsupported.UNSUPPORTED. Match on this, not on the message.

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        return ": ".join(part for part in (place, self.field, self.message) if part)


class SpecError(ValueError):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


@dataclass(frozen=True)
class Parsed:
    spec: Spec
    shown_yaml: str  # The user's own text, with secret values replaced.
    secret_values: tuple[dict[str, str], ...] = field(repr=False)  # One mapping for each task.
    warnings: tuple[Problem, ...] = ()
    # Valid keys that skyweb cannot safely ignore. `skyweb validate` warns about them, and a launch is refused.
    unsupported: tuple[Problem, ...] = ()


class InfraName(NamedTuple):
    kind: str
    name: str  # Empty if there is only a kind, as in `local`. In a pin, a region or partition may follow: NAME/PLACE.


def split_infra(infra: str) -> InfraName:
    """Splits KIND/NAME at the first slash."""
    kind, _, name = infra.partition("/")
    return InfraName(kind, name)
