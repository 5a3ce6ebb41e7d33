"""The process that brings a job's code, data and image, tends its mounts, and clears up after it.

It is a child of the supervisor, so it may block, and it outlives the agent. It is spared when the job is stopped,
since cached writes have yet to be sent then. Orders are single bytes, and each answer is a line of JSON.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from skyweb import archive
from skyweb.agent.data import named_buckets, volumes
from skyweb.agent.data.buckets import Store
from skyweb.agent.data.checkout import Checkout
from skyweb.agent.data.mounts import Mounted, flush_shared
from skyweb.agent.runtime import images
from skyweb.agent.runtime.base import Completed, Event, Failed, RuntimeContext
from skyweb.agent.runtime.home import Bind, Home
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.runtime.stopper import HELPER_EXIT_TIMEOUT
from skyweb.agent.system import processes, space
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.folder import secrets_folder
from skyweb.protocol import Assignment, Bucket, Cause, Mount

STOP_CHECK_INTERVAL = 0.2
_SAVE_IMAGE, _EXIT = b"i", b"l"
_IN_THE_WAY = (NotADirectoryError, IsADirectoryError, FileExistsError, shutil.Error)


class DataProcess:
    """The supervisor's handle on the data process. Like a runtime, it starts work and reports results from `poll`."""

    def __init__(self, context: RuntimeContext) -> None:
        self.pid: int | None = None  # Set while the process exists.
        self.binds: list[Bind] = []  # This and `image_id` are known once the fetch has completed.
        self.image_id = ""
        self._context = context
        self._socket: socket.socket | None = None
        self._unread = b""
        self._grace: float | None = None  # Seconds that it may take to flush, or None for no limit.
        self._stopped_at: float | None = None
        self._terminated_at: float | None = None

    def start_if_needed(self) -> bool:
        """Returns whether the job needs a data process. If so, `poll` reports `Completed` once all is fetched."""
        settings, assignment, home = self._context.settings, self._context.assignment, self._context.home
        has_data = assignment.mounts or assignment.git or assignment.buckets or assignment.volumes
        if not (has_data or assignment.secret_files or assignment.image or assignment.pool_mounts):
            return False
        ours, theirs = socket.socketpair()
        self.pid = os.fork() or _serve(_Errands(settings, assignment, home), theirs, self._context.output)
        theirs.close()
        ours.setblocking(False)
        self._socket = ours
        return True

    @property
    def has_image_to_save(self) -> bool:
        """Whether this is a pool's setup in a container, which the pool's jobs will start from."""
        return self._context.home.contained and self._context.assignment.prepares_home

    def save_image(self) -> None:
        """Saves the container as the pool's image. `poll` then reports `Completed`."""
        self._send(_SAVE_IMAGE)

    @property
    def descriptors(self) -> list[int]:
        return [self._socket.fileno()] if self._socket else []

    @property
    def next_poll_at(self) -> float | None:
        return time.monotonic() + STOP_CHECK_INTERVAL if self._stopped_at and self.pid else None

    def poll(self, exit_codes: Mapping[int, int], job_has_started: bool) -> list[Event]:
        """Returns `Completed` and `Failed` events. `Failed` has no detail after an interruption that lost no data."""
        if not (self._socket and self.pid):
            return []
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 16):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        events = [self._handle_reply(json.loads(line)) for line in lines]
        if self.pid in exit_codes:
            processes.send(-self.pid, signal.SIGKILL)  # Its process group may still hold rclone or git.
            if exit_codes[self.pid]:
                cause = Cause.VANISHED if job_has_started else Cause.LAUNCH_FAILED
                events.append(Failed(cause, "its mounts' process was killed"))
            self._socket.close()
            self._socket = self.pid = None
        return events

    def limit_grace(self, grace: float) -> None:
        """Limits the flush that follows `stop`. There is no limit after a script's own exit."""
        self._grace = grace if self._grace is None else min(grace, self._grace)

    def stop(self, at_once: bool) -> None:
        """Asks the process to flush and exit, and later sends SIGTERM and SIGKILL. Call it until `pid` is None."""
        assert self.pid
        now, grace = time.monotonic(), 0 if at_once else self._grace
        if not self._stopped_at:
            self._stopped_at = now
            self._send(_EXIT)
        if self._terminated_at:
            if now >= self._terminated_at + HELPER_EXIT_TIMEOUT:
                processes.send(self.pid, signal.SIGKILL)
        elif grace is not None and now >= self._stopped_at + grace:
            self._terminated_at = now
            processes.send(self.pid, signal.SIGTERM)

    def _send(self, command: bytes) -> None:
        assert self._socket
        with contextlib.suppress(OSError):
            self._socket.send(command)

    def _handle_reply(self, reply: dict[str, Any]) -> Event:
        if "cause" in reply:
            return Failed(Cause(reply["cause"]), reply["detail"])
        if "binds" in reply:
            self.binds, self.image_id = [Bind(*bind) for bind in reply["binds"]], reply["image"]
        return Completed()


def _serve(errands: "_Errands", line: socket.socket, output: int) -> NoReturn:
    def answer(**fields: Any) -> None:
        line.sendall(json.dumps(fields).encode() + b"\n")

    def interrupt(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    arrived = False
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, interrupt)
        os.dup2(output, 1)
        os.closerange(3, line.fileno())  # The supervisor's socket must close when the supervisor dies.
        os.closerange(line.fileno() + 1, 1024)
        with errands.cleanup:
            answer(**errands.arrive())
            arrived = True
            while errands.must_stay:
                while not select.select([line], [], [], 1 if errands.mounted else None)[0]:
                    errands.check()
                if line.recv(1) != _SAVE_IMAGE:
                    break
                errands.keep_image()
                answer()
            errands.flush()
    except BaseException as error:
        answer(cause=Cause.UNSAVED if arrived else errands.blame(error), detail=str(error) or errands.shortfall)
    finally:
        os._exit(0)


def _cache_of(slot: Path) -> Path:
    return slot.parent.with_name("caches") / slot.name


class _Errands:
    def __init__(self, settings: WorkerSettings, assignment: Assignment, home: Home) -> None:
        self.cleanup = contextlib.ExitStack()
        self.must_stay = bool(assignment.buckets or assignment.secret_files or assignment.volumes or home.contained)
        self.mounted: list[Mounted] = []
        self.shortfall = ""
        self._settings, self._assignment, self._home, self._user = settings, assignment, home, settings.user
        self._variables = assignment.env | assignment.secrets
        self._binds: list[Bind] = []
        self._pool_caches: list[Path] = []
        self._slots, self._has_secrets = 0, False

    def arrive(self) -> dict[str, Any]:
        settings, assignment, home = self._settings, self._assignment, self._home
        pool_binds = Path(settings.jobs, "pool-mounts.json")
        if assignment.pool_mounts:
            self._binds = [Bind(*bind) for bind in json.loads(pool_binds.read_text())]
            if gone := [bind.destination for bind in self._binds if not os.path.exists(bind.source)]:
                raise OSError(f"the pool's mount at {gone[0]} is gone from this worker")
            caches = (_cache_of(Path(bind.source)) for bind in self._binds if os.path.ismount(bind.source))
            self._pool_caches = [cache for cache in caches if cache.is_dir()]
            self.must_stay |= bool(self._pool_caches)
        if assignment.git:
            self._clone()
        for mount in sorted(assignment.mounts, key=lambda mount: mount.destination.count("/")):
            if mount.destination.startswith("~") or settings.image:
                home.unpack(mount)
            else:
                self._unpack(mount, slot := self._slot())
                self._attach(self._hand_over(slot), mount.destination)
        for volume in assignment.volumes:
            below = Path(volume.sub_path).parts  # The job user can change these, so no link among them is followed.
            top = Path(volumes.locate(settings, volume), *[".."] * len(below))
            source = Path(os.path.realpath(os.path.normpath(top)), *below)
            self._attach(source, volume.destination, in_reach=not self._user.separate)
        for bucket in assignment.buckets:
            self._bring(bucket)
        for number, (destination, name) in enumerate(assignment.secret_files.items()):
            self._attach(Path(self._keep_secret(str(number), assignment.secrets[name], for_job=True)), destination)
        image = images.obtain(settings, assignment, self._keep_secret) if home.contained else ""
        Path(secrets_folder(settings.tag, assignment.id), "config.json").unlink(missing_ok=True)
        if assignment.prepares_home:
            pool_binds.write_text(json.dumps(self._binds))
        return {"binds": self._binds, "image": image}

    def blame(self, error: BaseException) -> Cause:
        if space.is_disk_full(error):
            return Cause.NO_ROOM
        if not isinstance(error, (Unavailable, archive.ArchiveError, *_IN_THE_WAY)):
            return Cause.LAUNCH_FAILED
        # What an earlier attempt could reach is more likely down for a while than wrong, so it is tried again.
        passing = isinstance(error, Unavailable) and self._variables.get("SKYWEB_ATTEMPT", "1") != "1"
        return Cause.LAUNCH_FAILED if passing else Cause.BAD_FILES

    def check(self) -> None:
        for mounted in self.mounted:
            mounted.check()

    def keep_image(self) -> None:
        images.keep_for_pool(self._settings, self._assignment.id)

    def flush(self) -> None:
        self.check()
        for mounted in self.mounted:
            mounted.flush()
        for cache in self._pool_caches:
            flush_shared(cache)

    def _clone(self) -> None:
        assert self._assignment.git
        with self._user.acting():
            os.makedirs(self._home.workdir, exist_ok=True)
        key = self._variables.get("GIT_SSH_KEY", "").replace("\r\n", "\n").strip()
        path = key and self._keep_secret("git-key", key + "\n", for_job=True)
        Checkout(self._settings, self._assignment.git, self._home.workdir, self._variables, path).make(
            self._assignment.id
        )
        if path:
            os.unlink(path)

    def _bring(self, bucket: Bucket) -> None:
        store = Store(bucket, self._variables, self._settings.own_environment)
        if bucket.claim or bucket.erase:
            named_buckets.prepare(bucket, store.remote.path, store.rclone, self._unpack_within)
        if bucket.erase:
            return
        store.check()
        slot = self._slot()
        if bucket.mode == "COPY":
            store.copy(slot)
            self._hand_over(slot)
            if bucket.destination.startswith("~") or self._settings.image:
                self._move(slot, self._home.locate(bucket.destination))
                return
        else:
            for_others = self._user.separate or (self._home.contained and self._settings.engine_kind == "docker")
            mounted = store.mount(slot, _cache_of(slot), self._user, for_others)
            self.cleanup.callback(self._unmount, mounted)
            mounted.wait()
            self.mounted.append(mounted)
        self._attach(slot, bucket.destination)

    def _unmount(self, mounted: Mounted) -> None:
        mounted.close()
        if mounted.unsent():
            kept = Path(self._settings.jobs, "unsaved", f"{self._assignment.id}-bucket-{mounted.left.parent.name}")
            self.shortfall = f"{mounted.shortfall()} in time; they are in {kept}"
            os.renames(mounted.left, kept)

    def _attach(self, source: Path, destination: str, in_reach: bool = True) -> None:
        """A link does where the place is the job's own anyway, and spares it a namespace."""
        home, path = self._home, self._home.locate(destination)
        if Path(home.folder).is_relative_to(path):
            raise Unavailable(f"a mount at {destination} would hide the job's own folder on this worker")
        can_bind = home.contained or self._settings.namespaces
        if can_bind and not (in_reach and destination.startswith("~") and home.owns(path)):
            self._binds.append(Bind(str(source), str(path)))
            return
        if not destination.startswith("~") and not self._settings.image:
            raise OSError(f"this worker cannot make the mount namespace that {destination} needs")
        with self._user.acting():
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # An empty folder, or what a killed job left.
                path.unlink() if path.is_symlink() and not path.exists() else path.rmdir()
            if os.path.lexists(path):
                raise Unavailable(f"cannot mount at {destination}, since something is already there")
            path.symlink_to(source)
        self.cleanup.callback(self._unlink, path)
        self._binds.append(Bind(str(source), str(source)))

    def _unlink(self, path: Path) -> None:
        with self._user.acting(), contextlib.suppress(OSError):
            path.unlink()

    def _move(self, slot: Path, path: Path) -> None:
        with self._user.acting():
            path.parent.mkdir(parents=True, exist_ok=True)
            if slot.is_dir():
                shutil.copytree(slot, path, copy_function=shutil.move, dirs_exist_ok=True)
            else:
                shutil.copyfile(slot, path)

    def _slot(self) -> Path:
        """In a folder that the job user cannot change, so that what is mounted is what was put there."""
        self._slots += 1
        Path(self._home.folder, "mounts").mkdir(exist_ok=True)
        return Path(self._home.folder, "mounts", str(self._slots))

    def _hand_over(self, slot: Path) -> Path:
        if slot.is_symlink():
            raise Unavailable("a link cannot be mounted by itself")
        if self._user.separate:  # From the inside out, so that the user can swap nothing that is still to come.
            for parent, folders, files in os.walk(slot, topdown=False):
                for name in folders + files:
                    os.lchown(f"{parent}/{name}", self._user.uid, self._user.gid)
            self._user.give(str(slot))
        return slot

    def _unpack(self, mount: Mount, path: Path) -> None:
        packed = Path(self._settings.folder, "uploads", mount.digest)
        archive.unpack(packed, path, path.parent, space.SpaceCheck(self._settings.jobs))

    def _unpack_within(self, mount: Mount, folder: Path) -> None:
        self._unpack(mount, Path(folder, mount.destination[2:]))

    def _keep_secret(self, name: str, text: str, for_job: bool = False) -> str:
        folder = secrets_folder(self._settings.tag, self._assignment.id)
        if not self._has_secrets:
            shutil.rmtree(folder, ignore_errors=True)
            os.mkdir(folder, 0o711)
            self._has_secrets = True
            self.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(os.fsencode(text))
            if for_job:
                self._user.give(file.fileno())
        return f"{os.path.realpath(folder)}/{name}"
