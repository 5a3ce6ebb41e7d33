"""What this worker can do for a job, found by trying.

Placement matches these abilities against those from jobs/routing/requirements.py.

containers    with `docker` or `podman`: the engine answers, so it can run any image
image:NAME    the worker is itself a container of that image
mounts        absolute destinations and a group's host names
fuse, rclone, git
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from skyweb.agent.runtime import sandbox
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system.commands import Unavailable

PATIENCE = 20


def probe(settings: WorkerSettings) -> list[str]:
    """Also notes in `settings` how jobs are to use what it finds. Call it before there are threads."""
    can_mount = _can_mount()
    settings.namespaces = can_mount and not settings.image
    with ThreadPoolExecutor() as pool:
        engine, rclone = pool.submit(_engine), pool.submit(_answer, "rclone", "version")
    settings.engine, settings.engine_kind = ("", "") if settings.image else engine.result()
    able = {
        "containers": settings.engine,
        settings.engine_kind: settings.engine,
        f"image:{settings.image}": settings.image,
        "mounts": settings.namespaces or settings.image,
        "fuse": _has_fuse() and (can_mount or os.geteuid()),  # In most containers root has no right to mount.
        "rclone": rclone.result(),
        "git": shutil.which("git", path=settings.environment["PATH"]),
    }
    return sorted({word for word, found in able.items() if found} | {*os.environ.get("SKYWEB_ABILITIES", "").split()})


def _engine() -> tuple[str, str]:
    for name in ("docker", "podman"):
        if _answer(name, "ps", "--quiet", "--latest") is not None:
            disguised = name == "docker" and "podman" in (_answer(name, "--version") or "").lower()
            return shutil.which(name) or name, "podman" if disguised else name
    return "", ""


def _can_mount() -> bool:
    try:
        os.waitpid(sandbox.fork(sandbox.unshare), 0)
    except (OSError, Unavailable):
        return False
    return True


def _has_fuse() -> bool:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError:
        return False
    return bool(shutil.which("fusermount3") or shutil.which("fusermount"))


def _answer(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
