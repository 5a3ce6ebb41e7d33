"""The program that restores and saves environments, inside the job.

begin               runs before `setup`
create COMMAND...   runs in place of each command that may create an environment
join ROOT           runs when `pip install` begins to go to an environment that exists, such as conda's base
save, check         run after `setup`

A saved environment appears only when its command is called, so `setup` cannot find it sooner than it did at first.
"""

from __future__ import annotations

import contextlib
import glob
import os
import subprocess
import sys
from pathlib import Path

from skyweb.agent.runtime.environments import declarations, packages, saving
from skyweb.agent.runtime.environments.journal import Environment, Journal
from skyweb.agent.runtime.environments.plan import CREATE
from skyweb.agent.runtime.environments.restoring import restore


def main(folder: str, verb: str, *arguments: str) -> int:
    journal = Journal(Path(folder))
    if verb == "create":
        return _create(journal, list(arguments))
    if verb in ("save", "check"):
        return _end(journal, may_save=verb == "save")
    roots = list(arguments) if verb == "join" else _default_roots(journal)
    call = [verb] * (verb == "join")
    restored = {saved.root for saved in journal.saved if saved.call == call and restore(journal, saved)}
    for root in map(os.path.realpath, roots):
        if (general := journal.general(root)) not in restored:
            journal.note(Environment(general, call, journal.now(), before=packages.metadata_folders(root)))
    return 0


def _default_roots(journal: Journal) -> list[str]:
    """Where `pip install` goes while no environment is active. In an image, its own Python runs this program."""
    default = os.environ.get("SKYWEB_VENV") or os.path.dirname(os.path.realpath(os.path.dirname(sys.executable)))
    return [root for root in (default, f"{journal.home}/.local") if root != "/"]


def _create(journal: Journal, command: list[str]) -> int:
    call = [journal.general(word) for word in (os.getcwd(), os.path.basename(command[0]), *command[1:])]
    for saved in journal.saved:
        if saved.call == call and restore(journal, saved):
            print(f"[skyweb: {journal.shown(saved)} is a copy from an earlier launch]", file=sys.stderr)
            return 0
    earlier = _environments_near(journal, command)
    code = subprocess.call(command, env={name: value for name, value in os.environ.items() if name != CREATE})
    for root, made_at in _environments_near(journal, command).items():
        if earlier.get(root) != made_at:
            files = {
                str(path.relative_to(root)): True for pattern in ("*", "bin/*") for path in Path(root).glob(pattern)
            }
            # One that was there already, or that failed, is noted twice, which keeps it from being saved.
            for _ in range(2 if code or root in earlier else 1):
                journal.note(Environment(journal.general(root), call, journal.now(), True, files))
    return 128 - code if code < 0 else code


def _environments_near(journal: Journal, command: list[str]) -> dict[str, int]:
    """Maps each environment that the command could create to when that last happened."""
    roots = [word.rpartition("=")[2] for word in command[1:]]
    roots += (str(folder / ".venv") for folder in (Path.cwd(), *Path.cwd().parents))
    roots += (root for top in ("*conda*", ".conda") for root in glob.glob(f"{glob.escape(journal.home)}/{top}/envs/*"))
    found = {}
    for root in map(os.path.realpath, filter(None, roots)):
        for mark in ("pyvenv.cfg", "conda-meta/history"):
            with contextlib.suppress(OSError):
                found[root] = os.stat(f"{root}/{mark}").st_ctime_ns
    return found


def _end(journal: Journal, may_save: bool) -> int:
    environments, report = journal.read(), ""
    if restored := [environment for environment in environments if environment.is_restored]:
        if _declared(journal, environments, _lists(journal, environments)) != journal.index["declared"]:
            return 1  # A package that is no longer declared may be left.
        report = f"Reused {journal.shown(*restored)}."
    elif may_save:
        lists = _lists(journal, environments)
        names = set(journal.plan.names).union(*(declarations.names_in(declarations.text_of(path)) for path in lists))
        report = saving.save(journal, environments, _declared(journal, environments, lists), names)
    if report:
        with contextlib.suppress(OSError):
            (journal.folder / "report").write_text(report, encoding="utf-8", errors="replace")
    return 0


def _lists(journal: Journal, environments: list[Environment]) -> list[str]:
    """Returns the lists of packages that the job has after `setup`, which may have fetched some itself."""
    tops, mounts = (journal.home, os.environ.get("TMPDIR", "/tmp")), [f"{journal.home}/sky_workdir"]
    paths = [path for top in tops for path in declarations.under(top, mounts)]
    paths += (os.path.join(*mounts, os.path.expanduser(os.path.expandvars(one))) for one in journal.plan.declarations)
    for folder, *words in (map(journal.actual, one.call) for one in environments if one.is_whole and one.call):
        named = [word.rpartition("=")[2] for word in words if word.endswith((".yml", ".yaml", ".txt", ".lock"))]
        paths += (os.path.join(folder, name) for name in named or ["environment.yml"] * ("env" in words))
    return declarations.with_included(paths)


def _declared(journal: Journal, environments: list[Environment], lists: list[str]) -> list[str]:
    found = set(map(declarations.digest_of, lists))
    for root in set(map(journal.root_of, environments)):
        found.update(packages.changeable_requirements(root))
    return sorted(found)
