"""The states of an allocation inside its supervisor, and the time that it spends in those before `run`."""

import enum
import time

from skyweb.protocol import Startup


class State(enum.IntEnum):
    """An allocation's state inside its supervisor. The server sees only the coarser `protocol.Phase`."""

    NEW = enum.auto()
    FETCHING = enum.auto()  # The data process, if the job needs one, fetches its files and image.
    PREPARING = enum.auto()  # The runtime gets ready, for example by starting a container.
    RESTORING = enum.auto()  # A step in the job puts its saved environments in place.
    SETUP = enum.auto()
    SAVING_ENVIRONMENTS = enum.auto()  # A step in the job saves those that `setup` built, or checks those restored.
    SAVING_IMAGE = enum.auto()  # The data process saves the container of a pool's setup as the pool's image.
    READY = enum.auto()  # `setup` is done, and the allocation waits until the server wants `run` to start.
    RUNNING = enum.auto()
    STOPPING = enum.auto()  # Waits for the job's processes to exit, the data process to flush, and `Ending.confirm_at`.
    CLOSING = enum.auto()  # The runtime releases what it has set up.
    ENDED = enum.auto()


MOVES = {
    State.NEW: (State.FETCHING, State.STOPPING),
    State.FETCHING: (State.PREPARING, State.STOPPING),
    State.PREPARING: (State.RESTORING, State.SETUP, State.STOPPING),
    State.RESTORING: (State.SETUP, State.STOPPING),
    State.SETUP: (State.SAVING_ENVIRONMENTS, State.SAVING_IMAGE, State.READY, State.STOPPING),
    State.SAVING_ENVIRONMENTS: (State.READY, State.STOPPING),
    State.SAVING_IMAGE: (State.READY, State.STOPPING),
    State.READY: (State.RUNNING, State.STOPPING),
    State.RUNNING: (State.STOPPING,),
    State.STOPPING: (State.CLOSING,),
    State.CLOSING: (State.ENDED,),
    State.ENDED: (),
}
# The field of `Startup` that each state's time counts towards.
_TIMED = {
    State.FETCHING: "files",
    State.PREPARING: "container",
    State.RESTORING: "files",
    State.SETUP: "setup",
    State.SAVING_ENVIRONMENTS: "saving",
    State.SAVING_IMAGE: "saving",
}


class StartupTimer:
    def __init__(self, in_container: bool) -> None:
        self.startup = Startup()
        self._in_container, self._since = in_container, 0.0

    def leave(self, state: State) -> bool:
        """Counts the time since the last call towards `state`, and returns whether that is one before `run`."""
        now, name = time.monotonic(), _TIMED.get(state)
        if name:
            name = "files" if name == "container" and not self._in_container else name
            setattr(self.startup, name, round(getattr(self.startup, name) + now - self._since, 3))
        self._since = now
        return bool(name)
