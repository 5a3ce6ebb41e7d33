"""The interface of a runtime: the place where an allocation's scripts run."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple

from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.resources import SupervisorResources
from skyweb.agent.runtime.stopper import Stopper
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment, Cause


class RuntimeContext(NamedTuple):
    """What every runtime needs to know about its allocation."""

    settings: WorkerSettings
    assignment: Assignment
    home: Home
    output: int  # The write end of the pipe that feeds the job's log.
    resources: SupervisorResources


class Completed:
    """An event: slow work has succeeded, such as starting a container, fetching data or saving an image."""


class ScriptExited(NamedTuple):
    code: int  # 128 + N for signal N, as in a shell.
    out_of_memory: bool  # The kernel killed one of the job's processes for lack of memory.


class Failed(NamedTuple):
    """The allocation cannot go on, for a reason other than its script's exit."""

    cause: Cause
    detail: str


class StartFailed(NamedTuple):
    """A script could not begin. The error is one that `Runtime.start` could have raised."""

    error: Exception


Event = Completed | ScriptExited | Failed | StartFailed


class Runtime(ABC):
    """Runs the scripts of one allocation, one at a time.

    The supervisor calls `prepare`, then `start` for each script, then `stop` and `close`. It has a single thread, so
    no method may wait for slow work: a method begins the work, and `poll` reports the result.
    """

    def __init__(self, context: RuntimeContext) -> None:
        self._context = context

    @abstractmethod
    def prepare(self) -> bool:
        """Sets up what the scripts share. Returns True if that is done; otherwise `poll` will report `Completed`."""

    @abstractmethod
    def start(self, stage: str) -> None:
        """Starts the `setup` or `run` script, or one of `Home.steps`. `poll` will report `ScriptExited`.

        Like `prepare`, it raises OSError, ValueError or Unavailable if it cannot begin.
        """

    @property
    def descriptors(self) -> list[int]:
        """The supervisor calls `poll` when one of these is readable, when a child exits, and at `next_poll_at`."""
        return []

    @property
    def job_folder(self) -> str:
        """A path through which the supervisor's changes to the job's folder reach the job."""
        return self._context.home.folder

    @property
    @abstractmethod
    def has_processes(self) -> bool:
        """Whether any of the job's processes may be left. `poll` must be called when that changes."""

    @property
    @abstractmethod
    def next_poll_at(self) -> float | None:
        """When the supervisor must next call `poll`, on the monotonic clock. None if no timer is needed."""

    @property
    @abstractmethod
    def may_handle_term(self) -> bool:
        """Whether the latest script may have caught SIGTERM, in which case its exit code would not show the signal."""

    @abstractmethod
    def poll(self, ready: Collection[int], exit_codes: Mapping[int, int]) -> list[Event]:
        """Returns what has happened since the last call.

        `ready` has those of `descriptors` that are readable, and `exit_codes` the children that have been reaped.
        """

    def stop(self, grace: float, script_exited: bool) -> Stopper:
        """Returns the `Stopper` that ends the job's processes. A second call starts the sequence of signals again."""
        return Stopper(self._context.resources.children, grace, script_exited)

    @abstractmethod
    def close(self) -> bool:
        """Releases what `prepare` set up, once no process is left. Call it after each `poll` until it returns True."""
