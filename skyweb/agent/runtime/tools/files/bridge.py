"""Keeps what pip has installed in reach when conda's base becomes the job's Python: bridge.py EARLIER_PYTHON [MARK].

The base's Python runs it. MARK is a file as old as a base that skyweb made, whose packages nobody asked for.
"""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import sysconfig

_PROBE = """
import json, site, sys, sysconfig
print(json.dumps([sys.version_info[:2], sys.prefix, sysconfig.get_path("purelib"), site.getsitepackages()]))
"""
_PIP = ("-m", "pip", "--disable-pip-version-check", "--quiet")


def main(earlier: str, mark: str = "") -> None:
    version, prefix, packages, all_packages = json.loads(subprocess.check_output([earlier, "-Ic", _PROBE]))
    own, is_virtualenv = sysconfig.get_path("purelib"), os.path.exists(f"{prefix}/pyvenv.cfg")
    if os.path.samefile(prefix, sys.prefix):
        return
    if tuple(version) != sys.version_info[:2]:
        if is_virtualenv and _versions(packages):
            _reinstall(earlier)
        return
    if is_virtualenv:
        if mark:
            _remove_unwanted(own, _versions(packages), os.path.getmtime(mark))
        # Programs that pip installed keep their Python, and so does a shell whose child called conda.
        _add_path(packages, [own], with_hooks=False)
    _add_path(own, [packages], with_hooks=is_virtualenv)
    _add_path(own, [path for path in all_packages if path != packages], with_hooks=False, name="skyweb-machine")


def _versions(folder: str) -> dict[str, str]:
    found = importlib.metadata.distributions(path=[folder])
    return {re.sub(r"[-_.]+", "_", one.metadata["Name"]).lower(): one.version for one in found}


def _remove_unwanted(folder: str, wanted: dict[str, str], made_at: float) -> None:
    """Removes the base's own copy of each package of which the job has installed another version."""
    names = (name for name in os.listdir(folder) if name.endswith(".dist-info"))
    old = {name.partition("-")[0].lower() for name in names if os.path.getmtime(f"{folder}/{name}") <= made_at}
    unwanted = [
        name for name, version in _versions(folder).items() if name in old and wanted.get(name, version) != version
    ]
    if unwanted:
        subprocess.run([sys.executable, *_PIP, "uninstall", "--yes", *unwanted], check=True)


def _reinstall(earlier: str) -> None:
    """Packages for one version of Python do not work in another."""
    print("[skyweb: conda's base has another Python, so pip's packages are installed again.]", file=sys.stderr)
    wanted = subprocess.check_output([earlier, "-m", "pip", "freeze", "--local"])
    subprocess.run([sys.executable, *_PIP, "install", "-r", "/dev/stdin"], input=wanted, check=True)


def _add_path(folder: str, paths: list[str], with_hooks: bool, name: str = "skyweb-home") -> None:
    """Hooks are the .pth files in `paths`, which editable installs need. Two folders must not run each other's."""
    lines = [f"import site; site.addsitedir({path!r})" if with_hooks else path for path in paths]
    with open(f"{folder}/zz-{name}.pth", "w") as file:
        file.write("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit("[skyweb: what pip had installed could not be moved to conda's base. Run `conda install` first.]")
