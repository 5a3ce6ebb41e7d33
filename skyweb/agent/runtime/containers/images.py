"""Pulls, saves and removes images, and removes leftover containers, with Docker or Podman.

An image that a job pulled with its own login is private. Several agents may share one engine, so this is recorded in
the engine: the image gets a mark, which is an extra name, for each user whom the registry has let pull it. During the
pull, an empty volume stands in for the mark. A pool's saved image is private too, since its name counts as a mark.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from skyweb.agent.runtime.containers.registry import Source, repository
from skyweb.agent.system import commands
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment

ENGINE_FILE = "engine"  # A file in the jobs folder that holds the path of `docker` or `podman`, once a job has used it.
# A subfolder of the jobs folder, with a stamp file for each image that a job pulled. The file holds the image's name,
# and its mtime is when the image was last used.
PULLED_FOLDER = "images"
MIN_UNUSED_SECONDS = 3600  # An image used more recently is not removed, since its container may not have started yet.
_MARK = re.compile(r"localhost/skyweb-[0-9a-f]{16}-")
# $1 is the job user's ids, $2 its name, and the rest are folders. For an unknown user, Podman would mount a passwd.
_OWN_SCRIPT = r"""
owner=$1 name=$2; shift 2
[[ $(</etc/passwd) == *:x:${owner%:*}:* ]] || echo "$name:x:$owner::/:$BASH" >>/etc/passwd
find / -xdev -type d ! -user "${owner%:*}" -exec chown -h "$owner" {} +
find "$@" /var/log /var/lib/apt /var/cache/apt /lib/apk /usr/lib/sysimage -xdev ! -type d ! -user "${owner%:*}" \
    ! -path '/var/lib/dpkg/info/*' -exec chown -h "$owner" {} +
exit 0
"""
_OWNING_PROCESSES = 100


class _Image(NamedTuple):
    id: str
    names: list[str]  # By tag and by digest, without the marks.
    marks: list[str]

    @property
    def hex(self) -> str:
        return self.id.removeprefix("sha256:")


class _Engine:
    """Runs `docker` or `podman`."""

    def __init__(self, path: str, environment: dict[str, str] | None = None) -> None:
        self._path, self._environment = path, environment

    def __call__(self, *arguments: str, failure: str = "") -> str:
        """Returns the output. An error is ignored, unless `failure` gives the words for an OSError."""
        command = [self._path, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=self._environment, timeout=600)
        if failure and done.returncode:
            raise OSError(f"{failure}: {commands.reason(done.stderr)}")
        return done.stdout

    def inspect(self, name: str) -> _Image | None:
        for found in json.loads(self("image", "inspect", name) or "[]"):
            tags, digests = found.get("RepoTags") or [], found.get("RepoDigests") or []
            names = [name for name in (*tags, *digests) if not _MARK.match(name)]
            return _Image(found["Id"], names, [name for name in tags if _MARK.match(name)])
        return None

    def remove(self, image: _Image) -> None:
        """The engine refuses to remove the last name of an image that is in use, so the marks go last."""
        # An `owned_copy` that stayed would keep the image in the engine, without its marks.
        listed = self("images", "--format={{.Repository}}:{{.Tag}}").split()
        for copy in (name for name in listed if _MARK.match(name) and re.search(f"-owned:.*-{image.hex}$", name)):
            self("rmi", copy)
            if self.inspect(copy):
                return
        names = [*image.names, *image.marks] if image.marks else [image.id]
        self("rmi", *names)


def container_name(tag: str, allocation: int | str) -> str:
    return f"skyweb-{tag}-{allocation}"


def pool_image(tag: str) -> str:
    return f"localhost/skyweb-{tag}-pool"


def ensure_image(settings: WorkerSettings, assignment: Assignment, write_secret: Callable[[str, str], str]) -> str:
    """Returns the id of the job's image.

    An image that the worker already has is pulled again only if its tag is `latest`, or if it is another user's.
    """
    if not settings.engine:
        raise OSError("this worker has neither Docker nor Podman")
    Path(settings.jobs, ENGINE_FILE).write_text(settings.engine)
    engine = _Engine(settings.engine, settings.agent_environment)
    if assignment.pool_image:
        if not (saved := engine.inspect(pool_image(settings.tag))):
            raise OSError("the image that the pool's setup made is no longer on this worker")
        return saved.id
    source, owner = Source(settings, assignment), f"localhost/skyweb-{settings.tag}-user-{assignment.owner or 'none'}"
    if _MARK.match(source.name):
        raise Unavailable(f"{source.name} is a name that skyweb keeps for its own use; name an image in a registry")
    present = _usable_image(settings, engine, source.local_name, owner)
    if present and not re.search(r"(^|/)[^/:@]+(:latest)?$", assignment.image):
        return _record_use(settings, present)
    try:
        return _Pull(settings, assignment, engine, source).run(owner, source.pull_environment(write_secret))
    except Unavailable:
        if not present:
            raise
    commands.write_notice(f"using this worker's copy of {assignment.image}")
    return _record_use(settings, present)


class _Pull:
    """Pulls an image, and marks it if it is private."""

    def __init__(self, settings: WorkerSettings, assignment: Assignment, engine: _Engine, source: Source) -> None:
        self._settings, self._engine, self._source, self._written = settings, engine, source, assignment.image
        self._volume = f"{_pending_prefix(source.name)}{settings.tag}-{assignment.id}"
        self._had = set(engine("images", "--all", "--quiet", "--no-trunc").replace("sha256:", "").split())

    def run(self, owner: str, environment: dict[str, str]) -> str:
        engine, source = self._engine, self._source
        if source.has_login:
            engine("volume", "create", self._volume, failure="cannot mark the image as private")
        try:
            image = self._download(environment)
        except BaseException:
            # An interrupted pull may have stored the image, but it does not show that the registry accepts this user.
            stored = engine.inspect(source.name)
            self._finish(stored if stored and stored.hex not in self._had else None, f"{owner}-unproven")
            raise
        self._finish(image, owner)
        return image.id

    def _download(self, environment: dict[str, str]) -> _Image:
        """An engine downloads nothing if it has the id that a registry names, and any registry can name any id.

        So a private image that came from another repository is removed, and this registry must send it.
        """
        engine, source = self._engine, self._source
        for may_remove in (True, False):
            commands.run_logged(source.pull_command, f"cannot pull {self._written}", env=environment)
            if not (image := engine.inspect(source.name)):
                raise OSError(f"{self._written} was removed from this worker as soon as it was pulled")
            if not image.marks or any(f":{_repository_key(source.name)}-" in mark for mark in image.marks):
                return image
            if not may_remove or any("-pool:" in mark for mark in image.marks):
                break
            engine.remove(image)
            self._had.discard(image.hex)
        engine("rmi", source.name)
        raise Unavailable(f"{self._written} is in use on this worker as a private image from another repository")

    def _finish(self, image: _Image | None, owner: str) -> None:
        source = self._source
        if image:
            is_new = image.hex not in self._had or _has_unknown_owner(self._settings, image)
            if image.marks or (source.has_login and is_new):
                mark = f"{owner}:{_repository_key(source.name)}-{image.hex}"
                self._engine("tag", image.id, mark, failure="cannot mark the image as private")
            _record_use(self._settings, image, source.name if is_new else "")
        if source.has_login:
            self._engine("volume", "rm", self._volume)


def owned_copy(settings: WorkerSettings, allocation: int, image: str, with_files: Sequence[str]) -> str:
    """Returns the id of a copy of an image in which the job user owns every folder, and the files in `with_files`.

    The job then needs no root to install packages. The container that makes the copy runs the image's own programs as
    root, so it gets no mounts and no network. The copy's name is a mark, so no job can ask for it.
    """
    engine, user = _Engine(settings.engine, settings.agent_environment), settings.user
    name = f"localhost/skyweb-{settings.tag}-owned:{user.uid}-{image.removeprefix('sha256:')}"
    with open(Path(settings.jobs, f"{PULLED_FOLDER}.lock"), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, int(image[-7:], 16))  # Each image has a byte of its own.
        if not (copy := engine.inspect(name)):
            commands.write_notice("preparing the image for sudo, once on this worker")
            container = container_name(settings.tag, allocation)
            options = [f"--name={container}", "--user=0:0", "--network=none", "--security-opt=no-new-privileges"]
            options += ["--cap-drop=ALL", "--cap-add=CHOWN", "--cap-add=DAC_OVERRIDE", "--cap-add=FOWNER"]
            options += [f"--pids-limit={_OWNING_PROCESSES}", "--log-driver=none", "--entrypoint=bash"]
            script = ["-c", _OWN_SCRIPT, "skyweb", f"{user.uid}:{user.gid}", user.name, *with_files]
            try:
                engine("run", *options, image, *script, failure="cannot prepare the image for sudo")
                engine("commit", container, name, failure="cannot prepare the image for sudo")
            except OSError as error:
                raise Unavailable(str(error)) from None
            finally:
                engine("rm", "--force", "--volumes", container)
            if not (copy := engine.inspect(name)):
                raise OSError("the image that was prepared for sudo was removed at once")
        return _record_use(settings, copy, name)


def remove_image(stamp: Path) -> None:
    """Removes the image that `stamp` is named after, and then `stamp`, unless the image was used recently."""
    if time.time() - stamp.stat().st_mtime < MIN_UNUSED_SECONDS:
        return
    engine = _Engine((stamp.parent.parent / ENGINE_FILE).read_text())
    with contextlib.suppress(subprocess.TimeoutExpired):
        if image := engine.inspect(stamp.name):
            engine.remove(image)
        if not engine.inspect(stamp.name):
            stamp.unlink()


def save_pool_image(settings: WorkerSettings, allocation: int) -> None:
    command = [settings.engine, "commit", container_name(settings.tag, allocation), pool_image(settings.tag)]
    commands.run(command, "cannot save the container of the pool's setup as an image", env=settings.agent_environment)


def start_container_removal(settings: WorkerSettings, allocation: int) -> int:
    """Returns the pid of the child process that removes the allocation's container. Raises OSError."""
    command = [settings.engine, "rm", "--force", "--volumes", container_name(settings.tag, allocation)]
    no_output = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_WRONLY, 0) for descriptor in (1, 2)]
    return os.posix_spawn(settings.engine, command, settings.agent_environment, file_actions=no_output)


def remove_leftovers(jobs: str | Path, tag: str, live: Callable[[], Collection[int]] | None = None) -> None:
    """Removes the containers that killed supervisors left.

    `live` returns the allocations whose containers must stay. Without `live`, this worker's private images go too.
    """
    try:
        engine = Path(jobs, ENGINE_FILE).read_text()
        listing = [engine, "ps", "--all", "--format={{.Names}}", f"--filter=name={container_name(tag, '')}"]
        names = set(subprocess.run(listing, capture_output=True, text=True, timeout=60).stdout.split())
        if names := names - {container_name(tag, allocation) for allocation in (live() if live else ())}:
            subprocess.run([engine, "rm", "--force", "--volumes", *names], capture_output=True, timeout=120)
        if not live:
            subprocess.run([engine, "rmi", pool_image(tag)], capture_output=True, timeout=120)
            for stamp in Path(jobs, PULLED_FOLDER).glob("*"):
                image = _Engine(engine).inspect(stamp.name)
                if image and image.marks and all(tag in mark for mark in image.marks):
                    _Engine(engine).remove(image)
    except (OSError, subprocess.TimeoutExpired):
        return


def _usable_image(settings: WorkerSettings, engine: _Engine, name: str, owner: str) -> _Image | None:
    """Returns the worker's image of this name, digest or id, if `owner` may use it without asking a registry."""
    image = engine.inspect(name)
    if image and not image.marks:
        pending = engine("volume", "ls", "--quiet", failure="cannot tell whether the image is private")
        if not image.names or any(_pending_prefix(name) in pending for name in image.names):
            return None
        image = engine.inspect(image.id)  # A pull marks its image before it removes its volume.
    if image and image.marks:
        return image if any(mark.startswith(f"{owner}:") for mark in image.marks) else None
    return None if not image or _has_unknown_owner(settings, image) else image


def _has_unknown_owner(settings: WorkerSettings, image: _Image) -> bool:
    """Whether the image was pulled by an earlier release, which left its stamp file empty and set no marks."""
    stamp = Path(settings.jobs, PULLED_FOLDER, image.id)
    return stamp.exists() and not stamp.stat().st_size


def _repository_key(name: str) -> str:
    return hashlib.sha256(repository(name).encode()).hexdigest()[:32]


def _pending_prefix(name: str) -> str:
    return f"skyweb-pull-{_repository_key(name)}-"


def _record_use(settings: WorkerSettings, image: _Image, pulled_as: str = "") -> str:
    """Records that the image was just used, and returns its id.

    An image that no job pulled gets no stamp file, so the agent never removes it.
    """
    stamp = Path(settings.jobs, PULLED_FOLDER, image.id)
    if pulled_as:
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(pulled_as)
    elif stamp.exists():
        stamp.touch()
    return image.id
