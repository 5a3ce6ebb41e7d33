"""The dataclasses that a task file is parsed into.

The server stores them as JSON. So that old rows still load, give each new field a default, and never rename a field.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["task", "pipeline", "group", "pool"]
Strategy = Literal["EAGER_NEXT_REGION", "FAILOVER"]

# The placeholder for a secret's value. It is a bare word, so it is valid in any YAML string and in a name.
REDACTED = "REDACTED"
# Suffixes for the git commit hash that a submission records. DIRTY means that the uploaded files differ from the
# commit. UNVERIFIED means that the `sky` client gave the hash, and the files were not compared with it.
DIRTY, UNVERIFIED = "-dirty", "-unverified"


@dataclass(frozen=True)
class Accelerator:
    """A request for GPUs, either by model, as in `L4:2`, or by memory size, as in `nvidia:24GB+`."""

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
    # The pin, as `provider[/region[/zone]]`, even if the task file used the keys `cloud`, `region` and `zone`.
    infra: str | None = None
    instance_type: str | None = None
    max_hourly_cost: float | None = None
    disk_size: int | None = None  # GiB.
    disk_tier: str | None = None
    ports: tuple[str, ...] = ()  # Each is a port, such as `80`, or a range, such as `90-92`.
    # Whether `memory` is only a minimum, as in `memory: 16+` or `memory: 4x` (4 GiB per CPU). Equality ignores this
    # field, so that changing only it in a pool file does not replace the pool's workers.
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

    source: str  # The path from the task file, with variables substituted. It is a key in the submission's `uploads`.
    destination: str  # The path in the job. It starts with `~/`, unless the task file gave an absolute path.


@dataclass(frozen=True)
class BucketMount:
    url: str  # For named storage, it is built from the store and the name, as in `gs://NAME`.
    destination: str
    mode: str = "MOUNT"
    read_only: bool = False
    cache: dict[str, str] = field(default_factory=dict)  # The cache settings from the mount's `config.mount_cached`.
    name: str = ""  # Set only for named storage.
    # Paths on the client's machine to copy into the bucket. Each is a key in the submission's `uploads`.
    sources: tuple[str, ...] = ()
    # Whether `source` was a list in the task file. If so, each source is copied into the bucket under its base name.
    listed: bool = False
    persistent: bool = True
    erase: bool = False  # Whether to delete the bucket. Only the server sets this, in a cleanup job that it launches.


@dataclass(frozen=True)
class GitSource:
    url: str
    ref: str = ""
    # The hash that `ref` resolved to. The first node to fetch the repository sets it, so that all run the same code.
    commit: str = field(default="", compare=False)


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
    # Maps each secret's variable name to a stored secret's name, or to None if the task file or a flag gave the value.
    secrets: dict[str, str | None] = field(default_factory=dict)
    workdir: str | None = None  # A path on the client's machine. It is a key in the submission's `uploads`.
    git: GitSource | None = None  # Set instead of `workdir` when the workdir is a git repository.
    local_mounts: tuple[LocalMount, ...] = ()
    buckets: tuple[BucketMount, ...] = ()
    # Maps a file's path in the job to the variable name of the secret that is written there.
    secret_files: dict[str, str] = field(default_factory=dict)
    run_options: tuple[str, ...] = ()
    # The group's `inter_connection`: whether its tasks get host names. None means only on workers that support them.
    host_names: bool | None = None
    volumes: tuple[VolumeMount, ...] = ()
    time_limit: float | None = None  # Seconds of setup and run, summed over all attempts.
    preemptible: bool = False
    event_callback: str = ""
    api_server_access: bool = True
    primary: bool = True  # False for a task of a group that is stopped once the group's primary tasks have ended.
    termination_delay: float = 0
    # The task file's `config.kubernetes` and `config.slurm`, under the keys "kubernetes" and "slurm".
    provider_config: dict[str, dict[str, Any]] = field(default_factory=dict)
    no_cache: bool = False  # Whether `setup` builds its environments anew, even if its worker has saved them.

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
    # Maps each swept variable to its values. From one job to the next, the last variable changes fastest.
    sweep: dict[str, tuple[str, ...]] = field(default_factory=dict)
    max_parallel: int | None = None
    max_failures: int | None = None


@dataclass(frozen=True)
class IdleRule:
    """When a job's GPUs count as idle, and what happens then. None means that the server's setting applies."""

    below: int | None = None  # GPUs count as idle below this utilization, in percent.
    after: float | None = None  # Seconds that the GPUs may stay idle before `action` is taken.
    action: str | None = None


@dataclass(frozen=True)
class PoolSpec:
    min_workers: int = 1  # Equal to max_workers for a fixed size.
    max_workers: int = 1
    queue_length_threshold: int | None = None  # This field and the next two are None unless the pool file sets them.
    upscale_delay_seconds: float | None = None
    downscale_delay_seconds: float | None = None
    health_check: str = ""
    health_interval: float = 60
    real_home: bool = False
    on_demand_base: int = 0  # How many of a spot pool's workers are on-demand.
    on_demand_fallback: bool = False
    any_run_options: bool = False
    shared_paths: tuple[str, ...] | None = None  # None leaves the pool's paths as they are.
    setup_time_limit: float = 2 * 3600  # Seconds.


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
    notify: tuple[str, ...] = ()  # The names of the destinations that notifications go to.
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
    no_cache: bool | None = None
    max_lost_workers: int | None = None
    max_evictions: int | None = None
    sweep: dict[str, str] = field(default_factory=dict)  # Variable name -> values, such as `0.1,0.01` or `1..5`.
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

    message: str  # What is wrong, and how to fix it.
    file: str = ""
    line: int | None = None  # Counted from 1.
    column: int | None = None
    field: str = ""  # The key or flag at fault, such as `resources.cpus` or `--cpus`.
    # For an unsupported feature, its key in unsupported.UNSUPPORTED. Match on this, since messages may be reworded.
    key: str = ""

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
    shown_yaml: str  # The task file's text, with secret values replaced by REDACTED.
    secret_values: tuple[dict[str, str], ...] = field(repr=False)  # For each task, secret name -> value.
    warnings: tuple[Problem, ...] = ()
    # Valid keys that skyweb cannot safely ignore. `skyweb validate` warns about them, and a launch is refused.
    unsupported: tuple[Problem, ...] = ()


class InfraName(NamedTuple):
    kind: str
    # Empty if there is only a kind, as in `local`. In a pin, it may end in a region or partition, as in `NAME/REGION`.
    name: str


def split_infra(infra: str) -> InfraName:
    """Splits KIND/NAME at the first slash."""
    kind, _, name = infra.partition("/")
    return InfraName(kind, name)
