"""A machine for one test: mounts and IPC of its own, in which an account exists that the real machine lacks."""

import contextlib
import functools
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import pytest

from skyweb.agent import bundle
from tests.agent.conftest import serving
from tests.support.harness import eventually
from tests.system.sandbox.table import shared_disk

_BOOT = """
set -e; cd "$1"
mkdir "tmp/$(basename "$2")"; mount --bind "$2" "tmp/$(basename "$2")"
for folder in /run /dev/shm /var/tmp; do mount -t tmpfs tmpfs $folder; done
for file in passwd group; do mount --bind $file /etc/$file; done
mount --bind data/homes homes; mount --rbind tmp /tmp
mknod -m 666 /run/fuse c 10 229; mount --bind /run/fuse /dev/fuse
echo up; exec cat
"""


class Machine:
    """Its agent runs as the account, or else as root with the account as the job user.

    The homes are a bind mount, so each has a second name. `disk/team` is open only to a supplementary group. Its /tmp
    is its own, but for `visible`, a folder of the real one. `in_memory` puts its workers' folders on a tmpfs.
    """

    def __init__(self, as_root, visible=None, in_memory=False):
        if os.geteuid():
            pytest.skip("making an account needs root")
        self.as_root, self.uid = as_root, 100_000 + 2 * secrets.randbelow(10**6)
        self.variables = []  # More for the agent, as NAME=VALUE.
        self._visible, self._in_memory, self._cleanup = visible, in_memory, contextlib.ExitStack()

    def __enter__(self):
        self.disk, uid, team = self._cleanup.enter_context(shared_disk()), self.uid, self.uid + 1
        folder = self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir="/srv")))
        folder.chmod(0o755)
        # The test sees the first name, and the machine both.
        self.real_home, self.home = folder / "data/homes/account", folder / "homes/account"
        for path in (
            self.real_home,
            folder / "homes",
            folder / "root",
            self.disk / "team",
            folder / "workers",
            folder / "tmp",
        ):
            path.mkdir(parents=True)
        if self._in_memory:
            subprocess.run(["mount", "-ttmpfs", "-omode=755", "tmpfs", folder / "workers"], check=True)
            self._cleanup.callback(subprocess.run, ["umount", "--lazy", folder / "workers"], check=True)
        for path in (self.real_home, *[folder / "workers"] * (not self.as_root)):
            os.chown(path, uid, uid)
        (folder / "tmp").chmod(0o1777)
        os.chown(self.disk / "team", 0, team)
        (self.disk / "team").chmod(0o770)
        users = f"root:x:0:0::{folder}/root:/bin/bash\naccount:x:{uid}:{uid}::{self.home}:/bin/bash\n"
        (folder / "passwd").write_text(users)
        (folder / "group").write_text(f"root:x:0:\naccount:x:{uid}:\nteam:x:{team}:account\n")
        (folder / "agent.pyz").write_bytes(bundle.build())
        boot = ["unshare", "--mount", "--ipc", "sh", "-c", _BOOT, "sh", folder, self._visible or self.disk]
        holder = self._cleanup.enter_context(subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"up\n"
        self.pid, self.root = holder.pid, Path(f"/proc/{holder.pid}/root")
        self.flags = ["--job-user=account"] * self.as_root
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    @property
    def agent(self):
        """The command that runs the agent."""
        login = [] if self.as_root else ["setpriv", "--reuid=account", "--regid=account", "--init-groups"]
        variables = [f"HOME={self.folder / 'root' if self.as_root else self.home}", f"PATH={self.disk}/bin:/usr/bin"]
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--ipc"]
        return [*enter, *login, "env", "-i", *variables, *self.variables, "python3", self.folder / "agent.pyz"]

    @contextlib.contextmanager
    def scripted(self, scratch, folder=None):
        """Yields a worker of a scripted server, whose agent runs here."""
        with serving(scratch) as worker:
            worker.dir = folder or self.folder / "workers/worker"
            worker.start = functools.partial(worker.start, "--token=any", *self.flags, program=self.agent)
            worker.stop_all = functools.partial(self.stop_all, worker.dir)
            yield worker.start()

    def stop_all(self, folder):
        subprocess.run([*self.agent, "--stop-all", f"--dir={folder}"], check=True)

    def join(self, server, pool, *flags, name="worker"):
        """Starts an agent in `workers/NAME`, which ends with the machine."""
        token, folder = server.api("POST", f"/pools/{pool}/tokens", {})["token"], self.folder / "workers" / name
        own = [f"--url={server.url}", f"--token={token}", f"--dir={folder}", f"--name={name}", "--cpus=2", "--memory=8"]
        agent = server.spawn(f"{pool}-{name}", *self.agent, *own, *self.flags, *flags)
        self._cleanup.callback(server.kill, f"{pool}-{name}")
        self._cleanup.callback(self.stop_all, folder)
        eventually(lambda: server.worker(name, pool).get("status") == "READY" or agent.poll() is not None)
        assert agent.poll() is None, server.output()

    def bind(self, source, target):
        subprocess.run(["nsenter", f"--target={self.pid}", "--mount", "mount", "--bind", source, target], check=True)
