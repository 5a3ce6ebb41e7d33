"""Images and leftover containers, in Docker or Podman."""

import base64
import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection
from pathlib import Path

from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system import commands
from skyweb.agent.system.commands import Unavailable
from skyweb.protocol import Assignment

USED = "engine"  # In the jobs' folder: names the engine, once it has been used.
PULLED = "images"  # Beside it: a file for each image that a job has pulled, as old as its last use.
STARTING = 3600  # An image that was asked for this recently may have no container yet.
_HUB = "https://index.docker.io/v1/"


def container_name(tag: str, allocation: int | str) -> str:
    return f"skyweb-{tag}-{allocation}"


def pool_image(tag: str) -> str:
    return f"localhost/skyweb-{tag}-pool"


def obtain(settings: WorkerSettings, assignment: Assignment, keep_secret: Callable[[str, str], str]) -> str:
    """Gives the id of the job's image. One that the worker has is pulled again only if its tag is `latest`."""
    if not settings.engine:
        raise OSError("this worker has neither Docker nor Podman")
    Path(settings.jobs, USED).write_text(settings.engine)
    if assignment.pool_image:
        if not (made := _find(settings, pool_image(settings.tag))):
            raise OSError("the image that the pool's setup made is gone from this worker")
        return made
    variables, image = assignment.env | assignment.secrets, assignment.image
    user, password, server = (variables.get(f"SKYPILOT_DOCKER_{key}", "") for key in ("USERNAME", "PASSWORD", "SERVER"))
    server = re.sub("^https?://", "", server.strip()).rstrip("/")
    server = "docker.io" if server.startswith("index.docker.io") else server
    names_registry = re.match(r"(localhost|[^/]*[.:][^/]*)/", image)
    full = image if names_registry else f"{server or 'docker.io'}/{image}"
    present = _find(settings, full if server else image)
    if present and not re.search(r"(^|/)[^/:@]+(:latest)?$", image):
        return _note_use(settings, present, is_ours=False)
    environment = dict(settings.own_environment)
    if user:
        auth = {"auth": base64.b64encode(f"{user.strip()}:{password.strip()}".encode()).decode()}
        host = server.partition("/")[0] or "docker.io"
        path = keep_secret("config.json", json.dumps({"auths": {_HUB if host == "docker.io" else host: auth}}))
        environment |= {"REGISTRY_AUTH_FILE": path, "DOCKER_CONFIG": str(Path(path).parent)}
    try:
        commands.run_logged([settings.engine, "pull", full], f"cannot pull {image}", env=environment)
    except Unavailable:
        if not present:
            raise
        commands.write_to_log(f"[skyweb: using this worker's copy of {image}]")
    found = _find(settings, full) or present
    return _note_use(settings, found, is_ours=found != present)


def discard(note: Path) -> None:
    """The engine refuses while a container or the pool's image rests on it."""
    if time.time() - note.stat().st_mtime < STARTING:
        return
    engine = (note.parent.parent / USED).read_text()
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run([engine, "rmi", note.name], capture_output=True, timeout=600)
        if subprocess.run([engine, "image", "inspect", note.name], capture_output=True, timeout=60).returncode:
            note.unlink()


def keep_for_pool(settings: WorkerSettings, allocation: int) -> None:
    command = [settings.engine, "commit", container_name(settings.tag, allocation), pool_image(settings.tag)]
    commands.run(command, "cannot keep the image that setup made", env=settings.own_environment)


def start_container_removal(settings: WorkerSettings, allocation: int) -> int:
    """Returns the pid of the child process that removes the allocation's container. Raises OSError."""
    command = [settings.engine, "rm", "--force", "--volumes", container_name(settings.tag, allocation)]
    no_output = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_WRONLY, 0) for descriptor in (1, 2)]
    return os.posix_spawn(settings.engine, command, settings.own_environment, file_actions=no_output)


def sweep(jobs: str | Path, tag: str, live: Callable[[], Collection[int]] | None = None) -> None:
    """Removes the containers that killed supervisors left. With no `live`, removes the pool's image as well."""
    try:
        engine = Path(jobs, USED).read_text()
        listing = [engine, "ps", "--all", "--format={{.Names}}", f"--filter=name={container_name(tag, '')}"]
        names = set(subprocess.run(listing, capture_output=True, text=True, timeout=60).stdout.split())
        if names := names - {container_name(tag, allocation) for allocation in (live() if live else ())}:
            subprocess.run([engine, "rm", "--force", "--volumes", *names], capture_output=True, timeout=120)
        if not live:
            subprocess.run([engine, "rmi", pool_image(tag)], capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired):
        return


def _note_use(settings: WorkerSettings, image: str, is_ours: bool) -> str:
    """An image that the machine had already is not ours to remove."""
    note = Path(settings.jobs, PULLED, image)
    if image and (is_ours or note.exists()):
        note.parent.mkdir(exist_ok=True)
        note.touch()
    return image


def _find(settings: WorkerSettings, image: str) -> str:
    command = [settings.engine, "image", "inspect", "--format={{.Id}}", image]
    return subprocess.run(command, capture_output=True, text=True, env=settings.own_environment).stdout.strip()
