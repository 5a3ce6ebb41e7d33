"""The program that restores and saves environments, inside the job.

`begin` runs before `setup`, and `save` or `check` after it. `create COMMAND...` runs in place of each command that may
create an environment. A saved environment appears only when its command is called, so `setup` cannot find it any sooner
than it did the first time.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from skyweb.agent.runtime.environments import copying, declarations, packages
from skyweb.agent.runtime.environments.packages import NotReusable
from skyweb.agent.runtime.environments.plan import CONDA, CREATE, MOUNTABLE, VIRTUALENV, Plan

_HIDDEN_RECORDS = ".skyweb-conda-meta"  # Without its conda-meta, conda does not take a folder for an environment.
_PLACEHOLDERS = ["{0}", "{1}"]
_MIN_FREE_SHARE, _MAX_MIN_FREE = 0.2, 20 << 30  # What saving must leave free on the disk.


@dataclass
class Environment:
    """Paths have `{0}` and `{1}` in place of `Plan.job_folders`."""

    root: str
    # The folder and the command that created it. Empty for one that `setup` began with, or for the job's own conda.
    call: list[str] = field(default_factory=list)
    created_at: int = 0  # In nanoseconds, by the clock of its disk.
    # If it was created, the files at its top and in its `bin` just then. Otherwise its packages before `setup`, as from
    # `packages.metadata_folders`.
    before: dict[str, bool] = field(default_factory=dict)
    is_whole: bool = False  # All its files are saved, and not only the packages that `setup` added.
    is_restored: bool = False
    tree: str = ""  # Where its files are in the saved folder.
    removed: list[str] = field(default_factory=list)  # The metadata folders of the packages that `setup` removed.


def main(folder: str, verb: str, *command: str) -> int:
    job = _Job(Path(folder))
    if verb == "create":
        return job.create(list(command))
    return job.begin() if verb == "begin" else job.end(may_save=verb == "save")


class _Job:
    def __init__(self, folder: Path) -> None:
        self._folder, self._home = folder, os.path.realpath(os.environ["HOME"])
        self._plan = Plan(**json.loads((folder / "plan.json").read_bytes()))
        self._index = json.loads(Path(self._plan.saved, "index.json").read_bytes()) if self._plan.saved else {}
        self._saved = [Environment(**fields) for fields in self._index.get("environments", ())]

    def begin(self) -> int:
        restored = [saved for saved in self._saved if not saved.call and self._restore(saved)]
        for environment in restored:
            self._note(environment)
        for root in set(self._given_roots()) - {self._expanded(environment.root) for environment in restored}:
            self._note(Environment(self._general(root), before=packages.metadata_folders(root)))
        return 0

    def create(self, command: list[str]) -> int:
        call = [self._general(word) for word in (os.getcwd(), os.path.basename(command[0]), *command[1:])]
        for saved in (saved for saved in self._saved if saved.call == call):
            if self._try_restore(saved):
                self._note(saved)
                print(f"[skyweb: {self._shown(saved)} is a copy from an earlier launch]", file=sys.stderr)
                return 0
        earlier = self._environments_near(command)
        code = subprocess.call(command, env={name: value for name, value in os.environ.items() if name != CREATE})
        for root, made in self._environments_near(command).items():
            if earlier.get(root) != made:
                (self._folder / "clock").touch()
                paths = (*glob.glob(f"{glob.escape(root)}/*"), *glob.glob(f"{glob.escape(root)}/bin/*"))
                files = {os.path.relpath(path, root): True for path in paths}
                now, is_new = (self._folder / "clock").stat().st_ctime_ns, not code and root not in earlier
                self._note(Environment(self._general(root), call, now, files, is_whole=is_new))
        return 128 - code if code < 0 else code

    def end(self, may_save: bool) -> int:
        (self._folder / "journal").touch()
        lines = (self._folder / "journal").read_text().splitlines()
        environments = [Environment(**json.loads(line)) for line in lines]
        if restored := [environment for environment in environments if environment.is_restored]:
            if self._declared(environments) != self._index["declared"]:
                return 1  # A package that is no longer declared may be left.
            self._report(f"Reused {self._listed(restored)}.")
        elif may_save:
            try:
                self._save(environments)
            except (NotReusable, OSError, ValueError) as error:
                shutil.rmtree(self._folder / "new", ignore_errors=True)
                self._report(f"Built, and not saved: {getattr(error, 'strerror', None) or error}.")
        return 0

    # Restoring.

    def _try_restore(self, saved: Environment) -> bool:
        root = self._expanded(saved.root)
        try:
            if not self._restore(saved):
                return False
            if os.path.exists(f"{root}/bin/python") or not os.path.lexists(f"{root}/bin/python"):
                return True
        except OSError:
            pass
        shutil.rmtree(root, ignore_errors=True)  # It is incomplete, or the Python that it links to has gone.
        return False

    def _restore(self, saved: Environment) -> bool:
        root, tree = self._expanded(saved.root), f"{self._plan.saved}/{saved.tree}"
        hidden = f"{root}/{_HIDDEN_RECORDS}"
        if saved.tree.partition("/")[0] in self._plan.mounted:
            if saved.call and not os.path.isdir(hidden):
                return False
        elif saved.is_whole and os.path.lexists(root):
            return False
        else:
            if root == f"{self._home}/{VIRTUALENV}":
                subprocess.run(["python3", "-Sc", ""], check=True)  # Its first use makes the virtualenv.
            for metadata in saved.removed:
                _uninstall(root, metadata)
            relocate = None if self._plan.has_fixed_paths else self._relocated
            copying.copy(tree, root, list(packages.files_under(tree)), relocate)
        if os.path.isdir(hidden):
            shutil.move(hidden, f"{root}/conda-meta")
            Path(self._home, ".conda").mkdir(exist_ok=True)
            with open(f"{self._home}/.conda/environments.txt", "a") as listed:
                print(root, file=listed)
        saved.is_restored = True
        return True

    def _relocated(self, text: str) -> str:
        return self._expanded(_replaced(text, self._index["job_folders"], _PLACEHOLDERS))

    # Saving.

    def _save(self, environments: list[Environment]) -> None:
        selected = [(one, files) for one in self._candidates(environments) if (files := self._select(one))]
        if not selected:
            return
        programs = {os.path.basename(path) for _, files in selected for path in files if "bin/" in path[:10]}
        if noticed := programs.intersection(self._plan.tested_words):
            raise NotReusable(f"`setup` tests for {min(noticed)}, and might act differently if it were there already")
        size = sum(os.lstat(f"{self._expanded(one.root)}/{path}").st_size for one, files in selected for path in files)
        disk = shutil.disk_usage(self._folder)
        if disk.free - size < min(disk.total * _MIN_FREE_SHARE, _MAX_MIN_FREE):
            raise NotReusable("the worker's disk has too little room")
        new = self._folder / "new"
        for number, (environment, files) in enumerate(selected):
            root = self._expanded(environment.root)
            inner = os.path.relpath(root, self._home)
            environment.tree = inner if inner.partition("/")[0] in MOUNTABLE else str(number)
            copying.copy(root, f"{new}/{environment.tree}", files)
            if environment.call and (records := new / environment.tree / "conda-meta").exists():
                records.rename(records.with_name(_HIDDEN_RECORDS))
        saved = [environment for environment, _ in selected]
        index = {"environments": saved, "declared": self._declared(environments), "job_folders": self._plan.job_folders}
        (new / "index.json").write_text(json.dumps(index, default=vars))
        _give_to_owner_of(self._folder, new)
        self._report(f"Built {self._listed(saved)}, and saved for the next launch.")

    def _candidates(self, environments: list[Environment]) -> Iterator[Environment]:
        """Leaves out each environment that was created twice, or is gone, or that its command only changed."""
        conda = f"{self._home}/{CONDA}"
        if os.path.exists(f"{conda}/conda-meta/skyweb") and self._general(conda) not in (
            one.root for one in environments
        ):
            environments = [*environments, Environment(self._general(conda), is_whole=True)]
        roots, calls = Counter(one.root for one in environments), Counter(tuple(one.call) for one in environments)
        for one in environments:
            is_plain = not one.call or (one.is_whole and calls[tuple(one.call)] == 1 and one.root.startswith("{"))
            if is_plain and roots[one.root] == 1 and os.path.isdir(self._expanded(one.root)):
                yield one

    def _select(self, environment: Environment) -> set[str]:
        root = self._expanded(environment.root)
        try:
            if not environment.is_whole:
                now = packages.metadata_folders(root)
                environment.removed = sorted(environment.before.keys() - now.keys())
                if not all(environment.before[metadata] for metadata in environment.removed):
                    raise NotReusable("`setup` replaced a package that has no list of its files")
                return packages.select_packages(root, now.keys() - environment.before.keys()).files
            if os.path.isdir(f"{root}/conda-meta") and not self._plan.has_fixed_paths:
                raise NotReusable("conda's files name their own paths, which on this worker differ for each job")
            return packages.select_whole(root, environment.created_at, environment.before).files
        except NotReusable as error:
            raise NotReusable(f"for {self._shown(environment)}, {error}") from None
        finally:
            environment.before = {}

    def _declared(self, environments: list[Environment]) -> list[str]:
        """Describes all the lists of packages that the job has after `setup`, which may have fetched some itself."""
        mounts = [f"{self._home}/sky_workdir"]
        tops = (self._home, os.environ.get("TMPDIR", "/tmp"))
        named = (os.path.expanduser(os.path.expandvars(path)) for path in self._plan.declarations)
        paths = [*(path for top in tops for path in declarations.under(top, mounts)), *named]
        found = {declarations.digest_of(path) for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)}
        for root in {self._expanded(environment.root) for environment in environments}:
            found.update(packages.changeable_requirements(root))
        return sorted(found)

    # Finding and naming environments.

    def _given_roots(self) -> list[str]:
        """Where `pip install` goes while no environment is active. In an image, that is beside its own Python."""
        python = shutil.which("python3")
        default = os.environ.get("SKYWEB_VENV") or (python and os.path.dirname(os.path.dirname(python)))
        return [os.path.realpath(root) for root in (default, f"{self._home}/.local") if root and root != "/"]

    def _environments_near(self, command: list[str]) -> dict[str, int]:
        """Maps each environment that the command could create to when that last happened."""
        named = [word.rpartition("=")[2] for word in command[1:]]
        usual = [str(folder / ".venv") for folder in (Path.cwd(), *Path.cwd().parents)]
        of_conda = glob.glob(f"{glob.escape(self._home)}/*conda*/envs/*") + glob.glob(
            f"{glob.escape(self._home)}/.conda/envs/*"
        )
        found = {}
        for root in map(os.path.realpath, filter(None, (*named, *usual, *of_conda))):
            for mark in ("pyvenv.cfg", "conda-meta/history"):
                with contextlib.suppress(OSError):
                    found[root] = os.stat(f"{root}/{mark}").st_ctime_ns
        return found

    def _general(self, text: str) -> str:
        return _replaced(text, self._plan.job_folders, _PLACEHOLDERS)

    def _expanded(self, text: str) -> str:
        return _replaced(text, _PLACEHOLDERS, self._plan.job_folders)

    def _shown(self, environment: Environment) -> str:
        root = self._expanded(environment.root)
        return "the default virtualenv" if root.endswith(VIRTUALENV) else root.replace(self._home, "~", 1)

    def _listed(self, environments: list[Environment]) -> str:
        return " and ".join(map(self._shown, environments))

    def _note(self, environment: Environment) -> None:
        with (self._folder / "journal").open("a") as journal:
            journal.write(json.dumps(vars(environment)) + "\n")

    def _report(self, text: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / "report").write_text(text, encoding="utf-8", errors="replace")


def _replaced(text: str, olds: list[str], news: list[str]) -> str:
    for number, old in enumerate(olds):
        text = text.replace(f"{old}/", f"{news[number]}/")
    return text


def _uninstall(root: str, metadata: str) -> None:
    paths = [f"{root}/{path}" for path in packages.recorded_files(root, metadata) if path != os.pardir]
    for path in paths:
        Path(path).unlink(missing_ok=True)
    # Python would import an emptied folder as a package.
    for folder in sorted(set(map(os.path.dirname, paths)), reverse=True):
        if "-packages/" in folder:
            shutil.rmtree(f"{folder}/__pycache__", ignore_errors=True)
            with contextlib.suppress(OSError):
                os.removedirs(folder)


def _give_to_owner_of(folder: Path, tree: Path) -> None:
    """An agent that is not root could neither move nor delete the files of a container's root."""
    owner = folder.stat()
    if owner.st_uid != os.geteuid():
        for path in (tree, *tree.rglob("*")):
            os.lchown(path, owner.st_uid, owner.st_gid)
