"""Makes the file system that a job sees, in a new mount namespace: the machine's, less what the policy hides."""

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from skyweb.agent.sandbox import seccomp, ssh_config
from skyweb.agent.sandbox.known_paths import TEMPORARY
from skyweb.agent.sandbox.layout import CACHE, HOME, POOL, POOL_FOLDERS, Bind, Layout
from skyweb.agent.sandbox.mounter import Mounter, remount_read_only
from skyweb.agent.sandbox.policy import Access, Policy
from skyweb.agent.sandbox.system_layer import SystemLayer
from skyweb.agent.system import linux
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import JOB_FOLDER, TOOLS, WorkerSettings


class View:
    """Creating it changes this process's root. The process must have called `linux.unshare`.

    One view serves a series of jobs: `attach` adds a job's folders, and `release` ends their use.
    """

    def __init__(
        self, settings: WorkerSettings, policy: Policy, with_pids: bool, layer: SystemLayer | None = None
    ) -> None:
        self._settings, self._policy, self._user = settings, policy, settings.user
        self._mounter, self._layer = Mounter(settings), layer
        ssh_files = ssh_config.included_files() if os.geteuid() else {}
        self._temporary = sorted({os.path.realpath(path) for path in TEMPORARY if os.path.isdir(path)})
        self._temporary = [path for path in self._temporary if policy.rules.get(path) == Access.HIDDEN]
        self._in_memory = [path for path in self._temporary if path.endswith("/shm")]
        self._attached: Layout | None = None
        rules = sorted(_pin_parents(settings, policy).items())
        # Each job has new temporary folders, so the rules for paths in those are applied again for each job.
        self._job_rules = [
            (path, access)
            for path, access in rules
            if is_within(path, *self._temporary) and not self._is_plain_temporary(path)
        ]
        self._pools_home, self._covers_pools_home = f"{settings.jobs}/home", False
        hidden = [path[1:] for path, access in rules if access == Access.HIDDEN and path.count("/") == 1]
        without = [*hidden, JOB_FOLDER[1:], TOOLS[1:]]
        if layer:
            sys.meta_path.clear()  # The job may change Python's library, and this process has rights that it lacks.
            self._mounter.shadow("/", [*without, *layer.tops], copy=layer.upper)
            layer.mount()
            rules = [rule for rule in rules if not layer.replaces(rule[0])]
        else:
            self._mounter.shadow("/", without)
        for path in (JOB_FOLDER, TOOLS, CACHE, *(f"/{name}" for name in hidden)):
            os.mkdir(path)
            self._user.chown(path)
        if with_pids:
            linux.mount("proc", "/proc", linux.NO_SETUID | linux.NO_DEVICES | linux.NO_EXEC, "proc")
        self._apply([rule for rule in rules if not is_within(rule[0], *self._temporary)])
        self._add_own_files()
        self._make_read_only(["/"], skipped=self._temporary)
        self._mounter.own_mounts.clear()
        for path, content in ssh_files.items():
            if not (layer and is_within(path, "/etc")):  # In a layer, the job owns those.
                self._mounter.replace_file(path, content)

    def cover_sudo(self) -> None:
        """Puts skyweb's sudo, which says how to ask for a layer, in place of the machine's, which cannot work."""
        if real := shutil.which("sudo", path=self._settings.environment["PATH"]):
            self._mounter.reveal(f"{self._settings.commands}/root/sudo", real := os.path.realpath(real))
            remount_read_only(real, linux.mount_points().get(real, 0))

    def set_home(self, home: str) -> None:
        """Gives the job user this home in /etc/passwd, which is where ssh looks for it."""
        if not self._layer:
            self._mounter.replace_file("/etc/passwd", self._with_home(Path("/etc/passwd").read_bytes(), home))
            return
        # `useradd` could not replace a mount. A pool's setup may have put a link or a pipe there.
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        with self._user.impersonate(), contextlib.suppress(OSError), open(os.open("/etc/passwd", flags), "r+b") as file:
            users = self._with_home(file.read(), home)
            file.seek(0)
            file.truncate(file.write(users))

    def _with_home(self, users: bytes, home: str) -> bytes:
        user, lines = self._user, users.splitlines(keepends=True)
        others = [line for line in lines if line.split(b":")[2:3] != [b"%d" % user.uid]]
        entry = f"{user.name}:x:{user.uid}:{user.gid}::{home}:{self._settings.bash}\n"
        return os.fsencode(entry) + b"".join(others)

    def attach(self, layout: Layout) -> None:
        self._mounter.enter_jobs_folder()
        if self._attached:
            # A mount follows its folder through a rename, so a job that got the last job's folder needs no new ones.
            mounts = (layout.job, JOB_FOLDER), (layout.cache, CACHE), (layout.tmp, "/tmp")
            if all(os.path.samefile(*mount) for mount in mounts):
                self._attached = layout
                return
            self._detach()
        self._attached = layout
        linux.mount(layout.job, JOB_FOLDER, linux.BIND)
        linux.mount(layout.cache, CACHE, linux.BIND)
        for name in layout.overlays:
            self._overlay(name, layout)
        if layout.home != f"{layout.job}/home":
            linux.mount(layout.home, HOME, linux.BIND)
        for path in self._temporary:
            if path in self._in_memory:
                linux.mount("shm", path, linux.NO_SETUID | linux.NO_DEVICES, "tmpfs", "mode=1777")
            else:
                linux.mount(f"{JOB_FOLDER}/tmp" if layout.overlays else layout.tmp, path, linux.BIND)
        if self._job_rules:
            self._apply(self._job_rules)
            self._make_read_only([path for path, _ in self._job_rules])
            self._mounter.own_mounts.clear()
        # Scripts and settings may name the pool's home by its real path, if its setup ran without a sandbox.
        if self._policy.rules.get(self._pools_home) == Access.READ and os.path.isdir(self._pools_home):
            linux.mount(HOME, self._pools_home, linux.BIND)
            self._covers_pools_home = True

    def bind(self, binds: Sequence[Bind], layout: Layout) -> None:
        """Adds a job's data. This cannot be undone, so the view serves no later job."""
        self._mounter.bind(binds, layout)

    def release(self) -> None:
        """Removes the job's mounts, unless they hold nothing but its plain folders and so may serve the next job."""
        layout = self._attached
        assert layout
        is_plain = not (layout.overlays or self._job_rules or self._covers_pools_home) and layout.tmp != "tmp"
        if not (is_plain and "/tmp" in self._temporary and all(map(_is_unused, self._in_memory))):
            self._detach()

    def _detach(self) -> None:
        self._attached = None
        if self._covers_pools_home:
            linux.unmount(self._pools_home)
        for path in (*self._temporary, CACHE, JOB_FOLDER):
            linux.unmount(path)

    def _is_plain_temporary(self, path: str) -> bool:
        """Whether a rule hides what is out of sight anyway, since the job has a temporary folder of its own."""
        above = (access for other, access in self._policy.rules.items() if is_within(path, other))
        return all(access == Access.HIDDEN for access in above)

    def _apply(self, rules: list[tuple[str, Access]]) -> None:
        """Hides and reveals paths, but makes nothing read-only. Each rule must follow those for its parents."""
        removed: dict[str, list[str]] = {}
        for path, access in rules:
            parent, name = os.path.split(path)
            if access != Access.HIDDEN:
                self._mounter.reveal(path, path)
            elif os.path.isdir(path) and parent != "/":
                self._mounter.mount_empty(path)
            elif os.path.lexists(path) and parent != "/":
                removed.setdefault(parent, []).append(name)
        # A file is left out of a copy of its folder, because a mount on it would go if the file were replaced.
        for parent, names in removed.items():
            self._mounter.shadow(parent, without=names)
        for alias, real in self._policy.aliases.items():
            if (
                not (self._layer and self._layer.replaces(alias))
                and not os.path.lexists(alias)
                and os.path.lexists(real)
            ):
                with self._user.impersonate(), contextlib.suppress(OSError):
                    os.makedirs(os.path.dirname(alias), exist_ok=True)
                    os.symlink(real, alias)

    def _add_own_files(self) -> None:
        for name in ("bin", "python"):
            self._mounter.reveal(f"{self._settings.jobs}/{name}", f"{TOOLS}/{name}")
            self._mounter.own_mounts.add(f"{TOOLS}/{name}")
        for name in POOL_FOLDERS if self._pools_home in self._policy.rules else ():
            self._mounter.reveal(f"{self._settings.jobs}/{name}", f"{POOL}/{name}")
            self._mounter.own_mounts.add(f"{POOL}/{name}")
        # The machine's terminals and message queues belong to the account.
        if os.path.isdir("/dev/pts"):
            linux.mount("devpts", "/dev/pts", linux.NO_SETUID, "devpts", "newinstance,ptmxmode=0666,mode=0620")
            if not os.path.islink("/dev/ptmx"):
                linux.mount("/dev/pts/ptmx", "/dev/ptmx", linux.BIND)
        if os.path.ismount("/dev/mqueue"):
            linux.mount("mqueue", "/dev/mqueue", linux.NO_SETUID, "mqueue")

    def _make_read_only(self, tops: Sequence[str], skipped: Sequence[str] = ()) -> None:
        """Makes each mount at or below `tops` read-only, unless it is the machine's and the job may write there."""
        for point, flags in linux.mount_points().items():
            if self._layer and point in self._layer.mounts:
                continue
            is_closed = point in self._mounter.own_mounts or self._policy.access(point) != Access.WRITE
            if is_closed and not flags & linux.READ_ONLY and is_within(point, *tops) and not is_within(point, *skipped):
                remount_read_only(point, flags)

    def _overlay(self, name: str, layout: Layout) -> None:
        work = f"{layout.data}/layers/{name}"
        os.makedirs(work)
        options = (
            f"lowerdir={name},upperdir={layout.job}/{name},workdir={work},{self._settings.sandbox.overlay_options}"
        )
        linux.mount("overlay", f"{JOB_FOLDER}/{name}", 0, "overlay", options)


def keep_mounted(policy: Policy, root: int) -> None:
    """Keeps the machine's mounts of the guarded paths busy until this process exits. `root` is the machine's `/`.

    An automounter removes an idle mount with its folder, which takes the sandbox's cover along. The job's next use of
    the path would then mount it anew, with no cover.
    """
    for path, access in policy.rules.items():
        if access != Access.WRITE and policy.access(os.path.dirname(path)) == Access.WRITE:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.open(f".{path}", os.O_PATH, dir_fd=root)


def _pin_parents(settings: WorkerSettings, policy: Policy) -> dict[str, Access]:
    """Returns the policy's rules, with a mount for each folder that a job could rename to escape a rule below it."""
    rules, can_rename = dict(policy.rules), False
    with settings.user.impersonate():
        for path in (Path(path) for path, access in policy.rules.items() if access != Access.WRITE):
            for folder in (path, *path.parents[:-2]):
                parent = str(folder.parent)
                if parent != "/" and policy.access(parent) == Access.WRITE and _may_rename(folder):
                    rules.setdefault(str(folder), Access.WRITE)
                    can_rename = True
    # A mount point can still be renamed from a namespace that lacks the mount, so the job must not make one.
    # A container that masks /proc also makes this setting read-only. There, Landlock forbids the job's mounts.
    if can_rename and settings.user.uid:
        seccomp.refuse_user_namespaces()
    return rules


def _is_unused(shared_memory: str) -> bool:
    return stat.S_IMODE(os.stat(shared_memory).st_mode) == 0o1777 and not os.listdir(shared_memory)


def _may_rename(path: Path) -> bool:
    if not (os.access(path.parent, os.W_OK) and os.path.lexists(path)):
        return False
    parent = path.parent.stat()
    return not parent.st_mode & stat.S_ISVTX or os.geteuid() in (0, parent.st_uid, path.lstat().st_uid)
