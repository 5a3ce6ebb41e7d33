"""Gives one job its tools, by what its scripts name. The tools fetch themselves, inside the job, when first called."""

import contextlib
import math
import os
import re
import shlex
from pathlib import Path

from skyweb.agent.runtime import scripts
from skyweb.agent.runtime.environments.plan import CONDA
from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.tools.installation import FOLDER
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.system import linux
from skyweb.agent.system.settings import TOOLS
from skyweb.snapshots import tree

CACHE = "skyweb/tools"  # In the owner's cache.
_FAILURE = ".skyweb-no-tool"  # In the job's own `tmp`. A tool writes there why it cannot be had.
_ANY = re.compile(r"conda|uv|ray start|sky_templates|\.local/bin/env|activate")
# What `prelude.sh` prepares for a script that matches.
_NEEDS = {
    "conda": r"\bconda\b|miniconda3|(source|\.) +activate\b",
    "conda-path": r"(~|HOME\}?\"?)/miniconda3\b|CONDA_EXE|\(which conda\)|`which conda`",
    "conda-envs": r"miniconda3/envs",
    "uv": r"\buvx?\b|sky_templates",
    "uv-path": r"\.local/bin/(env|uvx?)\b",
    "templates": r"sky_templates",
    "ray": r"sky_templates|\bray start\b",
}
_INSTALLS_CONDA = re.compile(
    r"(?i)\b(miniconda|miniforge|mambaforge|anaconda)[\w.$(){}`-]*( -m[)`])?[\w.$(){}-]*\.sh\b"
)
_LOOKS_FOR_CONDA = re.compile(r"\b(command -v|which|type( -\w)?|hash) conda\b|\bconda (--version|-V)\b")


def needs(commands: str) -> list[str]:
    """Returns the keys of `_NEEDS` that apply, and "no-conda" if the job must not find skyweb's."""
    if not _ANY.search(commands):
        return []
    found = [need for need, pattern in _NEEDS.items() if re.search(pattern, commands)]
    if not _INSTALLS_CONDA.search(commands):
        return found
    # An installer refuses a folder that exists. A script that skips its installer may still use the installer's folder.
    if _LOOKS_FOR_CONDA.search(commands):
        return [*(need for need in found if not need.startswith("conda")), "no-conda"]
    return [need for need in found if need != "conda-path"]


def prepare(home: Home) -> list[Bind]:
    """Sets how the job's scripts start, and returns the mounts that they need. Call it once its files are in place."""
    settings, assignment = home.settings, home.assignment
    commands = scripts.commands(home)
    needed = needs(commands)
    folder = f"{TOOLS if home.in_container else settings.tools}/bin/{FOLDER}"
    is_real_home = home.kind == "user" and not home.in_container
    # The real home's miniconda3 is the account's, so there the base is beside the worker's virtualenv.
    top = f"{settings.jobs}/home" if is_real_home else home.inside(f"{settings.jobs}/{home.layout.home}")
    own = [] if home.in_container else settings.conda
    variables = {
        "TOOLS": folder,
        "CACHE": f"{home.cache}/{CACHE}",
        "FAILURE": home.inside(f"{home.folder}/tmp/{_FAILURE}"),
        "HOME_KIND": "real" if is_real_home else home.kind,
        "BASE": f"{top}/{CONDA}",
    }
    if assignment.cpus:
        variables["CPUS"] = str(math.ceil(assignment.cpus))
    binds = []
    if own:
        variables["OWN_CONDA"] = ":".join(own)
        if not is_real_home:
            binds = [_mount_of(home, path, number) for number, path in enumerate(conda_in_sight(home))]
        variables["MAY_CHANGE"] = ":".join(own if is_real_home else (bind.source for bind in binds if bind.upper))
    exports = " ".join(f"_SKYWEB_{name}={shlex.quote(value)}" for name, value in variables.items())
    home.prelude = f'export {exports} _SKYWEB_SCRIPT=$$ _SKYWEB_PATH="$PATH"; PATH=$PATH:$_SKYWEB_TOOLS/uv;'
    if "no-conda" not in needed:
        home.prelude += ' PATH=$PATH:$_SKYWEB_TOOLS/conda; conda() { . "$_SKYWEB_TOOLS/conda.sh"; }; export -f conda;'
    # An earlier script may have made the base without naming it.
    condition = "" if needed else '[ ! -d "$_SKYWEB_BASE" ] ||'
    home.prelude += f' {condition} _needs="{" ".join(needed)}" . "$_SKYWEB_TOOLS/prelude.sh";'
    if "ray" in needed:
        home.run_prefix = [settings.bash, f"{folder}/stay"]
    return binds


def conda_in_sight(home: Home) -> list[str]:
    """Returns the folders of the worker's conda that the job gets, even where they are hidden."""
    settings = home.settings
    if home.in_container or not settings.conda:
        return []
    has_pools = "home" in home.layers and os.path.lexists(f"{settings.jobs}/home/{CONDA}")
    return list(filter(os.path.isdir, settings.conda)) if has_pools or "conda" in needs(scripts.commands(home)) else []


def failure(home: Home) -> str:
    """Returns why the job could not have a tool that it called, or else "". Call it when a script has exited."""
    if not os.path.lexists(f"{home.folder}/tmp/{_FAILURE}"):
        return ""
    text = b""
    with (
        contextlib.suppress(OSError),
        tree.opened_folder(Path(home.folder), ["tmp"]) as folder,
        tree.opened(_FAILURE, os.O_RDONLY, folder) as file,
    ):
        text = os.read(file, 1000)
    return " ".join(text.decode(errors="replace").split()) or "a tool could not be fetched. The log says why"


def _mount_of(home: Home, path: str, number: int) -> Bind:
    """Returns an overlay where that would work. What a pool's setup put in one would be lost to the pool's jobs."""
    settings = home.settings
    with settings.user.impersonate():
        is_writable = os.access(path, os.W_OK)
    can_layer = settings.sandbox.overlay_options and is_writable and not home.assignment.prepares_home
    if not can_layer or any(point.startswith(f"{path}/") for point in linux.mount_points()):
        return Bind(path, path, read_only=True)
    upper = f"{home.data}/conda/{number}"
    os.makedirs(upper, exist_ok=True)
    settings.user.chown(upper)
    return Bind(path, path, upper=upper)
