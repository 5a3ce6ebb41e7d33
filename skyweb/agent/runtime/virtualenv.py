"""Gives each job home a virtualenv, at no cost to jobs that never start Python.

`python` and `pip` on a job's PATH are shims. The first call of a shim copies a small template to $SKYWEB_VENV. Later
calls skip the shims, because that virtualenv's `bin` comes earlier on the PATH.
"""

import hashlib
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.runtime.environments.plan import CREATE, VIRTUALENV
from skyweb.agent.system.settings import WorkerSettings

log = logging.getLogger(__name__)

_PROBE = """
import importlib.util, os, sys
print(os.path.realpath(sys._base_executable), "%d.%d.%d" % sys.version_info[:3], os.path.dirname(os.__file__),
      bool(importlib.util.find_spec("pip")), sep="\\n")
"""
_SHIM = """#!/bin/sh
venv=${{SKYWEB_VENV:-$HOME/{name}}}
if [ ! -e "$venv/pyvenv.cfg" ]; then
    # Of two callers at once, one renames its whole copy into place and the other's rename fails.
    mkdir -p "$venv.$$" && cp -RP {template} "$venv.$$/" && mv "$venv.$$/{name}" "${{venv%/*}}/" 2>/dev/null
    rm -rf "$venv.$$"
fi
exec "$venv/bin/{program}" "$@"
"""
_PIP = '#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n'
# A .pth file, which sends `python -m venv` through the program that restores saved environments.
_VENV_HOOK = (
    f"import os, sys; _create = os.environ.get({CREATE!r}); _words = getattr(sys, 'orig_argv', ())[1:];"
    " _create and _words[:2] in (['-m', 'venv'], ['-m', 'virtualenv'])"
    " and os.execv(_create, [_create, sys.executable, *_words])\n"
)


def prepare(settings: WorkerSettings, path: list[str]) -> None:
    """Creates `settings.template` and the `python` and `pip` shims, and puts the shims first on the jobs' PATH."""
    folder, seen_at, user = Path(settings.jobs, "python"), Path(settings.tools, "python"), settings.user
    for candidate in _candidates(path):
        try:
            probe = subprocess.run(
                [candidate, "-Ic", _PROBE], capture_output=True, check=True, timeout=60, **user.popen_arguments()
            )
            python, version, library, has_pip = os.fsdecode(probe.stdout).splitlines()
        except (OSError, ValueError, subprocess.SubprocessError):
            continue
        # Each version of the template gets its own subfolder, named by a hash, since running jobs may use an older one.
        name = hashlib.sha256(probe.stdout + bytes(seen_at) + (_SHIM + _PIP + _VENV_HOOK).encode()).hexdigest()[:12]
        folder, seen_at = folder / name, seen_at / name
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _create_template(folder, seen_at, Path(python), version, None if has_pip == "True" else Path(library))
            (folder / "complete").touch()
        settings.template = f"python/{name}/{VIRTUALENV}"
        settings.environment["PATH"] = f"{seen_at}/bin:{settings.environment['PATH']}"
        return
    log.warning("There is no Python here that %s can run, so jobs get none.", user.name)


def _candidates(path: list[str]) -> Iterator[str]:
    """Yields the Pythons to try: the agent's own, then those on `path` that are not in a virtualenv."""
    yield os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    for entry in path:
        if not Path(entry, "../pyvenv.cfg").exists():
            yield f"{entry}/python3"


def _create_template(folder: Path, seen_at: Path, python: Path, version: str, library_without_pip: Path | None) -> None:
    template, minor = folder / VIRTUALENV, version.rpartition(".")[0]
    packages = template / f"lib/python{minor}/site-packages"
    for subfolder in (packages, template / "bin", folder / "bin"):
        subfolder.mkdir(parents=True)
    (template / "lib64").symlink_to("lib")
    config = f"home = {python.parent}\ninclude-system-site-packages = true\nversion = {version}\n"
    (template / "pyvenv.cfg").write_text(config)
    (packages / "skyweb-venv.pth").write_text(_VENV_HOOK)
    for program in ("python", "python3", f"python{minor}", "pip", "pip3", f"pip{minor}"):
        if program.startswith("pip"):
            _write_program(template / "bin" / program, _PIP)
        else:
            (template / "bin" / program).symlink_to(python)
        shim = _SHIM.format(name=VIRTUALENV, template=shlex.quote(str(seen_at / VIRTUALENV)), program=program)
        _write_program(folder / "bin" / program, shim)
    if library_without_pip:
        _copy_pip(library_without_pip, folder / "pip")
        (packages / "skyweb-pip.pth").write_text(f"{seen_at / 'pip'}\n")


def _copy_pip(library: Path, destination: Path) -> None:
    """Gives pip to a Python that lacks it, from a bundled wheel or else from the agent's own installation."""
    wheel_folders = (
        library / "ensurepip/_bundled",
        Path("/usr/share/python-wheels"),
        Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled"),
    )
    if wheel := next((wheel for place in wheel_folders for wheel in place.glob("pip-*.whl")), None):
        with zipfile.ZipFile(wheel) as packed:
            packed.extractall(destination)
        for setuptools in wheel.parent.glob("setuptools-*.whl"):  # As `python -m venv` does, up to Python 3.11.
            with zipfile.ZipFile(setuptools) as packed:
                packed.extractall(destination)
    elif (own_pip := importlib.util.find_spec("pip")) and own_pip.origin:
        shutil.copytree(Path(own_pip.origin).parent, destination / "pip")
    else:
        log.warning("This machine has no pip, so jobs cannot `pip install`. Install python3-pip or python3-venv.")


def _write_program(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)
