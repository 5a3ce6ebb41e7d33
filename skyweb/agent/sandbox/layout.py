"""Where a job's folders are: in the jobs folder, and as the job sees them."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from skyweb.agent.system.settings import JOB_FOLDER, TOOLS

HOME, CACHE = f"{JOB_FOLDER}/home", f"{TOOLS}/cache"
# What a pool's setup prepares in the jobs folder, and where its jobs see those folders themselves, read-only.
POOL_FOLDERS, POOL = ("home", "tmp"), f"{TOOLS}/pool"
STAGING = "staging"  # An empty folder in the jobs folder, on which a mount is filled before it is moved into place.


class Bind(NamedTuple):
    """A bind mount of a real path on the machine."""

    source: str
    destination: str
    read_only: bool = False
    # If set, the mount is an overlay: `source` stays as it is, and the job's changes go to this real folder, which must
    # be in the jobs folder. Only a sandbox with `SandboxSupport.overlay_options` can make one.
    upper: str = ""


class Layout(NamedTuple):
    """One job's own folders. Each is relative to the jobs folder, whose path may not suit the options of a mount."""

    job: str
    data: str  # The agent's own folder for the job.
    cache: str
    home: str
    tmp: str
    overlays: tuple[str, ...]  # Those of POOL_FOLDERS over which the job's folder of the same name is mounted.


def in_mount_order(binds: Iterable[Bind]) -> list[Bind]:
    """Keeps the last bind for each destination, and puts parents before the mounts inside them."""
    latest = {bind.destination: bind for bind in binds}
    return sorted(latest.values(), key=lambda bind: bind.destination.count("/"))


def overlay_attribute(name: str) -> str:
    """Returns the extended attribute in which this agent's overlays keep a mark, such as `opaque`."""
    return f"{'user' if os.geteuid() else 'trusted'}.overlay.{name}"
