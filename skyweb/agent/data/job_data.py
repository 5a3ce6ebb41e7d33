"""Puts one job's code, data, secret files and image in place, and cleans them up."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from skyweb.agent.data import in_place, named_buckets, tools, unpacking, volumes
from skyweb.agent.data.buckets import BucketClient
from skyweb.agent.data.checkout import Checkout
from skyweb.agent.data.confined import Confined
from skyweb.agent.data.mounts import BucketMount, PoolMount
from skyweb.agent.runtime.containers import images
from skyweb.agent.runtime.environments import reuse
from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.pool.layers import PoolLayers
from skyweb.agent.runtime.sudo import preparation
from skyweb.agent.sandbox import policy
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.system import space, upload_cache
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.folder import UNSAVED, secrets_folder, unmount
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment, Bucket, Cause, Mount, Volume
from skyweb.snapshots.chunks import SnapshotError

_IN_THE_WAY = (NotADirectoryError, IsADirectoryError, FileExistsError, shutil.Error)
_UNPINNED = "pool-mounts.unpinned"  # A file in the jobs folder, if a job could replace the source of a pool's mount.
_NO_SUB_PATH = "a container gets a volume's sub_path only from an agent that runs as root; mount the whole volume"


class JobData:
    """Fetches, mounts and cleans up one job's data. Its methods block, so only the data process calls them."""

    def __init__(self, settings: WorkerSettings, assignment: Assignment, home: Home, layers: PoolLayers) -> None:
        self.cleanup = contextlib.ExitStack()
        # Whether the data process must keep running after `fetch`, to watch mounts or to clean up when the job ends.
        self.must_stay = bool(assignment.buckets or assignment.secret_files or assignment.volumes or home.in_container)
        self.mounted: list[BucketMount] = []
        self.unsent_message = ""  # An error message, set if unmounting found writes that never reached their bucket.
        self._settings, self._assignment, self._home, self._user = settings, assignment, home, settings.user
        self._layers = layers
        self._variables = assignment.env | assignment.secrets
        self._uploads = Path(settings.folder, "uploads")
        self._binds: list[Bind] = []
        # Whether absolute destinations are made in the worker's own container, for lack of mounts.
        self._is_in_place = bool(settings.image) and not home.has_mounts
        self._pool_mounts: list[PoolMount] = []
        self._slot_count, self._has_secrets_folder = 0, False

    def fetch(self) -> dict[str, Any]:
        """Fetches the job's code, data and image, and returns the bind mounts and image id that the runtime needs."""
        with upload_cache.in_use(self._uploads, self._assignment.digests):
            return self._fetch()

    def cause_of(self, error: BaseException) -> Cause:
        """Returns the cause with which an error in `fetch` ends the allocation."""
        if space.is_disk_full(error):
            return Cause.NO_ROOM
        if isinstance(error, preparation.NoRoot):
            return Cause.NO_TOOL
        if not isinstance(error, (Unavailable, SnapshotError, *_IN_THE_WAY)):
            return Cause.LAUNCH_FAILED
        # After the first attempt, an unreachable repository, bucket or image is more likely an outage than a mistake in
        # the task file. LAUNCH_FAILED lets the task be tried again.
        is_temporary = isinstance(error, Unavailable) and self._variables.get("SKYWEB_ATTEMPT", "1") != "1"
        return Cause.LAUNCH_FAILED if is_temporary else Cause.BAD_FILES

    def check(self) -> None:
        for mounted in self.mounted:
            mounted.check()

    def save_image(self) -> None:
        images.save_pool_image(self._settings, self._assignment.id)

    def flush(self) -> None:
        """Waits until the job's writes have reached their buckets. Raises Unavailable if some cannot."""
        self.check()
        for mounted in self.mounted:
            mounted.flush()
        for shared in self._pool_mounts:
            shared.flush()

    def _fetch(self) -> dict[str, Any]:
        settings, assignment, home = self._settings, self._assignment, self._home
        pool_binds = Path(settings.jobs, "pool-mounts.json")
        self._layers.clear()
        if assignment.prepares_home:
            Path(settings.jobs, _UNPINNED).unlink(missing_ok=True)
        if assignment.pool_mounts:
            if home.in_container and Path(settings.jobs, _UNPINNED).exists():
                raise Unavailable(_NO_SUB_PATH)
            self._binds = self._inherited([Bind(*bind) for bind in json.loads(pool_binds.read_text())])
            if gone := [bind.destination for bind in self._binds if not os.path.exists(bind.source)]:
                raise OSError(f"the pool's mount at {gone[0]} is gone from this worker")
            caches = (_cache_folder(Path(bind.source)) for bind in self._binds if os.path.ismount(bind.source))
            self._pool_mounts = [PoolMount(cache) for cache in caches if cache.is_dir()]
            self.must_stay |= bool(self._pool_mounts)
        if assignment.git:
            self._clone()
        for mount in sorted(assignment.mounts, key=lambda mount: mount.destination.count("/")):
            if mount.destination.startswith("~") or self._is_in_place:
                self._reserve(mount.destination)
                self._binds += unpacking.unpack(home, mount)
            else:
                self._unpack(mount, slot := self._new_slot())
                self._attach(self._chown_tree(slot), mount.destination)
        for volume in assignment.volumes:
            self._attach(self._locate(volume), volume.destination, user_can_reach=not self._user.separate)
        for bucket in assignment.buckets:
            self._fetch_bucket(bucket)
        for number, (destination, name) in enumerate(assignment.secret_files.items()):
            self._attach(Path(self._write_secret(str(number), assignment.secrets[name], for_job=True)), destination)
        image = images.ensure_image(settings, assignment, self._write_secret) if home.in_container else ""
        Path(secrets_folder(settings.tag, assignment.id), "config.json").unlink(missing_ok=True)
        if home.in_container:
            tools.prefetch(home)
        image = preparation.prepare(home, image)
        decision, binds = reuse.prepare(home, image)
        self._layers.prepare()
        if assignment.prepares_home:
            pool_binds.write_text(json.dumps(self._binds))
        return {
            "binds": self._binds + binds,
            "image": image,
            "environments": vars(decision),
            "layer": home.workdir_layer,
        }

    def _inherited(self, binds: list[Bind]) -> list[Bind]:
        """Moves the mounts in the pool's home to the job's, less those that an upload of the job replaces."""
        pools, uploads = f"{self._settings.jobs}/home/", {mount.destination for mount in self._assignment.mounts}
        inherited = []
        for bind in binds:
            if not bind.destination.startswith(pools):
                inherited.append(bind)
            elif (destination := "~/" + bind.destination.removeprefix(pools)) not in uploads:
                inherited.append(bind._replace(destination=str(self._home.locate(destination))))
        return inherited

    def _locate(self, volume: Volume) -> Path:
        # Resolve symlinks only down to the volume's root: the job user could put a link inside `sub_path`.
        parts = Path(volume.sub_path).parts
        located = Path(volumes.locate(self._settings, volume), *[".."] * len(parts))
        top = Path(os.path.realpath(os.path.normpath(located)))
        may_be_in_container = self._home.in_container or (self._assignment.prepares_home and self._settings.engine)
        if not (parts and volume.name and may_be_in_container):
            return top.joinpath(*parts)
        if os.geteuid() == 0:
            slot = volumes.pin(top, parts, self._new_slot())
            self.cleanup.callback(unmount, [str(slot)])
            return slot
        if self._home.in_container:
            raise Unavailable(_NO_SUB_PATH)
        Path(self._settings.jobs, _UNPINNED).touch()
        return top.joinpath(*parts)

    def _clone(self) -> None:
        assert self._assignment.git
        self._home.check_within(Path(self._home.workdir))
        with self._user.impersonate():
            os.makedirs(self._home.workdir, exist_ok=True)
        key = self._variables.get("GIT_SSH_KEY", "").replace("\r\n", "\n").strip()
        path = key and self._write_secret("git-key", key + "\n", for_job=True)
        workdir = os.path.realpath(self._home.workdir)
        sandbox = Confined(self._settings, self._assignment, self._home, [workdir, path] if path else [workdir])
        with contextlib.closing(sandbox):
            checkout = Checkout(self._settings, sandbox, self._assignment.git, workdir, self._variables, path)
            checkout.make(self._assignment.id)
        if path:
            os.unlink(path)

    def _fetch_bucket(self, bucket: Bucket) -> None:
        opened = [os.path.realpath(path) for path in policy.opened_by_admin(self._settings, self._assignment)]
        client = BucketClient(bucket, self._variables, self._settings.agent_environment, opened)
        with client.explained():
            if bucket.claim or bucket.erase:
                named_buckets.prepare(bucket, client.remote.path, client.rclone, self._unpack_into)
            if bucket.erase:
                return
            client.check()
        slot = self._new_slot()
        if bucket.mode == "COPY":
            client.copy(slot)
            self._chown_tree(slot)
            if bucket.destination.startswith("~") or self._is_in_place:
                self._reserve(bucket.destination)
                self._move(slot, self._home.locate(bucket.destination))
                return
        else:
            allow_other = self._user.separate or (self._home.in_container and self._settings.engine_kind == "docker")
            mounted = client.mount(slot, _cache_folder(slot), self._user, allow_other)
            self.cleanup.callback(self._unmount, mounted)
            mounted.wait()
            self.mounted.append(mounted)
        self._attach(slot, bucket.destination)

    def _unmount(self, mounted: BucketMount) -> None:
        mounted.close()
        if mounted.count_unsent():
            name = f"{self._assignment.id}-bucket-{mounted.unsent_folder.parent.name}"
            unsaved = Path(self._settings.jobs, UNSAVED, name)
            self.unsent_message = f"{mounted.unsent_message()} in time; they are in {unsaved}"
            os.renames(mounted.unsent_folder, unsaved)
            os.utime(unsaved)

    def _attach(self, source: Path, destination: str, user_can_reach: bool = True) -> None:
        """Makes `source` appear at `destination`, by a bind mount or a symlink.

        A symlink is used inside the job's own home, so that deleting the home's files leaves the source alone, and on a
        worker that cannot make bind mounts.
        """
        home, path = self._home, self._home.locate(destination)
        if home.is_covered_by(destination):
            raise Unavailable(f"a mount at {destination} would hide the job's own folder on this worker")
        if home.has_mounts and not (user_can_reach and destination.startswith("~") and home.may_modify(path)):
            self._binds.append(Bind(str(source), str(path)))
            return
        if not destination.startswith("~") and not self._is_in_place:
            raise OSError(f"this worker cannot make the mount namespace that {destination} needs")
        if not destination.startswith("~"):
            in_place.reserve(self._settings, self._assignment, destination)
        home.check_within(path.parent)
        with self._user.impersonate():
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # Only an empty folder or a killed job's broken link is removed.
                path.unlink() if path.is_symlink() and not path.exists() else path.rmdir()
            if os.path.lexists(path):
                raise Unavailable(f"cannot mount at {destination}, since something is already there")
            path.symlink_to(home.inside(str(source)) if home.has_mounts else source)
        if not home.has_mounts:
            self.cleanup.callback(self._unlink, path, source)
        self._binds.append(Bind(str(source), str(source)))

    def _reserve(self, destination: str) -> None:
        """Lets the job write where its files are about to be copied."""
        if destination.startswith("/") and (real := in_place.reserve(self._settings, self._assignment, destination)):
            self._binds.append(Bind(real, real))

    def _unlink(self, path: Path, source: Path) -> None:
        with self._user.impersonate(), contextlib.suppress(OSError):
            if path.readlink() == source:  # The job may have redirected the path to a file outside its sandbox.
                path.unlink()

    def _move(self, slot: Path, path: Path) -> None:
        self._home.check_within(path)
        for source in slot.rglob("*") if path.is_dir() else ():
            if (target := path / source.relative_to(slot)).is_symlink():
                self._home.check_within(target)
        with self._user.impersonate():
            path.parent.mkdir(parents=True, exist_ok=True)
            if slot.is_dir():
                shutil.copytree(slot, path, copy_function=shutil.move, dirs_exist_ok=True)
            else:
                shutil.copyfile(slot, path)

    def _new_slot(self) -> Path:
        """Returns a new path for the source of a mount, in a folder where the job user cannot replace it."""
        self._slot_count += 1
        Path(self._home.data, "mounts").mkdir(parents=True, exist_ok=True)
        return Path(self._home.data, "mounts", str(self._slot_count))

    def _chown_tree(self, slot: Path) -> Path:
        if slot.is_symlink():
            raise Unavailable("a link cannot be mounted by itself")
        if self._user.separate:
            # Bottom-up, so that the job user cannot replace a path with a link before that path is reached.
            for parent, folders, files in os.walk(slot, topdown=False):
                for name in folders + files:
                    os.lchown(f"{parent}/{name}", self._user.uid, self._user.gid)
            self._user.chown(str(slot))
        return slot

    def _unpack(self, mount: Mount, path: Path) -> None:
        with upload_cache.CachedUpload(self._uploads, mount.digest) as upload:
            upload.unpack(path, path.parent, self._settings.jobs)

    def _unpack_into(self, mount: Mount, folder: Path) -> None:
        self._unpack(mount, Path(folder, mount.destination[2:]))

    def _write_secret(self, name: str, text: str, for_job: bool = False) -> str:
        """Writes a secret to a file that `self.cleanup` removes, and returns the path.

        `for_job` lets the job user read the file.
        """
        folder = secrets_folder(self._settings.tag, self._assignment.id)
        if not self._has_secrets_folder:
            shutil.rmtree(folder, ignore_errors=True)
            os.mkdir(folder, 0o711)
            self._has_secrets_folder = True
            self.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(os.fsencode(text))
            if for_job:
                self._user.chown(file.fileno())
        return f"{os.path.realpath(folder)}/{name}"


def _cache_folder(slot: Path) -> Path:
    """Returns the folder of rclone's cache for the bucket that is mounted at `slot`."""
    return slot.parent.with_name("caches") / slot.name
