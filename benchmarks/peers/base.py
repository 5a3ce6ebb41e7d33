"""The interface that the workloads use to drive a system, and the namespaces in which a peer runs."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

from skyweb.agent.system.processes import Process, descendants, snapshot

CACHE = Path(os.environ.get("SKYWEB_TEST_CACHE", "/var/cache/skyweb-tests"))
SLOTS = 8


class TooLarge(Exception):
    """A peer cannot take this much work as it is set up."""


class Array(NamedTuple):
    id: Any
    count: int
    sent: float
    acknowledged: float


class System:
    """A scheduler to measure, which runs inside a `with` block. Each defines the methods that its workloads call:

    submit(script, count)      sends one array
    wait(array, state)         returns when its last job ended, having checked that all are in that state
    until_full(array)          returns once its jobs take every slot
    cancel(array)
    queue_up(script, count)    takes every slot, and submits jobs named "waiting" one by one
    listing(everything)        returns what the list command prints
    processes()
    """

    title: str
    slow = False  # If set, the long workloads run only one round.

    def __init__(self, slots: int = SLOTS, round_trip: float = 0) -> None:
        self.slots, self.round_trip, self.stack = slots, round_trip, ExitStack()

    @classmethod
    def lacks(cls) -> list[str]:
        return []

    def __enter__(self) -> Self:
        with self.stack:
            self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="skyweb-peer-")))
            self.prepare()
            self.start()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.stack.close()

    def prepare(self) -> None:
        """Runs once, before the first start."""

    def start(self) -> None:
        """Returns once the system is ready."""

    def settle(self) -> None:
        """Waits for any work that continues after `start` has returned."""

    def logs(self) -> set[Path]:
        return set(self.folder.glob("logs/*/*.log"))


class Isolated(System):
    """A system in its own network and PID namespaces. It has only loopback, and all its processes end with its init."""

    programs: tuple[str, ...] = ()
    package = ""
    # With 127.0.0.1 as the only address, Slurm cannot resolve any name.
    INIT = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && echo && read"

    @classmethod
    def lacks(cls) -> list[str]:
        path = f"{os.environ['PATH']}:/usr/sbin"
        missing = [name for name in ("ip", "unshare", "nsenter", *cls.programs) if not shutil.which(name, path=path)]
        if cls.package and not (CACHE / cls.package / "installed").exists():
            missing.append(f"{cls.package} (run benchmarks/install-peers)")
        return missing + ["root"] * (os.geteuid() != 0)

    def prepare(self) -> None:
        self.env = {"PATH": f"{CACHE / self.package}/bin:/usr/bin:/bin:/usr/sbin", "HOME": str(self.folder)}
        self.env["LANG"] = "C.UTF-8"
        self.unshare: subprocess.Popen | None = None
        self.stack.callback(self.stop)

    def start(self) -> None:
        command = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", self.INIT]
        self.unshare = subprocess.Popen(command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.unshare.stdout.readline(), "cannot make namespaces"
        self.init = descendants(snapshot(), [self.unshare.pid])[0].pid
        self.inside = [
            "nsenter",
            f"--target={self.init}",
            "--net",
            "--uts",
            "--pid",
            "--mount",
            f"--wdns={self.folder}",
        ]

    def stop(self) -> None:
        if self.unshare:
            self.unshare.communicate(b"\n")  # INIT exits when it reads a line.
            self.unshare = None

    def call(self, *command: object) -> str:
        streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        result = subprocess.run([*self.inside, *map(str, command)], env=self.env, **streams)
        assert not result.returncode, f"{command}: {result.stdout[-2000:]}{result.stderr[-2000:]}"
        return result.stdout

    def processes(self) -> list[Process]:
        return descendants(snapshot(), [self.init])


def command_of(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
    except OSError:  # The process has ended.
        return ""
