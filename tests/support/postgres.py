"""A private PostgreSQL server, which a test may kill and start again."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg2

from skyweb.agent.system import processes
from tests.support.harness import eventually
from tests.support.ports import free_port


def find_programs():
    """Returns the folder of PostgreSQL's programs, or None. Debian keeps them off the PATH."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = shutil.which("initdb") or next(reversed(installed), None)
    return initdb and Path(initdb).resolve().parent


class Postgres:
    def __init__(self):
        self.programs = find_programs()
        self.folder = Path(tempfile.mkdtemp(prefix="skyweb-postgres-"))
        self.port = free_port()
        self.url = f"postgres://postgres@127.0.0.1:{self.port}/postgres"
        self.process = None
        self._as_owner = {"cwd": self.folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self.folder, "postgres")
            self._as_owner |= {"user": "postgres", "group": "postgres", "extra_groups": []}

    def __enter__(self):
        initdb = [self.programs / "initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, capture_output=True, **self._as_owner)
        self.start()
        return self

    def __exit__(self, *error):
        if self.process:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(60)
        shutil.rmtree(self.folder)

    def start(self):
        eventually(self._started)

    def kill(self):
        """Kills the server and each backend. Backends have their own sessions, so `killpg` would miss them."""
        self.process.send_signal(signal.SIGSTOP)
        for backend in processes.descendants(processes.snapshot(), [self.process.pid]):
            processes.send(backend.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.process = None

    def _started(self):
        # PostgreSQL exits at once if a killed backend still holds its shared memory, so keep starting it.
        if not self.process or self.process.poll() is not None:
            # What a killed process has written is still in the kernel's cache, so fsync would change nothing here.
            options = ["-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-c", "fsync=off"]
            with (self.folder / "log").open("ab") as log:
                command = [self.programs / "postgres", "-D", "data", *options]
                self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
        with suppress(psycopg2.OperationalError):
            psycopg2.connect(self.url).close()
            return True
        return False
