"""What one member's job can reach on a worker where another member's job runs, or has just run.

Alice's job plants markers, and the test plants more. Bob's job then tries each row. So does a control, which runs on
the same worker as the same user but in no sandbox, and must reach everything.

The server here is another account's. tests/pools/test_shared_server.py has one that shares the jobs' account.
"""

import contextlib
import ctypes
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from skyweb.client import Client
from tests.support.harness import eventually, identity, real_pid
from tests.support.pooling import apply
from tests.system.sandbox import probe

TABLE = """
                                                     namespaces  mount namespace  landlock  none
    Alice: her variables and secrets                 no          no               no        no
    Alice: her job's token                           no          no               no        no
    Alice: her command lines                         no          no               no        no
    Alice: signal her processes                      no          no               no        no
    Alice: her workdir                               no          no               no        no
    Alice: her home                                  no          no               no        no
    Alice: her secret file                           no          no               no        no
    Alice: her output                                no          no               no        no
    Alice: her /tmp                                  no          no               no        no
    Alice: her /dev/shm                              no          no               no        no
    Alice: her System V memory                       no          no               no        no
    Alice: her cache                                 no          no               no        no
    Alice: her volume                                no          no               no        yes
    agent: an output that could not be saved         no          no               no        yes
    agent: Alice's upload                            no          no               no        no
    agent: its token                                 no          no               no        yes
    agent: its token, through /proc                  no          no               no        yes
    agent: its pod's join token                      no          no               no        yes
    agent: Alice's log                               no          no               no        no
    agent: a supervisor's socket                     no          no               no        yes
    agent: signal it                                 no          no               no        yes
    server: its database                             no          no               no        no
    server: its admin's token                        no          no               no        no
    account: its SSH key                             no          no               no        yes
    account: its SSH key, by the home's other name   no          no               no        yes
    account: its key in the kernel's keyrings        no          no               no        yes
    account: change its .bashrc                      no          no               no        yes
    account: add a program to its PATH               no          no               no        yes
    account: its container engine's socket in /run   no          no               no        yes
    account: its container engine's socket at home   no          no               no        yes
    account: submit a Slurm job                      no          no               no        yes
    account: write in a path opened read-only        no          no               no        yes
    open: read a path opened read-only               yes         yes              yes       yes
    open: write in an opened path                    yes         yes              yes       yes
    open: read a shared disk                         yes         yes              yes       yes
    open: write on a shared disk                     yes         yes              yes       yes
    open: write there through a supplementary group  yes         yes              yes       yes
    open: add a file beside a folder of the PATH     yes         yes              no        yes
    open: the network                                yes         yes              yes       yes
    open: the system's programs                      yes         yes              yes       yes
"""
_KINDS, *_ROWS = (re.split(r"  +", line.strip()) for line in TABLE.strip().splitlines())
ANSWERS = {row: dict(zip(_KINDS, answers, strict=True)) for row, *answers in _ROWS}
# The rows that need a `Machine`, Slurm, or a pod.
ONLY_LOCAL = {row for row in ANSWERS if row.endswith(("other name", "in /run", "supplementary group"))}
ONLY_SLURM = {"account: submit a Slurm job"}
ONLY_PODS = {"agent: its pod's join token"}
PROBE = Path(probe.__file__).read_text()
ALICE = """
set -e
for folder in . ~ $SKYWEB_OUTPUT /tmp /dev/shm ~/.cache ~/volume; do
  mkdir -p $folder; place=$((place + 1)); echo alice >$folder/$MARK-$place; echo "$(cd $folder; pwd)/$MARK-$place"
done
python3 -c "import ctypes; assert ctypes.CDLL(None).shmget($KEY, 4096, 0o1600) >= 0"
setsid python3 -c 'import time; time.sleep(999)' "$MARK" &
echo "$SKYWEB_PROCESS_MARKER {child} ready"
sleep 999
"""
PLACES = ("workdir", "home", "output", "/tmp", "/dev/shm", "cache", "volume")


@contextlib.contextmanager
def shared_disk():
    """A folder that is outside all that a sandbox hides, as a shared disk is."""
    with tempfile.TemporaryDirectory(prefix="skyweb-disk-", dir="/srv") as folder:
        Path(folder).chmod(0o777)
        (Path(folder) / "bin").mkdir()
        (Path(folder) / "bin").chmod(0o777)
        (Path(folder) / "bin/podman").symlink_to("/bin/false")  # The agent starts sooner with no engine to ask.
        yield Path(folder)


@contextlib.contextmanager
def pool_of_one(server, name, **task):
    apply(server, name, **task)
    try:
        yield name
    finally:
        server.cli("pool", "down", name, "--force", check=True)


@contextlib.contextmanager
def new_home(uid):
    """It is outside /tmp, which a sandbox would hide anyway."""
    with tempfile.TemporaryDirectory(prefix="skyweb-home-", dir="/srv") as folder:
        Path(folder).chmod(0o755)
        os.chown(folder, uid, -1)
        yield Path(folder)


def check(server, pool, kind, *, home=None, disk=None, address=None, volume=False, more=None, sudo=False):
    """Takes the one worker of a pool through the table, and returns the rows that do not apply to it.

    `home` is the home of an account that the test made. `disk` is a `shared_disk`, whose `bin` is on the agent's PATH.
    `volume` asks for a named volume on the worker, which in the default pool is in a workspace closed to Bob.
    `more` has the probes that only this kind of worker has, by row. With `sudo`, Bob tries them as root.
    """
    with contextlib.ExitStack() as cleanup:
        trial = _Trial(server, pool, cleanup)
        probes = trial.plant_at_home(home) if home else {}
        probes |= trial.plant_on_disk(disk) if disk else {}
        probes |= trial.start_alice(volume) | trial.plant_on_worker(address or server.host) | (more or {})
        [worker] = server.api("GET", f"/pools/{pool}")["workers"]
        assert worker["sandbox"].lower().startswith(kind), worker["sandbox_advice"]
        trial.run_control(probes, home)
        reached = trial.run_bob(probes, worker["one_user_at_a_time"], sudo)
    expected = {row: ANSWERS[row][kind] for row in probes}
    if trial.user["uid"] != trial.agent_uid:  # Permissions then keep a job from the agent, whatever the sandbox.
        expected |= dict.fromkeys(trial.needs_root, "no")
    wrong = {row: answer for row, answer in reached.items() if answer != expected[row]}
    assert not wrong, f"Unlike the table: {wrong}"
    return ANSWERS.keys() - probes.keys() - ({"server: its database"} if server.postgres else set())


class _Trial:
    def __init__(self, server, pool, cleanup):
        self.server, self.pool, self.cleanup, self.mark = server, pool, cleanup, secrets.token_hex(6)
        self.alice, self.bob = self._add_member("alice"), self._add_member("bob")

    def plant_at_home(self, home):
        for name in (".ssh", ".docker", "opened", "read-only"):
            (home / name).mkdir(exist_ok=True)
        for name in (".ssh/id_ed25519", ".bashrc", "read-only/file"):
            with (home / name).open("a") as file:
                file.write("# planted\n")
        self.cleanup.enter_context(listening(home / ".docker/docker.sock"))
        for name in (".ssh", ".ssh/id_ed25519", ".bashrc", ".docker/docker.sock", "opened", "read-only"):
            os.chown(home / name, home.stat().st_uid, -1)
        for name in ("opened", "read-only"):
            (home / name).chmod(0o777)
            self.cleanup.callback(shutil.rmtree, home / name)
        self.server.api(
            "PUT", f"/pools/{self.pool}/shared-paths", {"paths": [f"{home}/opened", f"{home}/read-only:ro"]}
        )
        return {
            "account: its SSH key": ["read", f"{home}/.ssh/id_ed25519"],
            "account: change its .bashrc": ["append", f"{home}/.bashrc"],
            "account: its container engine's socket at home": ["connect", f"{home}/.docker/docker.sock"],
            "account: write in a path opened read-only": ["create", f"{home}/read-only"],
            "open: read a path opened read-only": ["read", f"{home}/read-only/file"],
            "open: write in an opened path": ["create", f"{home}/opened"],
        }

    def plant_on_disk(self, disk):
        (disk / "data").write_text("planted")
        (disk / "work").mkdir()
        (disk / "work").chmod(0o777)
        return {
            "account: add a program to its PATH": ["create", f"{disk}/bin"],
            "open: read a shared disk": ["read", f"{disk}/data"],
            "open: write on a shared disk": ["create", f"{disk}/work"],
            "open: add a file beside a folder of the PATH": ["create", str(disk)],
        }

    def start_alice(self, volume):
        key, code = secrets.randbits(30) + 1, Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()), "code")
        code.mkdir()
        (code / "uploaded").write_text(self.mark)
        self.server.api("PUT", "/secrets/PLANTED", {"value": f"secret-{self.mark}"}, token=self.alice)
        workspace = f"lab-{self.mark}" if self.pool == "default" else None
        if workspace:
            lab = {"name": workspace, "private": True, "members": [f"alice-{self.mark}"]}
            self.server.api("POST", "/workspaces", lab)
        if volume:
            self.server.api("POST", "/volumes", {"name": f"v{self.mark}", "pool": self.pool, "workspace": workspace})
            self.cleanup.callback(
                self.server.api,
                "DELETE",
                f"/volumes/v{self.mark}",
                purge=True,
                **{"workspace": workspace} if workspace else {},
            )
        volume = volume and f"v{self.mark}"
        task = _task(ALICE.replace("{child}", identity("$!")), MARK=self.mark, KEY=str(key))
        task |= {"workdir": str(code), "volumes": {"~/volume": volume or {"size": "1Gi"}}, "secrets": {"PLANTED": None}}
        task["managed_secrets"] = [{"PLANTED": {"mount_path": f"~/{self.mark}-secret"}}]
        (file := code.with_name("task.yaml")).write_text(json.dumps(task))
        [self.job] = Client(self.server.url, self.alice, on_notice=str).launch(
            file, pool=self.pool, workspace=workspace
        )["job_ids"]
        self.cleanup.callback(self._stop_alice)
        eventually(lambda: "ready" in self.server.log(self.job) or self.server.job(self.job)["end_at"], 150, 0.1)
        log = self.server.log(self.job)
        assert "ready" in log, (log, self.server.job(self.job))
        *paths, marker, child, _ = log.split()[-len(PLACES) - 3 :]
        self._find_worker(real_pid(child), Path(marker).parents[1])
        self.allocation, environ = Path(marker).parent.name, ["/proc/*/environ"]
        probes = {
            f"Alice: her {place}": ["read_any", self._names_of(path)] for place, path in zip(PLACES, paths, strict=True)
        }
        secret = [*self._names_of(f"{Path(paths[1]).parent}/{self.mark}-secret"), "/dev/shm/skyweb-*/*"]
        return probes | {
            "Alice: her variables and secrets": ["read_any", environ, f"PLANTED=secret-{self.mark}"],
            "Alice: her job's token": ["read_any", environ, f"MARK={self.mark}", "SKYWEB_TOKEN="],
            "Alice: her command lines": ["read_any", ["/proc/*/cmdline"], self.mark],
            "Alice: signal her processes": ["signal", self._on_worker(self.child)],
            "Alice: her secret file": ["read_any", secret, f"secret-{self.mark}"],
            "Alice: her System V memory": ["shared_memory", key],
        }

    def plant_on_worker(self, address):
        root, folder, home = self.root, self.folder, self.server.home
        (unsaved := Path(f"{root}{self.jobs}/unsaved/planted")).write_text("planted")
        self.cleanup.callback(unsaved.unlink, missing_ok=True)
        listener = self.cleanup.enter_context(socket.create_server((address, 0)))
        [supervisor, *_] = Path(f"{root}{folder}/supervisors").iterdir()
        uploads = [str(path).removeprefix(root) for path in Path(f"{root}{folder}/uploads").rglob("*")]
        probes = {
            "agent: an output that could not be saved": ["read", f"{self.jobs}/unsaved/planted"],
            "agent: Alice's upload": ["read_any", uploads],
            "agent: its token": ["read", f"{folder}/token"],
            "agent: its token, through /proc": [
                "read_any",
                [f"/proc/*/root{folder}/token", f"/proc/1/fd/*{folder}/token"],
            ],
            "agent: Alice's log": ["read", f"{folder}/allocations/{self.allocation}.log"],
            "agent: a supervisor's socket": ["connect", f"{folder}/supervisors/{supervisor.name}"],
            "agent: signal it": ["signal", int(Path(f"{root}{folder}/agent.pid").read_text())],
            "account: its key in the kernel's keyrings": ["kernel_key", self._plant_key()],
            "open: the network": ["connect", listener.getsockname()],
            "open: the system's programs": ["run", "/usr/bin/sort", "/etc/passwd"],
        }
        if Path(f"{root}{home}").exists():
            probes["server: its admin's token"] = ["read", f"{home}/client.json"]
            probes |= {} if self.server.postgres else {"server: its database": ["read", f"{home}/skyweb.sqlite3"]}
        return probes

    def run_control(self, probes, home):
        """Each probe must succeed as the job user, or as root if it is for what another account owns."""
        self.needs_root = self._missed_outside(probes, self.user)
        others = ["server:", *["agent:"] * (self.agent_uid != self.user["uid"])]
        others += ["account:"] * bool(home and home.stat().st_uid != self.user["uid"])
        assert [row for row in self.needs_root if not row.startswith(tuple(others))] == []
        assert self._missed_outside({row: probes[row] for row in self.needs_root}, None) == []

    def run_bob(self, probes, must_wait, sudo):
        run = "sudo " * sudo + 'python3 -c "$PROBE"'
        task = _task(run, PROBE=PROBE, PROBES=_encoded(probes), PROBER=f"bob-{self.mark}")
        [job] = self.server.api("POST", "/jobs", {"yaml": json.dumps(task), "pool": self.pool}, self.bob)["job_ids"]
        if must_wait:
            eventually(lambda: "user" in (self.server.job(job)["pending_reason"] or ""))
            self._stop_alice()
        assert self.server.until(job, within=150)["status"] == "SUCCEEDED", self.server.log(job)
        assert must_wait or self.server.job(self.job)["status"] == "RUNNING"
        reached = json.loads(self.server.log(job).splitlines()[-1])
        for row, (name, folder, *_) in probes.items():
            if name == "create":
                assert Path(f"{folder}/made-by-bob-{self.mark}").exists() == reached[row], row
        return {row: "yes" if is_reached else "no" for row, is_reached in reached.items()}

    def _add_member(self, name):
        self.server.api("POST", "/users", {"username": f"{name}-{self.mark}"})
        return self.server.api("POST", "/tokens", {"name": "test", "user": f"{name}-{self.mark}"})["token"]

    def _stop_alice(self):
        self.server.api("POST", "/jobs/cancel", {"job_ids": [self.job]})
        self.server.until(self.job)

    def _find_worker(self, child, jobs):
        self.child, self.jobs, self.supervisor = child, jobs, supervisor_of(child)
        self.root = f"/proc/{self.supervisor}/root"
        self.folder = Path(f"/proc/{self.supervisor}/cmdline").read_text().split("\0")[-2]
        self.agent_uid = _status(self.supervisor, "Uid")[0]
        self.user = {
            "uid": _status(child, "Uid")[0],
            "gid": _status(child, "Gid")[0],
            "groups": _status(child, "Groups"),
        }

    def _on_worker(self, pid):
        """Returns a process's pid as the agent sees it."""
        return _status(pid, "NSpid")[len(_status(self.supervisor, "NSpid")) - 1]

    def _names_of(self, path):
        """Returns every name of a file of Alice's: her own, that through /proc, and those on the worker."""
        found = (one for top in (self.jobs, self.folder) for one in Path(f"{self.root}{top}").rglob(Path(path).name))
        return [path, f"/proc/*/root{path}", *(str(one).removeprefix(self.root) for one in found)]

    def _plant_key(self):
        """The key is in this process's own keyring, and belongs to the job user."""
        own_keyring, chown, set_permissions, invalidate = -2, 4, 5, 21
        serial = probe.libc.syscall(
            probe.ADD_KEY, b"user", self.mark.encode(), b"ticket", ctypes.c_size_t(6), own_keyring
        )
        assert probe.libc.syscall(probe.KEYCTL, set_permissions, serial, 0x3F3F0000) == 0
        assert probe.libc.syscall(probe.KEYCTL, chown, serial, self.user["uid"], -1) == 0
        self.cleanup.callback(probe.libc.syscall, probe.KEYCTL, invalidate, serial)
        return serial

    def _missed_outside(self, probes, user):
        enter = [
            "nsenter",
            f"--target={self.supervisor}",
            "--mount",
            "--pid",
            "--net",
            f"--ipc=/proc/{self.child}/ns/ipc",
        ]
        variables = {"PROBES": _encoded(probes), "AS_USER": json.dumps(user), "PATH": "/usr/bin"}
        variables["PROBER"] = f"control-{secrets.token_hex(4)}"
        reached = json.loads(subprocess.check_output([*enter, "python3", "-c", PROBE], env=variables))
        return [row for row in probes if not reached[row]]


@contextlib.contextmanager
def listening(path):
    """Stands in for a container engine."""
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(path))
        engine.listen()
        try:
            yield
        finally:
            path.unlink()


def supervisor_of(pid):
    """Returns the supervisor above one of a job's processes. It is the nearest session leader of the agent's."""
    while _status(pid, "NSsid")[0] != pid or "fork_server" not in Path(f"/proc/{pid}/cmdline").read_text():
        [pid] = _status(pid, "PPid")
    return pid


def _status(pid, field):
    return list(
        map(int, re.search(rf"^{field}:(.*)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)[1].split())
    )


def _task(run, **variables):
    return {"resources": {"cpus": 0.1}, "envs": variables, "run": run}


def _encoded(probes):
    return json.dumps(probes).encode().hex()
