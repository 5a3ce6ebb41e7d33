"""The messages that the server and an agent exchange over `/ws/agent`.

Both sides send state, not commands, and state only moves forward, so a lost or repeated message is harmless.
Class names, field names and enum values are the wire format, and older agents must keep working: never rename one,
and give each new field a default. Unknown fields and messages are ignored.
This module runs on workers, with Python 3.10 and no installed packages.

    agent:  Hello                          server: Welcome, or Refusal and a close
    agent:  Journal, in pages, if the Welcome asks for it; each is answered with Stored
    server: Desired, at once and on every change
    agent:  Report, at once, on every change, and every `heartbeat` seconds; each is answered with Stored
    agent:  log chunks (binary), at most LOG_WINDOW bytes beyond those that Stored has confirmed
"""

import enum
import functools
import json
import struct
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from typing import Any, NamedTuple

# The server refuses agents outside this range of versions. Hello and Refusal must stay readable by every version.
VERSION = 3
OLDEST_VERSION = 3

# Either side treats the connection as down after this many heartbeat intervals without a message.
MAX_MISSED_HEARTBEATS = 3

AGENT_SOCKET = "/ws/agent"
AGENT_BUNDLE = "/agent.pyz"
# A GET names the upload's `snapshot`, whose chunks are read from the route below it that snapshots/transfer.py gives.
UPLOAD_ROUTE = "/api/v1/agent/uploads/{digest}"
OUTPUT_ROUTE = "/api/v1/agent/outputs/{allocation}"
# An agent POSTs the commit that a workdir's git ref resolved to. The reply is the commit that all the task's nodes and
# attempts must use.
COMMIT_ROUTE = "/api/v1/agent/commits/{allocation}/{commit}"

MAX_MESSAGE = 1 << 20  # Bytes. Daphne closes a connection that sends a larger frame.
LOG_CHUNK = 1 << 18  # The most bytes of log in one frame.
LOG_WINDOW = 1 << 21  # The most bytes of log that an agent may have sent without a Stored confirming them.
MAX_ERROR_LINE = 400  # Characters.
LOG_HEADER = struct.Struct("!QQ")  # Allocation id, and the offset of the bytes that follow.

# The variables that choose a program's GPUs. The agent ignores a job's own values for them.
GPU_VARIABLES = (*(f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "NVIDIA", "HIP", "ROCR")), "GPU_DEVICE_ORDINAL")


class Want(enum.IntEnum):
    """How far the server wants an allocation to go. For one allocation the value only rises."""

    SETUP = 1  # Run `setup`, then wait. A node waits here for the task's other nodes, and a pool's setup stays here.
    RUN = 2
    STOP = 3


class Phase(enum.IntEnum):
    """How far an allocation has got on its worker. For one allocation the value only rises."""

    ASSIGNED = 0  # Not yet seen by the agent, or its files are being fetched.
    SETUP = 1
    READY = 2  # `setup` has succeeded, and the allocation waits for Want.RUN.
    RUNNING = 3
    ENDED = 4  # Every process is gone, and the whole log has been sent.


LIVE = tuple(phase.value for phase in Phase if phase < Phase.ENDED)


class Cause(str, enum.Enum):
    """Why an allocation ended."""

    EXITED = "exited"  # `setup` or `run` ended by itself, or by a signal that the agent did not send.
    STOPPED = "stopped"
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    BAD_FILES = "bad_files"  # The job's own files cannot be put in place; another worker would do no better.
    DISK_FULL = "disk_full"  # The job filled the worker's disk, or its log could not be stored.
    DISPLACED = "displaced"  # The job failed while another job had filled the disk.
    NO_ROOM = "no_room"  # The job's files do not fit on the worker's disk, and no script was started.
    UNSAVED = "unsaved"  # The script succeeded, but files that it wrote did not reach their bucket or the server.
    LAUNCH_FAILED = "launch_failed"  # No script was started, because of a problem with the worker.
    HANDED_BACK = "handed_back"  # A prefetched allocation never started: it waited too long, or was stopped.
    # `setup` began with saved environments, and then fetched other package lists than they were made from. They are
    # deleted, so another attempt builds them anew.
    OUTDATED = "outdated"
    NO_TOOL = "no_tool"  # A script called a tool, such as conda, that the worker could not give it.
    VANISHED = "vanished"  # The job had started, and its supervisor is gone without a result, as after a reboot.


@dataclass
class Gpu:
    index: int  # As in CUDA_VISIBLE_DEVICES.
    name: str  # As the driver reports it.
    memory: float | None = None  # GiB.


@dataclass
class Hello:
    """The agent's first message. It authenticates the agent and describes the worker."""

    token: str  # The worker's secret. The agent makes it once and stores it, so a repeated join gives the same worker.
    name: str
    cpus: float
    memory: float  # GiB.
    gpus: list[Gpu] = field(default_factory=list)
    join_token: str = ""  # Needed only for the first join, which registers `token`.
    address: str = ""  # The host name or IP address at which other workers reach this one.
    machine: str = ""  # An id that is the same for all agents on one machine.
    job_user: str = ""
    separate_user: bool = False  # Whether job_user differs from the agent's own user.
    limits: str = ""  # `cgroup v1` or `cgroup v2`; empty if the agent cannot give jobs cgroups.
    limits_advice: str = ""  # Why `limits` is empty, and what to change.
    abilities: list[str] = field(default_factory=list)  # See skyweb/agent/runtime/abilities.py.
    sandbox: str = ""  # What keeps jobs apart here, in words for the worker's page.
    sandbox_advice: str = ""  # Why the worker has nothing stronger, and which setting would do better.
    agent_version: str = ""
    version: int = VERSION
    # The worker's encrypted row, from the last Welcome. A server that was restored from a backup recreates the worker
    # from it.
    receipt: str = ""
    unsaved: list[int] = field(default_factory=list)  # Every allocation that has an `Unsaved` output on the worker.
    volumes: list[str] = field(default_factory=list)  # The key of each volume whose files the machine has.


@dataclass
class Keep:
    """For how many seconds what could not be saved is kept: on a worker's disk, and by keeping a rented machine on."""

    data: float = 7 * 86400
    machine: float = 6 * 3600


@dataclass
class Welcome:
    """The server's answer when it accepts a Hello."""

    name: str
    pool: str
    heartbeat: float  # Seconds between reports. After MAX_MISSED_HEARTBEATS of silence, the agent reconnects.
    bundle_digest: str = ""  # SHA-256 of AGENT_BUNDLE. An agent that runs from another bundle updates itself.
    receipt: str = ""  # The worker's encrypted row. The agent stores it, and returns it in each Hello.
    # The server was restored from a backup, and sends no Desired until it has the whole Journal.
    wants_journal: bool = False
    keep: Keep = field(default_factory=Keep)


@dataclass
class HeldVolume:
    """A volume of a removed worker. It comes back if a later Hello has its key."""

    key: str
    path: str  # As in `Volume`.
    is_used: bool  # Whether a job has mounted it.


@dataclass
class Refusal:
    """The server rejects the agent. By default the agent prints the reason and exits, and its jobs keep running."""

    reason: str
    removed: bool = False  # The worker was removed: the agent also stops its jobs and clears the worker folder.
    # Set if only the protocol version is wrong: the agent updates to the bundle with this SHA-256 if it can, and
    # retries.
    bundle_digest: str = ""
    volumes: list[HeldVolume] = field(default_factory=list)  # Set if the worker was removed.


@dataclass
class Mount:
    """An upload to unpack at a destination."""

    digest: str
    destination: str  # Absolute, or starts with `~/`, like every destination. The workdir is `~/sky_workdir`.


@dataclass
class Git:
    url: str
    ref: str = ""
    commit: str = ""  # The commit that `ref` resolved to. Empty until the first node has resolved it.


@dataclass
class Bucket:
    url: str
    destination: str
    mode: str = "MOUNT"
    read_only: bool = False
    cache: dict[str, str] = field(default_factory=dict)  # The task file's `config.mount_cached`, as rclone options.
    # For named storage, its `Storage.key`. The agent creates the bucket if it is missing, and writes the key to a
    # marker file there.
    claim: str = ""
    fill: list[Mount] = field(default_factory=list)  # Uploads to copy into the bucket. `~/` is the bucket's root.
    erase: bool = False  # Delete the bucket, and mount nothing.
    own_identity: bool = True  # Whether the worker's cloud credentials may be used if the job has none.
    account_files: bool = False  # Whether those include the account's files, such as ~/.aws, even if none is opened.


@dataclass
class Volume:
    name: str
    destination: str
    path: str  # Absolute, or relative to the worker folder.
    sub_path: str = ""
    create: bool = False
    shared: bool = False  # `path` must be on a file system that all workers share.
    erase: bool = False  # Delete the volume, and mount an empty folder in its place.


@dataclass
class Assignment:
    """Everything that an agent needs to start one allocation."""

    id: int
    owner: str = ""  # Identifies the user whose code this is. Empty for a pool's setup and its health script.
    # The same for one node in all of a job's attempts, stages and retries. Without mounts, its paths are named for it.
    lineage: str = ""
    setup: str = ""
    run: str = ""
    env: dict[str, str] = field(default_factory=dict)
    setup_env: dict[str, str] = field(default_factory=dict)
    run_env: dict[str, str] = field(default_factory=dict)
    # Environment variables whose values are never written to disk, and are masked in the log.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    mounts: list[Mount] = field(default_factory=list)
    # The job's $HOME. `private`: a new folder. `worker`: the folder that the pool's setup prepared.
    # `user`: the job user's real home.
    home: str = "private"
    prepares_home: bool = False  # True for a pool's setup, whose mounts and workdir go into the $HOME that jobs share.
    # Paths of the machine that an admin has opened to the job. One that ends in `:ro` is read-only.
    shared_paths: list[str] = field(default_factory=list)
    owns_machine: bool = False  # The pod or cloud instance was made for this job, or this is the setup of its pool.
    ports: list[list[int]] = field(default_factory=list)  # The declared TCP ports, as [first, last] pairs in order.
    may_move_ports: bool = False  # If one of them is taken, the job gets a network of its own where that is possible.
    ports_taken: bool = False  # Another job on the machine has declared one of them, though it may not listen yet.
    gpus: list[int] = field(default_factory=list)
    cpus: float = 0  # The CPUs that the job asked for. 0 if it names none, or has the whole worker.
    memory: float | None = None  # GiB. A hard limit. Without cgroups, the agent checks it at intervals.
    # GiB. The job may use more while memory is free. None if the job has the whole worker.
    memory_request: float | None = None
    time_limit: float | None = None  # Seconds, counted from the start of `setup`, or of `run` if there is no `setup`.
    stop_grace: float = 30  # Seconds between TERM and KILL.
    log_limit: int = 1 << 32  # Bytes.
    api_access: bool = False  # Set SKYWEB_URL and SKYPILOT_API_SERVER_ENDPOINT from the agent's own --url.
    git: Git | None = None  # Cloned into the workdir.
    buckets: list[Bucket] = field(default_factory=list)
    volumes: list[Volume] = field(default_factory=list)
    # A file's path in the job -> the name of the secret that the file holds.
    secret_files: dict[str, str] = field(default_factory=dict)
    image: str = ""
    run_options: list[str] = field(default_factory=list)
    group: str = ""  # The job group's name. If set, the job can resolve each NAME in `Wanted.hosts` as NAME.GROUP.
    pool_mounts: bool = False  # The job also sees what the pool's setup has mounted.
    pool_image: bool = False  # The job runs in the image that was saved from the container of the pool's setup.
    # Download the output that an earlier attempt or stage saved, as the initial $SKYWEB_OUTPUT.
    restore_output: bool = False
    save_interval: float = 60  # Seconds between saves of $SKYWEB_OUTPUT.
    in_gang: bool = False  # The task has several nodes, so this one joins their saves even if it writes nothing.
    no_cache: bool = False  # `setup` builds its environments anew, and they replace those that the worker has saved.

    @property
    def digests(self) -> list[str]:
        return [mount.digest for mount in (*self.mounts, *(each for bucket in self.buckets for each in bucket.fill))]


@dataclass
class Wanted:
    """The server's desired state for one allocation."""

    id: int
    want: Want
    # The last phase that the server recorded. If it is past ASSIGNED and the agent has no record of the allocation,
    # the agent reports VANISHED instead of starting it again.
    seen: Phase = Phase.ASSIGNED
    # The bytes of log that the server has, after which the agent resumes. Set only in the first Desired on a connection
    # that lists this allocation.
    log_size: int = 0
    hosts: dict[str, str] = field(default_factory=dict)  # Host name -> address, for $SKYWEB_HOSTS_FILE in a job group.
    # For a prefetched allocation, the id of the allocation that it waits behind; otherwise 0. It starts once that
    # allocation, and every earlier one with the same `lane`, has ended.
    lane: int = 0
    cancelled: str = ""  # The job's cancel reason, if it was cancelled. The agent writes it to the journal.


@dataclass
class Receipt:
    """An allocation's database rows, encrypted so that only the server can read them."""

    id: int
    submission: str  # A key of `Desired.submissions`.
    text: str


@dataclass
class HealthCheck:
    script: str
    interval: float
    shared_paths: list[str] = field(default_factory=list)  # As in `Assignment`.


@dataclass
class Desired:
    """Lists the worker's allocations that the server has not seen end. The agent stops and forgets any other."""

    # Counts up within a connection. The agent ignores a Desired unless its revision is the highest so far.
    revision: int
    allocations: list[Wanted] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)  # For ASSIGNED allocations, sent once per connection.
    health: HealthCheck | None = None
    receipts: list[Receipt] = field(default_factory=list)  # For the allocations in `assignments`, except callbacks.
    # By submission id: the submission's encrypted rows, which are sent once instead of in each of its receipts.
    submissions: dict[str, str] = field(default_factory=dict)
    release: list[int] = field(default_factory=list)  # The allocations whose `Unsaved` output the agent is to delete.
    receipt: str = ""  # It replaces the Welcome's, when the pool's version has changed.


@dataclass
class Startup:
    """Where an allocation's time went on its worker before `run`, in seconds."""

    download: float = 0  # Waiting for its owner's turn, and downloading its uploads and its earlier output.
    files: float = 0  # Putting its workdir, data, image and saved environments in place.
    container: float = 0  # Starting its container.
    setup: float = 0
    saving: float = 0  # Saving the environments that `setup` made, or checking those that it reused.
    # What became of its package environments, as a sentence for the job's page. Empty if it has none.
    environments: str = ""


@dataclass
class Observation:
    """The state of one allocation, as its worker sees it."""

    id: int
    phase: Phase
    started_at: float | None = None  # Unix time, by the agent's clock.
    ended_at: float | None = None
    cause: Cause | None = None
    in_setup: bool = False  # The allocation ended before `run` began.
    exit_code: int | None = None  # 128 + N for signal N, as in a shell.
    signal: str = ""  # The name of the signal that killed the script, such as `SIGKILL`.
    detail: str = ""
    error_line: str = ""  # If a script failed by itself, the line of its masked output that best says why.
    # With a network of its own, its declared ports are reached at consecutive ports of the worker, from this one.
    published_port: int = 0
    startup: Startup | None = None  # Set once `setup` has ended, unless the allocation had no files and no `setup`.

    @property
    def succeeded(self) -> bool:
        return self.cause == Cause.EXITED and self.exit_code == 0


@dataclass
class GpuReading:
    index: int
    use: float | None = None  # Percent.
    memory: float | None = None  # GiB.


@dataclass
class Sample:
    """What one allocation was using at one moment."""

    id: int
    at: float  # Unix time, by the agent's clock.
    cpus: float  # Cores in use.
    memory: float  # GiB.
    gpu_use: float | None = None  # Percent, the mean over its GPUs.
    gpu_memory: float | None = None  # GiB, the sum over its GPUs.
    gpus: list[GpuReading] = field(default_factory=list)


class Fate(str, enum.Enum):
    """What became of an output that had stayed on its worker."""

    SAVED = "saved"
    UNWANTED = "unwanted"  # The server answered its save with 410.
    MISSING = "missing"  # Its folder is gone from the worker.


@dataclass
class Unsaved:
    """An ended allocation's output that is still on its worker. It is reported no later than the allocation's end."""

    id: int
    path: str = ""
    size: int = 0  # Bytes.
    age: float = 0  # Seconds for which it has been kept so far.
    why: str = ""  # Why its latest save failed. Empty if the save has only not finished yet.
    fate: Fate | None = None  # None while the agent still tries to save it.


@dataclass
class Report:
    """What has changed on a worker since its last report. A connection's first report has every allocation."""

    clock: float  # The agent's Unix time when it sent this, so that the server can correct for clock skew.
    observations: list[Observation] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    health: str | None = None  # Why the worker is unhealthy, or empty if it is healthy. None before the first check.
    notice: str = ""  # Why the machine is about to be taken away, as by a spot interruption. Usually empty.
    unsaved: list[Unsaved] = field(default_factory=list)


@dataclass
class JournalEntry:
    id: int
    observation: Observation | None = None
    forgotten: bool = True  # The allocation's log and output are no longer on the worker.
    had_output: bool = False  # The allocation has ended, and had sent an output to the server.
    cancelled: str = ""
    submission: str = ""
    receipt: str = ""


@dataclass
class Journal:
    """One page of the allocations that a worker is running or has run, sent to a server restored from a backup."""

    clock: float = 0
    entries: list[JournalEntry] = field(default_factory=list)
    submissions: dict[str, str] = field(default_factory=dict)
    is_last: bool = False


@dataclass
class Stored:
    """The server has received a report, a log chunk or a journal page. A report may not be in the database yet."""

    log_bytes: int = 0  # For a log chunk, its size without its header. Otherwise 0.


class SnapshotKind(str, enum.Enum):
    """How a snapshot of a job's output was taken."""

    REQUESTED = "requested"  # The job ran `skyweb-checkpoint`.
    SETTLED = "settled"  # Nothing but logs was changing.
    MID_WORK = "mid-work"  # One instant of a folder that kept changing. No file in it was half written.
    FINAL = "final"  # The attempt had ended, and no file was cut short.
    UNFINISHED = "unfinished"  # It has files that were being written or were cut short, so no attempt starts from it.


@dataclass
class OutputTerms:
    """The server's answer to a GET of OUTPUT_ROUTE."""

    interval: float  # Seconds between saves.
    start: str = ""  # The digest of the snapshot that this node would start from now, if any.
    start_kind: SnapshotKind | None = None
    max_bytes: int | None = None
    too_large: str = ""  # What to tell the owner of an output that is over `max_bytes`.
    nodes: int = 1
    rank: int = 0


@dataclass
class Save:
    """POSTed to OUTPUT_ROUTE once the server has a snapshot's chunks."""

    digest: str
    kind: SnapshotKind
    is_last: bool = False  # The allocation has ended.
    # For an UNFINISHED last save: a MID_WORK snapshot of the same files without those that were cut short, if that
    # leaves something to start from.
    whole: str = ""
    # In a gang, this is the node's part of a round, or its last part. An empty `digest` says that it wrote nothing.
    round: int = 0
    has_succeeded: bool = False


@dataclass
class SaveStatus:
    """POSTed to OUTPUT_ROUTE/status during a long transfer, when a save fails, and with a notice for the owner."""

    is_restore: bool = False
    done: int = 0  # Bytes.
    total: int = 0
    last_for: float | None = None  # Seconds since the allocation's last save began, or None if this is not the last.
    error: str = ""  # Why the save has failed, or what it waits for.
    notice: str = ""  # Becomes an event of the job, unless the task has the same event already.


@dataclass
class SaveAdvice:
    """The server's answer to a SaveStatus."""

    detach: bool = False  # Report the allocation's end now, and go on with its last save afterwards.


class Vote(str, enum.Enum):
    """A node's answer to a round, in which all the nodes of a gang save their folders as they were at one instant."""

    CAPTURED = "captured"
    DECLINED = "declined"  # It has no whole state for this instant, or has lost its capture.
    FAILED = "failed"  # It has met an error that another round would meet too.
    SENT = "sent"  # The server sets this when it gets the node's Save.


@dataclass
class RoundPoll:
    """POSTed to OUTPUT_ROUTE/round by each node of a gang, at the pace that the server sets."""

    has_changes: bool = False  # A save is due, and the node has something to save.
    call: str = ""  # Identifies the `skyweb-checkpoint` commands in which its job waits, if any.
    number: int = 0  # Of the round that `vote` is for.
    vote: Vote | None = None
    ready_in: float = 0  # Seconds that the node needs before the instant of another round.


@dataclass
class RoundAdvice:
    """The server's answer to a RoundPoll. Its times are relative, so the nodes need no shared clock."""

    pace: float  # Seconds until the node should poll again.
    number: int = 0  # Of the open round, or 0.
    instant_in: float = 0  # Negative once the instant has passed.
    waited: float = 0  # For how long the gang will have tried to save, at the instant.
    vote: Vote | None = None  # This node's, as the server has it.
    is_sending: bool = False  # Every node has a capture.
    is_call: bool = False  # A node's job waits in `skyweb-checkpoint` for this round.
    expects_call: bool = False  # This node's job usually makes that call too.
    answered: str = ""  # This node's last call whose round has ended.
    has_failed: bool = False  # The last round to end was given up for an error.
    is_stopping: bool = False  # A node has failed or was stopped, so no more rounds open.


class LogChunk(NamedTuple):
    """A piece of an allocation's log. It is sent as a binary frame: LOG_HEADER, then `data`."""

    allocation: int
    offset: int
    data: bytes | memoryview


Message = Hello | Welcome | Refusal | Desired | Report | Journal | Stored  # Each is sent as a text frame of JSON.
Frame = Message | LogChunk
_MESSAGES = {kind.__name__: kind for kind in typing.get_args(Message)}


def encode_frame(frame: Frame) -> str | bytes:
    if isinstance(frame, LogChunk):
        return LOG_HEADER.pack(frame.allocation, frame.offset) + frame.data
    return encode(frame)


def decode_frame(payload: str | bytes) -> Frame | None:
    """Returns None for a frame of an unknown type, and raises ValueError for a malformed frame."""
    if isinstance(payload, str):
        return decode(payload)
    if len(payload) < LOG_HEADER.size:
        raise ValueError(f"malformed frame: {len(payload)} bytes are too few for a log chunk")
    allocation, offset = LOG_HEADER.unpack_from(payload)
    return LogChunk(allocation, offset, memoryview(payload)[LOG_HEADER.size :])


def encode(message: Message) -> str:
    return json.dumps({"type": type(message).__name__, **vars(message)}, default=vars, separators=(",", ":"))


def decode(text: str) -> Message | None:
    """Returns None for a message of an unknown type, as from a newer version. Raises ValueError if malformed."""
    try:
        data = json.loads(text)
        kind = _MESSAGES.get(data["type"])
        return build(kind, data) if kind else None
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"malformed message: {error!r}") from None


def build(kind: Any, data: Any) -> Any:
    """Converts decoded JSON to the type `kind`, such as a dataclass or `list[int]`, and checks the values' types."""
    return _builder(kind)(data)


@functools.cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin:
        item = _builder(inner[1] if origin is dict else inner[0])
        if origin is list:
            return lambda data: [item(one) for one in data]
        if origin is dict:
            return lambda data: {key: item(one) for key, one in data.items()}
        return lambda data: None if data is None else item(data)  # The only unions are `X | None`.
    if isinstance(kind, type) and is_dataclass(kind):
        fields = {name: _builder(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda data: kind(**{name: fields[name](one) for name, one in data.items() if name in fields})
    if issubclass(kind, enum.Enum):
        return kind

    def plain(data: Any) -> Any:
        if type(data) is kind:
            return data
        if kind is float and type(data) is int:
            return float(data)
        raise TypeError(f"expected {kind.__name__}, got {type(data).__name__}")

    return plain
