"""Runs skyweb as real processes, with a temporary home and, if SKYWEB_TEST_POSTGRES is set, a temporary database."""

import fcntl
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import psycopg2

from tests.support.ports import free_port

BIN = Path(sys.executable).parent
UNFINISHED = ("PENDING", "STARTING", "RUNNING", "RECOVERING", "CANCELLING")
FIRST_ADMIN = """
import sys
from skyweb.up import first_run
first_run.migrate()
first_run.save_client_file(sys.argv[-1].rpartition("#")[2], first_run.first_admin())
"""
_no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(check, within=60, pause=None):
    """Polls `check`, and returns its first true result. The long deadline only keeps a broken test from hanging.

    By default the pause grows during a long wait, because each check of a server takes CPU time from other tests.
    """
    start = time.monotonic()
    while not (result := check()):
        waited = time.monotonic() - start
        assert waited < within, f"still not true after {within} s: {check}"
        time.sleep(min(max(waited / 5, 0.05), 0.5) if pause is None else pause)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def identity(pid="$$"):
    """Returns shell text that expands to a word for one of a job's processes: its PID namespace, pid and start time.

    A job's own pids name other processes on the machine. So a test never signals or checks one, but has the job print
    this word, and passes it to `real_pid` or `has_ended`.
    """
    return f"$(stat -Lc %i /proc/self/ns/pid)-{pid}-$(set -- $(cat /proc/{pid}/stat); echo ${{22}})"


def real_pid(word):
    """Returns the machine's pid of the running process for which a job printed `identity`."""
    [pid] = _running_as(word)
    return pid


def has_ended(word):
    return not _running_as(word)


def _running_as(word):
    parts = re.fullmatch(r"(\d+)-(\d+)-(\d+)", word.strip())
    assert parts, f"{word!r} did not come from `identity`"
    namespace, own_pid, started_at = parts.groups()
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            fields = (folder / "stat").read_text().rpartition(") ")[2].split()
            if fields[0] == "Z" or fields[19] != started_at:
                continue
            is_same_pid = re.search(rf"^NSpid:.*\t{own_pid}$", (folder / "status").read_text(), re.MULTILINE)
            if is_same_pid and (folder / "ns/pid").stat().st_ino == int(namespace):
                found.append(int(folder.name))
    return found


class ApiError(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status, self.body = status, body


def _run_sql(url, statement):
    with closing(psycopg2.connect(url)) as connection:
        connection.autocommit = True
        connection.cursor().execute(statement)


class Template:
    """A migrated, empty database of each kind. The first process to need one makes it, for all that share `folder`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._database = f"skyweb_{self.folder.name.encode().hex()[-16:]}"

    def sqlite_file(self):
        self._make(file := self.folder / "sqlite", lambda made: shutil.copy(made.home / "skyweb.sqlite3", file))
        return file

    def postgres_database(self):
        def keep(made):
            _run_sql(made.postgres, f"CREATE DATABASE {self._database} TEMPLATE {made.database}")
            url_file.write_text(made.postgres)

        self._make(url_file := self.folder / "postgres", keep)
        return self._database

    def remove(self):
        if (url_file := self.folder / "postgres").exists():
            _run_sql(url_file.read_text(), f"DROP DATABASE {self._database}")
        shutil.rmtree(self.folder)

    def _make(self, file, keep):
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                with Deployment(fresh=True) as made:
                    made.cli("manage", "migrate", "-v0", "--skip-checks", check=True)
                    keep(made)


class Deployment:
    """One installation. Pass settings as in `Deployment(WORKER_LOST_AFTER=4)`, or change `env` before starting it.

    Migrating takes seconds, so under pytest the database starts as a copy of a migrated one, unless `fresh` is set.
    """

    template = None  # Under pytest, the run's Template.
    shared_paths = ()  # Under pytest, the folders of `tmp_path` and `scratch`, so that jobs can write there.
    make_proxy = None  # If set, it is called with the list of ports, and returns an Nginx to put in front.

    def __init__(self, host="127.0.0.1", postgres=None, fresh=False, **settings):
        self.folder = Path(tempfile.mkdtemp(prefix="skyweb-"))
        self.folder.chmod(0o755)
        self.home = self.folder / "home"
        self.host, self.port = host, free_port()
        self.url = self.public_url = f"http://{host}:{self.port}"
        self._proxy = ExitStack()
        self.processes, self.commands, self.agent_dirs = {}, {}, [self.home / "worker"]
        self._tracebacks = 0
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SKYWEB_", "DJANGO_"))}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)
        inherited.pop("COLUMNS", None)  # pytest-xdist sets it, and tables would wrap to it.
        own = {"HOME": self.home, "STOP_GRACE": 2, "ALLOWED_HOSTS": host}
        own |= {"SHARED_PATHS": ",".join(map(str, self.shared_paths)), **settings}
        self.env = inherited | {f"SKYWEB_{name}": str(value) for name, value in own.items()}
        self.postgres = postgres or os.environ.get("SKYWEB_TEST_POSTGRES")
        self.database = f"skyweb_{secrets.token_hex(6)}"
        if self.postgres:
            self.env["SKYWEB_DATABASE_URL"] = urlsplit(self.postgres)._replace(path=f"/{self.database}").geturl()
        if fresh or postgres or not self.template:
            if self.postgres:
                self._sql(f"CREATE DATABASE {self.database}")
        elif self.postgres:
            self._sql(f"CREATE DATABASE {self.database} TEMPLATE {self.template.postgres_database()}")
        else:
            self.home.mkdir(mode=0o700)
            shutil.copy(self.template.sqlite_file(), self.home / "skyweb.sqlite3")

    def __enter__(self):
        if self.make_proxy:
            proxy = self._proxy.enter_context(self.make_proxy([self.port]))
            self.env |= proxy.env
            self.public_url = proxy.url
        return self

    def __exit__(self, *error):
        self._proxy.close()
        for name in list(self.processes):
            self.kill(name)
        for folder in {*self.agent_dirs, *(pid_file.parent for pid_file in self.home.glob("*/*/agent.pid"))}:
            if folder.exists():
                self.cli("agent", "--stop-all", f"--dir={folder}")
        if self.postgres:
            self._sql(f"DROP DATABASE {self.database} WITH (FORCE)")
        shutil.rmtree(self.folder, ignore_errors=True)

    def share(self):
        """Makes the folder `shared`, in which jobs can write without pytest's fixtures. Call it before starting."""
        self.shared = self.folder / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o777)
        self.env["SKYWEB_SHARED_PATHS"] += f",{self.shared}"
        return self

    # Processes

    def up(self, *flags):
        """Starts `skyweb up` as the process "up", and waits until it is ready."""
        before = self.output("up").count("skyweb is ready")
        process = self.spawn("up", BIN / "skyweb", "up", f"--host={self.host}", f"--port={self.port}", *flags)
        eventually(lambda: self.output("up").count("skyweb is ready") > before or process.poll() is not None)
        assert process.poll() is None, self.output()
        return self

    def apart(self):
        """Starts "web" and "scheduler" as separate processes, as in production, with no worker."""
        self.cli("manage", "shell", "-v0", "-c", f"{FIRST_ADMIN}#{self.url}", check=True)
        self.spawn("web", BIN / "daphne", "-v0", "-b", self.host, "-p", self.port, "skyweb.asgi:application")
        self.spawn("scheduler", BIN / "skyweb", "manage", "scheduler")
        eventually(self.answers)
        return self

    def agent(self, name, *flags, pool="default", url=None, prefix=(), cpus=2):
        """Starts an agent, and waits until its worker is ready. `name` names both the process and the worker."""
        token = self.api("POST", f"/pools/{pool}/tokens", {})["token"]
        self.agent_dirs.append(self.folder / name)
        own = [f"--url={url or self.url}", f"--token={token}", f"--dir={self.folder / name}", f"--name={name}"]
        process = self.spawn(name, *prefix, BIN / "skyweb", "agent", *own, f"--cpus={cpus}", "--memory=8", *flags)
        eventually(lambda: self.worker(name, pool).get("status") == "READY" or process.poll() is not None)
        assert process.poll() is None, self.output()

    def spawn(self, name, *command):
        self.commands[name] = command
        with (self.folder / f"{name}.out").open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                map(str, command), env=self.env, cwd=self.folder, start_new_session=True, **streams
            )
        self.processes[name] = process
        return process

    def kill(self, name, how=signal.SIGKILL):
        process = self.processes.pop(name)
        process.send_signal(how)
        return process.wait(60)

    def restart(self, name):
        """Starts the named process again with the same command, killing it first if it is running."""
        if name in self.processes:
            self.kill(name)
        self.spawn(name, *self.commands[name])

    def lose_machine(self, name):
        """Kills the agent and all its jobs, without the server being told."""
        self.kill(name)
        self.cli("agent", "--stop-all", f"--dir={self.folder / name}", check=True)

    def output(self, name="*"):
        files = sorted(self.folder.glob(f"{name}.out"))
        return "".join(f"--- {file.stem}\n{file.read_text(errors='replace')}" for file in files)

    def new_tracebacks(self):
        """Returns the number of tracebacks that the processes have printed since the last call."""
        before, self._tracebacks = self._tracebacks, self.output().count("Traceback (most recent call last)")
        return self._tracebacks - before

    # As a user

    @property
    def token(self):
        return json.loads((self.home / "client.json").read_text())["token"]

    def cli(self, *arguments, check=False, env=None, **options):
        command = [BIN / "skyweb", *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 150, "cwd": self.folder} | options
        result = subprocess.run(command, env=self.env | (env or {}), **options)
        assert not (check and result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def api(self, method, path, body=None, token=None, headers=None, **query):
        """Returns decoded JSON, or bytes for other replies. Raises ApiError, or OSError if nothing answers."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {
            "Authorization": f"Bearer {token or self.token}",
            "Content-Type": "application/json",
            **(headers or {}),
        }
        url = f"{self.url}/api/v1{path}?{urlencode(query, doseq=True)}"
        try:
            with _no_proxy.open(urllib.request.Request(url, data, headers, method=method), timeout=90) as reply:
                content = reply.read()
                return json.loads(content) if "json" in reply.headers.get("Content-Type", "") else content
        except urllib.error.HTTPError as error:
            raise ApiError(error.code, error.read().decode()) from None

    def answers(self):
        with suppress(OSError, ApiError):
            return bool(self.api("GET", "/me"))
        return False

    def launch(self, yaml, **fields):
        """Returns the first job's id."""
        return self.api("POST", "/jobs", {"yaml": yaml, **fields})["job_ids"][0]

    def job(self, job_id):
        return self.api("GET", f"/jobs/{job_id}")

    def until(self, job_id, *statuses, within=90, pause=None):
        """Waits for one of the statuses, or by default for the end, and returns the job."""

        def reached():
            job = self.job(job_id)
            over = job["status"] not in UNFINISHED
            assert not over or not statuses or job["status"] in statuses, f"{job['status']}: {job['failure_reason']}"
            if over or job["status"] in statuses:
                return job
            if is_for_end:  # This costs the server a quarter as much as polling, and returns as soon as the job ends.
                self.api("POST", "/jobs/wait", {"job_ids": [job_id], "timeout": 5})
            return None

        is_for_end = pause is None and not {*statuses} & {*UNFINISHED}
        return eventually(reached, within, 0.01 if is_for_end else pause)

    def log(self, job_id, **query):
        return self.api("GET", f"/jobs/{job_id}/logs", **query).decode()

    def events(self, job_id):
        return self.api("GET", f"/jobs/{job_id}/events")["events"]

    def worker(self, name, pool="default"):
        return next((one for one in self.api("GET", f"/pools/{pool}")["workers"] if one["name"] == name), {})

    def _sql(self, statement):
        _run_sql(self.postgres, statement)
