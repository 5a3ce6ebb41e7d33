"""The supervisor's side of restoring and saving one job's environments."""

import contextlib
import json
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from skyweb.agent.runtime import scripts
from skyweb.agent.runtime.environments import identity, probes, program
from skyweb.agent.runtime.environments.plan import CREATE, FOLDER, MOUNTABLE, VIRTUALENV, Plan
from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.saved_folders import SavedFolders
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.system.folder import MAX_DETAIL
from skyweb.agent.system.settings import TOOLS
from skyweb.snapshots import tree


@dataclass
class Decision:
    """What the data process has decided for the job."""

    key: str = ""  # Empty if its environments are neither restored nor saved.
    is_restored: bool = False
    report: str = ""  # For `Startup.environments`.


def may_apply(home: Home) -> bool:
    """The pool's home and the real one outlast the job anyway, and a job's own machine does not."""
    assignment = home.assignment
    if not assignment.setup or assignment.prepares_home or assignment.owns_machine or home.kind == "user":
        return False
    return bool(assignment.mounts or assignment.git or identity.INSTALLER.search(assignment.setup))


def prepare(home: Home, image: str) -> tuple[Decision, list[Bind]]:
    """Looks for a saved folder, and writes the job's plan. It blocks, so only the data process calls it."""
    settings, assignment = home.settings, home.assignment
    texts = scripts.with_named_files(home, assignment.setup) if may_apply(home) else {}
    if not any(identity.INSTALLER.search(scripts.without_comments(text)) for text in texts.values()):
        return Decision(), []
    if reason := probes.why_not_to_reuse(texts):
        return Decision(report=f"Built, and not saved: {reason}."), []
    key, store = identity.key_for(home, texts, image, program.VERSION), SavedFolders(settings.jobs)
    if assignment.no_cache:
        store.withdraw(key)
    folder, seen_at = Path(home.folder, FOLDER), home.inside(f"{home.folder}/{FOLDER}")
    (folder / "saved").mkdir(parents=True)
    job_folders = [
        home.inside(home.folder),
        home.inside(home.folder) if home.has_mounts else os.path.realpath(home.folder),
    ]
    plan = Plan(job_folders, home.has_mounts, probes.tested_words(texts), identity.named_declarations(texts))
    binds = []
    if saved := store.use(key, home.data):
        files = os.path.realpath(saved / "files")
        plan.saved = f"{seen_at}/saved" if home.has_mounts else files
        overlays = _overlays(home, files)
        binds = [Bind(files, plan.saved, read_only=True), *overlays.values()]
        plan.mounted = list(overlays)
    else:
        plan.names = identity.names(home, texts)
    (folder / "plan.json").write_text(json.dumps(vars(plan)))
    python = "" if home.in_container or not settings.template else f"{settings.tools}/{settings.template}/bin/python"
    (folder / "program").write_text(program.script(TOOLS if home.in_container else settings.tools, python, seen_at))
    (folder / "program").chmod(0o755)
    settings.user.chown(str(folder))
    return Decision(key, is_restored=bool(saved)), binds


class Reuse:
    """The steps `begin` and `end` run in the job, before and after its `setup`."""

    def __init__(self, home: Home, decision: Decision) -> None:
        self.is_restored, self.report = decision.is_restored, decision.report
        self._home, self._key, self._store = home, decision.key, SavedFolders(home.settings.jobs)
        self._claim: int | None = None
        self._program = home.inside(f"{home.folder}/{FOLDER}/program")
        if self._key:
            home.setup_variables[CREATE] = self._program

    @property
    def has_steps(self) -> bool:
        return bool(self._key)

    def begin(self) -> list[str]:
        return [self._program, "begin"]

    def end(self) -> list[str]:
        """Of the jobs that have built the same environments at once, only one saves them."""
        if not self.is_restored:
            with contextlib.suppress(OSError):
                self._claim = None if self._store.has(self._key) else self._store.claim(self._key, wait=False)
            self.report = "Built. Another job has saved them." if self._claim is None else ""
        return [self._program, "check" if self._claim is None else "save"]

    def accept(self, code: int, is_end: bool) -> bool:
        """Takes a step's exit code. Returns False if the job must start again, without its saved environments."""
        if self.is_restored and code:
            with contextlib.suppress(OSError):
                self._store.withdraw(self._key)
            return False
        if is_end and not code:
            with contextlib.suppress(OSError), tree.opened_folder(Path(self._home.folder), [FOLDER]) as folder:
                if self._claim is not None:
                    self._publish(folder)
                with tree.opened("report", os.O_RDONLY, folder) as file:
                    self.report = os.read(file, MAX_DETAIL).decode(errors="ignore")
        self.close()
        return True

    def close(self) -> None:
        if self._claim is not None:
            os.close(self._claim)
            self._claim = None

    def _publish(self, folder: int) -> None:
        if "new" in os.listdir(folder):
            draft = self._store.draft(self._key, self._home.data)
            os.rename("new", draft / "files", src_dir_fd=folder)
            if stat.S_ISDIR((draft / "files").lstat().st_mode):  # The job could have put a link there.
                self._store.publish(self._key, draft)


def _overlays(home: Home, files: str) -> dict[str, Bind]:
    """Returns a mount for each folder of the home that is saved, and that the job and its pool do not have."""
    settings, overlays = home.settings, {}
    for name in MOUNTABLE if settings.sandbox.overlay_options and not home.in_container else ():
        source, own = f"{files}/{name}", f"{home.private_home}/{name}"
        is_pools = "home" in home.layers and os.path.lexists(f"{settings.jobs}/home/{name}")
        if os.path.isdir(source) and not (is_pools or os.path.lexists(own)):
            with settings.user.impersonate():
                if name == VIRTUALENV:  # Only its packages are saved.
                    shutil.copytree(f"{settings.jobs}/{settings.template}", own, symlinks=True)
                else:
                    os.mkdir(own)
            overlays[name] = Bind(source, own, upper=os.path.realpath(own))
    return overlays
