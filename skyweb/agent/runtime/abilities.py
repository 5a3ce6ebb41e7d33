"""Finds this worker's abilities by trying each one.

Placement matches these abilities against those from jobs/routing/requirements.py.

containers    Docker or Podman works, so the worker can run any image; `docker` or `podman` is reported as well
image:NAME    the worker is itself a container of that image
mounts        jobs can have files at absolute paths, and resolve their group's host names
private       jobs of different users cannot reach each other, so they may run at once
hides-files   jobs cannot reach the files of the agent's account
network       a job whose declared port is taken can have a network of its own
fuse          FUSE file systems can be mounted
rclone, git   the program is installed

A worker is taken to have sudo and apt unless it says otherwise, so that one that has not joined yet counts as able.

no-sudo       no job that shares the worker can be root, outside a container
no-apt        no such job can install packages with apt
"""

import contextlib
import logging
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from skyweb.agent.runtime.sudo import commands, preparation
from skyweb.agent.sandbox import support
from skyweb.agent.sandbox.network.handle import probing
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment

log = logging.getLogger(__name__)

PROBE_TIMEOUT = 20


def probe(settings: WorkerSettings) -> list[str]:
    """Returns the worker's abilities, sets `engine` and `engine_kind` in `settings`, and installs the jobs' sudo.

    It forks, so call it before any thread starts.
    """
    can_mount = settings.sandbox.mounts or support.can_mount()
    with probing(settings, log.warning), ThreadPoolExecutor() as pool:
        engine, rclone = pool.submit(_find_engine), pool.submit(_output_of, "rclone", "version")
    settings.engine, settings.engine_kind = ("", "") if settings.image else engine.result()
    with contextlib.suppress(OSError):  # A full disk must not keep the agent from adopting its jobs.
        commands.install(settings)
    abilities = {
        **{f"no-{name}": reason for name, reason in preparation.lacking(settings, Assignment(0)).items()},
        "containers": settings.engine,
        settings.engine_kind: settings.engine,
        f"image:{settings.image}": settings.image,
        "mounts": settings.sandbox.mounts or settings.image,
        "fuse": _has_fuse() and (can_mount or os.geteuid()),  # In most containers root has no right to mount.
        "network": settings.sandbox.network,
        "rclone": rclone.result(),
        "git": shutil.which("git", path=settings.environment["PATH"]),
    }
    declared = os.environ.get("SKYWEB_ABILITIES", "").split()
    return sorted({*(name for name, found in abilities.items() if found), *declared, *support.abilities(settings)})


def _find_engine() -> tuple[str, str]:
    """Returns the container engine's path and kind, or empty strings if none works."""
    for name in ("docker", "podman"):
        if _output_of(name, "ps", "--quiet", "--latest") is not None:
            is_podman_alias = name == "docker" and "podman" in (_output_of(name, "--version") or "").lower()
            return shutil.which(name) or name, "podman" if is_podman_alias else name
    return "", ""


def _has_fuse() -> bool:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except OSError:
        return False
    return bool(shutil.which("fusermount3") or shutil.which("fusermount"))


def _output_of(*command: str) -> str | None:
    """Returns None if the command fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
