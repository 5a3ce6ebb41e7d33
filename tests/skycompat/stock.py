"""The stock `sky` client and a real skyweb, in a network namespace that has loopback and nothing else."""

import ctypes
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.harness import eventually

CACHE = Path(os.environ.get("SKYWEB_TEST_CACHE", "/var/cache/skyweb-tests"))
NEW_NETWORK = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def lacks(*releases):
    missing = ["root"] * (os.geteuid() != 0) + ["ip"] * (not shutil.which("ip"))
    absent = [release for release in releases if not (CACHE / f"skypilot-{release}" / "installed").exists()]
    return missing + [f"SkyPilot {release} (run tests/skycompat/install-clients)" for release in absent]


class Offline:
    """A network namespace. A thread is inside it only during `entered`, and processes started there stay inside."""

    def __init__(self):
        with _returning():
            assert _libc.unshare(NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())
            self.descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    @contextmanager
    def entered(self):
        with _returning():
            assert _libc.setns(self.descriptor, NEW_NETWORK) == 0
            yield

    def require_entered(self):
        assert os.path.samestat(os.fstat(self.descriptor), Path("/proc/thread-self/ns/net").stat())


@contextmanager
def _returning():
    with Path("/proc/thread-self/ns/net").open() as before:
        try:
            yield
        finally:
            assert _libc.setns(before.fileno(), NEW_NETWORK) == 0


@dataclass
class Command:
    folder: Path

    @property
    def out(self):
        return self._text("out")

    @property
    def said(self):
        return self.out + self._text("err")

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def job_id(self):
        return int(re.search(r"Submitted job (\d+)", self.out)[1])

    def ended(self, code=0):
        eventually((self.folder / "code").exists, within=120, pause=0.02)
        found = int((self.folder / "code").read_text())
        assert code in (None, found), f"exit {found}, not {code}:\n{self.said}"
        return self

    def kill(self):
        if not (self.folder / "code").exists():
            with suppress(OSError, ValueError):
                os.kill(int((self.folder / "pid").read_text()), signal.SIGKILL)

    def _text(self, name):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", (self.folder / name).read_bytes().decode(errors="replace"))


class Sky:
    """Runs `sky` commands by forking one warm process, since `sky` starts slowly. `executable` starts a new one."""

    def __init__(self, release, offline, server):
        offline.require_entered()
        self.offline, self.server, self.bin = offline, server, CACHE / f"skypilot-{release}" / "bin"
        self.home = Path(tempfile.mkdtemp(dir=server.folder))
        self.cwd, self.commands, self.endpoint = self.home, [], f"{server.url}/sky"
        signed_in = {"SKYPILOT_API_SERVER_ENDPOINT": self.endpoint, "SKYPILOT_SERVICE_ACCOUNT_TOKEN": server.token}
        signed_in["SKYPILOT_USER_ID"] = "shared"  # Read once at import, so a login must not change it.
        command = [self.bin / "python", "-P", Path(__file__).with_name("warm_client.py")]
        self.warm = subprocess.Popen(command, env=self.env(self.home) | signed_in, stdin=subprocess.PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for command in self.commands:
            command.kill()
        self.warm.communicate(timeout=60)

    def __call__(self, line, exits=0, **options):
        return self.start(line, **options).ended(exits)

    def sdk(self, code, **options):
        return self.start("", code=code, **options).ended()

    def start(self, line, code="", typed="", env=None):
        folder = Path(tempfile.mkdtemp(dir=self.server.folder))
        for name, content in {"in": typed, "out": "", "err": ""}.items():
            (folder / name).write_text(content)
        order = {"folder": str(folder), "cwd": str(self.cwd), "arguments": shlex.split(line), "code": code}
        print(json.dumps(order | {"env": env or {}}), file=self.warm.stdin, flush=True)
        self.commands.append(Command(folder))
        return self.commands[-1]

    def executable(self, line, home):
        """Starts the real `sky`, with only the address and token that `sky api login` has saved in `home`."""
        self.offline.require_entered()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([self.bin / "sky", *shlex.split(line)], env=self.env(home), cwd=self.cwd, **streams)

    def env(self, home):
        return {
            "PATH": f"{self.bin}:/usr/bin:/bin",
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_ENDPOINT_URL": self.server.url,
        }

    def write(self, name, content):
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path
