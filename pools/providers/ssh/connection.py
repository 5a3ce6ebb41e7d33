"""Runs programs and opens tunnels on one host, with the OpenSSH client and the server user's SSH configuration."""

import base64
import inspect
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from pydantic import TypeAdapter, ValidationError

from pools.providers import host as host_program
from pools.providers.base import ProviderError
from pools.providers.ssh.options import Host
from skyweb.agent import bundle

Reply = TypeVar("Reply")

TIMEOUT = 120
TUNNEL_TIMEOUT = 30
# Exit codes. The first two come from _RUN_PYTHON, and 255 from ssh itself.
NO_PYTHON, OLD_PYTHON, SSH_FAILED = 90, 91, 255
# For a jump host, ssh starts a second ssh, which does not inherit BatchMode. This environment variable keeps that one
# from prompting.
NO_PROMPTS = {"SSH_ASKPASS_REQUIRE": "never"}
_OPTIONS = [
    *("BatchMode=yes", "StrictHostKeyChecking=yes", "ConnectTimeout=10", "LogLevel=INFO"),
    *("ServerAliveInterval=5", "ServerAliveCountMax=3"),
    # Turn off whatever the user's SSH configuration sets up for interactive sessions.
    *("ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no", "RequestTTY=no", "RemoteCommand=none"),
    *("PermitLocalCommand=no", "ControlPersist=no"),
]
_PYTHONS = "python3 python3.14 python3.13 python3.12 python3.11 python3.10"
# Finds Python 3.10 or later and runs standard input with it. This must stay one line without single quotes, so that
# every login shell passes it to `sh -c '...'` unchanged.
_RUN_PYTHON = (
    f'for p in {_PYTHONS}; do "$p" -c "import sys; sys.exit(sys.version_info < (3, 10))" </dev/null 2>/dev/null'
    f' && exec "$p" -I -; done; for p in python3 python; do "$p" -V 1>&2 && exit {OLD_PYTHON}; done; exit {NO_PYTHON}'
)
_MESSAGES_BY_PATTERN = {
    "HOST IDENTIFICATION HAS CHANGED": "The host key of {host} has changed: find out why, then update known_hosts.",
    "Host key verification failed": (
        "The host key of {host}, or of its jump host, is unknown: as the server's user, run `ssh` to it once and"
        " check its fingerprint."
    ),
    r"Permission denied \(|Too many authentication": (
        "Host {host} refused the SSH key: check the user and identity_file; a key with a passphrase needs ssh-agent."
    ),
    "forwarding (request )?failed": (
        "Host {host} refused the tunnel to the server: allow TCP forwarding in its sshd, or give the server an https"
        " address in SKYWEB_PUBLIC_URL."
    ),
    "Could not resolve|connect to host|connect failed|timed out|not responding|Connection (closed|reset)": (
        "Host {host} cannot be reached over SSH: {last_line}"
    ),
}


@dataclass(frozen=True)
class Connection:
    host: Host
    config: str | None = None  # The path of an SSH configuration file.
    program: ClassVar[ModuleType] = host_program  # The module whose source `call` runs on the host.

    def call(self, operation: str, reply_type: type[Reply], **fields: object) -> Reply:
        """Runs `program` on the host with one request, and returns the reply, validated as `reply_type`.

        The request may hold a token, so it is sent on standard input and not as an argument. Treat the reply as
        untrusted, because jobs on the host can change the login scripts.
        """
        request = {"do": operation, "host": re.sub(r"[\[\]]", "", self.host.label), **fields}
        program = f"{inspect.getsource(self.program)}\nanswer({request!a})\n"
        code, output, errors = self._run(self._python_command(), program)
        # A login script may print anything before the reply.
        _, marked, last = output.rpartition(host_program.REPLY_MARK)
        if code or not marked:
            raise self._error_for(code, errors or output)
        try:
            return TypeAdapter(reply_type).validate_json(last.partition("\n")[0])
        except ValidationError:
            raise ProviderError(f"Host {self.host.label} gave a reply that cannot be read.", output) from None

    def open_tunnel(self, folder: Path, port: int, target: str, trial: bool = False) -> None:
        """Forwards `port` on the host's loopback interface to `target`, the server's `HOST:PORT`.

        The tunnel runs under a restart loop, so it outlives this process. With `trial`, it closes by itself after
        TUNNEL_TIMEOUT seconds.
        """
        # Add the forward through the control socket, because ClearAllForwardings also clears `-R` on the command line.
        forward = ["ssh", "-F", os.devnull, "-S", "control", "-O", "forward", "-R", f"127.0.0.1:{port}:{target}", "--"]
        script = f"""rm -f control open
{shlex.join(self._ssh_command("-M", "-S", "control", "-N"))} &
client=$!
while [ ! -S control ] && kill -0 $client 2>/dev/null; do sleep 0.1; done
if [ -S control ]; then {shlex.join([*forward, self.host.host])} && : >open || kill $client; fi
{f"[ -e open ] && sleep {TUNNEL_TIMEOUT}; kill $client 2>/dev/null" if trial else ""}
wait $client
rm -f open
: >broken
exit {3 if trial else 1}
"""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "broken").unlink(missing_ok=True)
        host_program.start_loop(folder, script, NO_PROMPTS)
        deadline = time.monotonic() + TUNNEL_TIMEOUT
        while not (folder / "open").exists():
            if (folder / "broken").exists() or time.monotonic() > deadline or not folder.exists():
                raise self._error_for(SSH_FAILED, host_program.log_tail(folder))
            time.sleep(0.05)

    def try_tunnel(self, port: int, target: str) -> None:
        folder = Path(tempfile.mkdtemp(prefix="skyweb-tunnel-"))
        try:
            self.open_tunnel(folder, port, target, trial=True)
        finally:
            close_tunnel(folder)

    def _python_command(self) -> list[str]:
        """Returns the command that starts Python on the host, reading its program from standard input."""
        return [*self._ssh_command("-S", "none"), f"sh -c '{_RUN_PYTHON}'"]

    def _ssh_command(self, *arguments: str) -> list[str]:
        given = {"-F": self.config, "-l": self.host.user, "-p": self.host.port, "-i": self.host.identity_file}
        options = [*_OPTIONS, *(["IdentitiesOnly=yes"] if self.host.identity_file else [])]
        flags = [*((flag, str(value)) for flag, value in given.items() if value), *(("-o", one) for one in options)]
        return ["ssh", *(word for pair in flags for word in pair), *arguments, "--", self.host.host]

    def _run(self, command: list[str], program: str) -> tuple[int, str, str]:
        if not shutil.which(command[0]):
            raise ProviderError("The server's machine has no `ssh`: install the OpenSSH client.")
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        environment = os.environ | NO_PROMPTS
        with subprocess.Popen(command, env=environment, errors="replace", start_new_session=True, **pipes) as client:
            try:
                output, errors = client.communicate(program, TIMEOUT)
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    # Kill the whole process group, which includes the ssh for any jump host.
                    os.killpg(client.pid, signal.SIGKILL)
                raise ProviderError(f"Host {self.host.label} did not answer within {TIMEOUT} s.") from None
        return client.returncode, output, errors

    def _error_for(self, code: int, output: str) -> ProviderError:
        lines = output.strip().splitlines() or [f"exit code {code}"]
        sentence = "SSH to host {host} failed: {last_line}"
        if code == NO_PYTHON:
            sentence = "Host {host} has no Python on its PATH: install Python 3.10 or later."
        elif code == OLD_PYTHON:
            sentence = "Host {host} has {last_line}, which is too old: install Python 3.10 or later."
        elif code == host_program.FAILED:
            sentence = "On host {host}: {last_line}"
        elif code == SSH_FAILED:
            for pattern, cause in _MESSAGES_BY_PATTERN.items():
                if matching := [line for line in lines if re.search(pattern, line)]:
                    sentence, lines = cause, matching[:1]
                    break
        return ProviderError(sentence.format(host=self.host.label, last_line=lines[-1].strip()[:200]), output)


@cache
def encoded_bundle() -> str:
    """Returns the agent's bundle as text that fits in a request."""
    return base64.b64encode(zlib.compress(bundle.build())).decode()


def close_tunnel(folder: Path) -> None:
    # `stop_loop` fails if a previous scheduler started the tunnel's restart loop on another machine. That loop ends by
    # itself when its SSH connection closes, because its script has been deleted.
    with suppress(OSError):
        host_program.stop_loop(folder)
    shutil.rmtree(folder, ignore_errors=True)
