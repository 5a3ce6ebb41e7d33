"""What the server and an agent say to each other over `/ws/agent`.

Both sides send state, not commands, and state only moves forward, so a lost or repeated message is harmless.
Older agents keep working: a new field needs a default, and unknown fields and messages are ignored.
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

# The server refuses an agent outside this range. Hello and Refusal must stay readable by every version.
VERSION = 2
OLDEST_VERSION = 1

# Either side takes this many heartbeats without a message to mean that the connection is down.
MAX_MISSED_HEARTBEATS = 3

AGENT_SOCKET = "/ws/agent"
AGENT_BUNDLE = "/agent.pyz"
UPLOAD_ROUTE = "/api/v1/agent/uploads/{digest}"  # With the worker's token as the bearer. `?offset=` resumes.
OUTPUT_ROUTE = "/api/v1/agent/outputs/{allocation}"
COMMIT_ROUTE = "/api/v1/agent/commits/{allocation}/{commit}"  # A POST offers a commit, and gets the one to run.

MAX_MESSAGE = 1 << 20  # Daphne drops a connection that sends it more.
LOG_CHUNK = 1 << 18
LOG_WINDOW = 1 << 21
LOG_HEADER = struct.Struct("!QQ")  # Allocation id, and the offset of the bytes that follow.
OUTPUT_PIECE = struct.Struct("!32sQQI")  # A file's digest and size, then the offset and length of what follows.


class Want(enum.IntEnum):
    SETUP = 1  # Run `setup`, then wait. A gang waits here for its other nodes; a pool's setup stays here.
    RUN = 2
    STOP = 3


class Phase(enum.IntEnum):
    ASSIGNED = 0  # Not yet seen by the agent, or its files are being fetched.
    SETUP = 1
    READY = 2
    RUNNING = 3
    ENDED = 4  # Every process is gone, and the whole log has been sent.


LIVE = tuple(phase.value for phase in Phase if phase < Phase.ENDED)


class Cause(str, enum.Enum):
    EXITED = "exited"  # The script ended by itself, or by a signal that we did not send.
    STOPPED = "stopped"
    TIME_LIMIT = "time_limit"
    OUT_OF_MEMORY = "out_of_memory"
    BAD_FILES = "bad_files"  # The job's own files cannot be put in place; another worker would do no better.
    DISK_FULL = "disk_full"  # It filled the worker's disk, or its log could be kept nowhere.
    DISPLACED = "displaced"  # It failed while another job had filled the disk.
    NO_ROOM = "no_room"  # Its files do not fit on the worker's disk, and no script was started.
    UNSAVED = "unsaved"  # It succeeded, but what it wrote did not reach its bucket or the server.
    LAUNCH_FAILED = "launch_failed"  # The worker's fault, and no script was started.
    HANDED_BACK = "handed_back"  # It was waiting in its lane, for too long or until it was stopped.
    VANISHED = "vanished"  # It had started, and its supervisor is gone without a result: a reboot, say.


@dataclass
class Gpu:
    index: int  # As in CUDA_VISIBLE_DEVICES.
    name: str  # As the driver reports it.
    memory: float | None = None  # GiB.


@dataclass
class Hello:
    token: str  # Made by the agent and kept in its folder, so a repeated join gives the same worker.
    name: str
    cpus: float
    memory: float  # GiB.
    gpus: list[Gpu] = field(default_factory=list)
    join_token: str = ""  # Needed until the server knows `token`.
    address: str = ""  # Where other workers reach this one.
    machine: str = ""  # Equal for agents on one machine.
    job_user: str = ""
    separate_user: bool = False  # Whether job_user differs from the agent's own user.
    limits: str = ""  # `cgroup v1` or `cgroup v2`; empty when memory and process limits are not enforced.
    abilities: list[str] = field(default_factory=list)  # See skyweb/agent/runtime/abilities.py.
    agent_version: str = ""
    version: int = VERSION
    keeps_journal: bool = False
    receipt: str = ""  # From its last Welcome. A server that was restored without this worker takes it back by this.


@dataclass
class Welcome:
    name: str
    pool: str
    heartbeat: float  # Seconds. An agent that hears nothing for three of them reconnects.
    bundle_digest: str = ""  # SHA-256 of AGENT_BUNDLE. An agent that runs from another bundle updates itself.
    receipt: str = ""
    wants_journal: bool = False  # The server has been restored from a backup, and sends no Desired before it.


@dataclass
class Refusal:
    """The agent prints the reason and exits, and its jobs go on."""

    reason: str
    removed: bool = False  # The worker is gone for good: stop all its processes and clear its folder first.
    bundle_digest: str = ""  # Set when only its version is wrong: it stays, updates itself if it can, and tries again.


@dataclass
class Mount:
    digest: str
    destination: str  # Absolute, or starts with `~/`, like every destination. The workdir is `~/sky_workdir`.


@dataclass
class Git:
    url: str
    ref: str = ""
    commit: str = ""  # Once some node has settled it.


@dataclass
class Bucket:
    url: str
    destination: str
    mode: str = "MOUNT"
    read_only: bool = False
    cache: dict[str, str] = field(default_factory=dict)  # The keys of `config.mount_cached`.
    claim: str = ""  # Named storage: make it if it is missing, marked with this key.
    fill: list[Mount] = field(default_factory=list)  # Uploads to put in it, where `~/` is its top.
    erase: bool = False  # Delete it, and mount nothing.
    own_identity: bool = True  # Whether the worker's credentials may be used.


@dataclass
class Volume:
    name: str
    destination: str
    path: str  # Absolute, or relative to the agent's folder.
    sub_path: str = ""
    create: bool = False
    shared: bool = False  # Every worker must find the same folder there.
    erase: bool = False  # Delete it, and mount an empty folder in its place.


@dataclass
class Assignment:
    """All that it takes to start one allocation."""

    id: int
    setup: str = ""
    run: str = ""
    env: dict[str, str] = field(default_factory=dict)
    setup_env: dict[str, str] = field(default_factory=dict)
    run_env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # Never on disk, and masked in the log.
    mounts: list[Mount] = field(default_factory=list)
    # `private`: its own. `worker`: the one that the pool's setup prepared. `user`: the job user's real one.
    home: str = "private"
    prepares_home: bool = False  # A pool's setup: its mounts, workdir included, go into the shared home.
    gpus: list[int] = field(default_factory=list)
    memory: float | None = None  # GiB. A limit, enforced where the agent may.
    memory_request: float | None = None  # GiB. It may use more while the worker has room. None for a whole worker.
    time_limit: float | None = None  # Seconds from the start of the first script.
    stop_grace: float = 30
    log_limit: int = 1 << 32
    api_access: bool = False  # Set SKYWEB_URL and SKYPILOT_API_SERVER_ENDPOINT from the agent's own --url.
    git: Git | None = None  # Cloned into the workdir.
    buckets: list[Bucket] = field(default_factory=list)
    volumes: list[Volume] = field(default_factory=list)
    secret_files: dict[str, str] = field(default_factory=dict)  # Destination -> the secret's name.
    image: str = ""
    run_options: list[str] = field(default_factory=list)
    group: str = ""  # If set, each of its hosts resolves as HOST.GROUP.
    pool_mounts: bool = False  # It also sees what the pool's setup has mounted.
    pool_image: bool = False  # It runs in the image as the pool's setup left it.
    restore_output: bool = False
    save_interval: float = 60

    @property
    def digests(self) -> list[str]:
        return [mount.digest for mount in (*self.mounts, *(each for bucket in self.buckets for each in bucket.fill))]


@dataclass
class Wanted:
    id: int
    want: Want
    seen: Phase = Phase.ASSIGNED  # Past ASSIGNED and unknown to the agent means VANISHED, never a second start.
    log_size: int = 0  # Where to resume the log; given on an allocation's first mention on a connection.
    hosts: dict[str, str] = field(default_factory=dict)  # A group's names and addresses, for $SKYWEB_HOSTS_FILE.
    lane: int = 0  # If set, it waits until that allocation has ended, and every earlier one with the same lane.
    cancelled: str = ""  # If it is stopped because its job was cancelled: the reason, for the journal.


@dataclass
class Receipt:
    """An allocation's rows, which only the server can read."""

    id: int
    submission: str  # A key of `submissions`.
    text: str


@dataclass
class HealthCheck:
    script: str
    interval: float


@dataclass
class Desired:
    """Every allocation that the server has not seen end. The agent stops any other, then forgets it."""

    revision: int  # Rises on one connection; the agent ignores one that is not newer than the last.
    allocations: list[Wanted] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)  # Once a connection, for those still ASSIGNED.
    health: HealthCheck | None = None
    receipts: list[Receipt] = field(default_factory=list)  # For the assignments.
    submissions: dict[str, str] = field(default_factory=dict)  # What the receipts of one submission have in common.


@dataclass
class Observation:
    id: int
    phase: Phase
    started_at: float | None = None  # By the agent's clock.
    ended_at: float | None = None
    cause: Cause | None = None
    in_setup: bool = False  # It ended before `run` began.
    exit_code: int | None = None  # 128 + N for signal N, as in a shell.
    signal: str = ""  # `SIGKILL`.
    detail: str = ""


@dataclass
class GpuReading:
    index: int
    use: float | None = None  # Percent.
    memory: float | None = None  # GiB.


@dataclass
class Sample:
    id: int
    at: float
    cpus: float  # Cores in use.
    memory: float  # GiB.
    gpu_use: float | None = None  # Percent, the mean over its GPUs.
    gpu_memory: float | None = None  # GiB, the sum over its GPUs.
    gpus: list[GpuReading] = field(default_factory=list)


@dataclass
class Report:
    """What changed since the last report on this connection. The first one has every allocation."""

    clock: float  # The agent's time of sending, so that the server can correct for skew.
    observations: list[Observation] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    health: str | None = None  # The latest health check: why it failed, or empty. None before the first.
    notice: str = ""  # Why its machine is about to be taken away.


@dataclass
class JournalEntry:
    id: int
    observation: Observation | None = None
    forgotten: bool = True  # Its log and its output are no longer on the worker.
    had_output: bool = False  # It has ended, and had sent an output to the server.
    cancelled: str = ""
    submission: str = ""
    receipt: str = ""


@dataclass
class Journal:
    """A page of what the agent is running and has run."""

    clock: float = 0
    entries: list[JournalEntry] = field(default_factory=list)
    submissions: dict[str, str] = field(default_factory=dict)
    is_last: bool = False


@dataclass
class Stored:
    """Answers each report, and each log chunk."""

    log_bytes: int = 0  # The chunk's size, without its header.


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
    """Returns None for a message from a newer version, and raises ValueError for a malformed one."""
    try:
        data = json.loads(text)
        kind = _MESSAGES.get(data["type"])
        return build(kind, data) if kind else None
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"malformed message: {error!r}") from None


def build(kind: Any, data: Any) -> Any:
    """Makes a value of an annotated type from decoded JSON."""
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
