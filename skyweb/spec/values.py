"""What a task file means, as plain values.

The server stores these as JSON: a new field needs a default, and a field is never renamed.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["task", "pipeline", "group", "pool"]
Strategy = Literal["EAGER_NEXT_REGION", "FAILOVER"]

# Stands for a secret's value. A bare word is valid wherever YAML takes text, and as a name.
REDACTED = "REDACTED"
# These follow a submission's git commit when what it sent differs from that commit, and when nobody has looked.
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
        """What is asked for, without the count."""
        if self.memory is None:
            return self.name
        size = f"{self.memory:g}GB{'+' if self.memory_or_more else ''}"
        return f"{self.vendor}:{size}" if self.vendor else size


@dataclass(frozen=True)
class Resources:
    """One alternative for what each node needs. None is what the file leaves out."""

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
    # `16+` or `4x`. It is no part of a machine's size, so a pool's workers are not replaced over it.
    memory_or_more: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Recovery:
    strategy: Strategy = "EAGER_NEXT_REGION"
    max_restarts_on_errors: int = 0
    recover_on_exit_codes: tuple[int, ...] = ()
    max_lost_workers: int = 20  # The task fails on losing this many.
    max_evictions: int | None = None
    exclusive: bool = False


@dataclass(frozen=True)
class LocalMount:
    """A file or folder on the submitter's machine, and where the job finds it."""

    source: str  # As written in the file, after substitution. It is the key of its upload.
    destination: str  # Starts with `~/`, unless the file gave an absolute path.


@dataclass(frozen=True)
class BucketMount:
    url: str  # Named storage has one too, such as `gs://NAME`.
    destination: str
    mode: str = "MOUNT"
    read_only: bool = False
    cache: dict[str, str] = field(default_factory=dict)  # `config.mount_cached`.
    name: str = ""  # Of named storage.
    sources: tuple[str, ...] = ()  # Local paths that fill it; the keys of their uploads.
    listed: bool = False  # `source` was a list, so each keeps its name in the bucket.
    persistent: bool = True
    erase: bool = False  # Never from a file: the job's purpose is to delete the bucket.


@dataclass(frozen=True)
class GitSource:
    url: str
    ref: str = ""
    commit: str = field(default="", compare=False)  # Written once, when the first node has fetched it.


@dataclass(frozen=True)
class VolumeMount:
    destination: str
    name: str = ""  # Empty for a folder that ends with the attempt.
    sub_path: str = ""


@dataclass(frozen=True)
class TaskSpec:
    name: str
    setup: str = ""
    run: str = ""
    num_nodes: int = 1
    resources: tuple[Resources, ...] = (Resources(),)
    ordered: bool = False
    recovery: Recovery = Recovery()
    labels: dict[str, str] = field(default_factory=dict)
    envs: dict[str, str] = field(default_factory=dict)
    # The variable's name -> the stored secret that it refers to, or None when the submission brings the value.
    secrets: dict[str, str | None] = field(default_factory=dict)
    workdir: str | None = None  # A local path; the key of its upload.
    git: GitSource | None = None  # The other kind of workdir.
    local_mounts: tuple[LocalMount, ...] = ()
    buckets: tuple[BucketMount, ...] = ()
    secret_files: dict[str, str] = field(default_factory=dict)  # Destination -> the secret's variable.
    run_options: tuple[str, ...] = ()
    host_names: bool | None = None  # A group's `inter_connection`.
    volumes: tuple[VolumeMount, ...] = ()
    time_limit: float | None = None  # Seconds of setup and run, over all attempts.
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
    sweep: dict[str, tuple[str, ...]] = field(default_factory=dict)  # The grid; the last name varies fastest.
    max_parallel: int | None = None
    max_failures: int | None = None


@dataclass(frozen=True)
class IdleRule:
    """None is the server's setting."""

    below: int | None = None  # Percent.
    after: float | None = None  # Seconds.
    action: str | None = None


@dataclass(frozen=True)
class PoolSpec:
    min_workers: int = 1  # Equal to max_workers for a fixed size.
    max_workers: int = 1
    queue_length_threshold: int | None = None  # These three are None unless the file sets them.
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
    """A whole file. It holds no secret's value."""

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
    """Flags and API fields, which beat the file. Each is written as it would be in the file."""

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
    # Ours: each is also a key under `config.skyweb`.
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
    notify: str | None = None  # These two are lists, with commas.
    notify_on: str | None = None
    health_check: str | None = None
    health_interval: str | float | None = None
    real_home: bool | None = None
    on_demand_base: int | None = None
    on_demand_fallback: bool | None = None


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a file, or that will have no effect."""

    message: str  # What is wrong, and the fix.
    file: str = ""
    line: int | None = None  # From 1.
    column: int | None = None
    field: str = ""  # `resources.cpus`, or the flag.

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
    # Valid in the format, but running without it would mislead: `validate` warns, and a submission is refused.
    unsupported: tuple[Problem, ...] = ()
