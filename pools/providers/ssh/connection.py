"""One host, reached with the OpenSSH client and its user's own configuration."""

import inspect
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from pydantic import TypeAdapter, ValidationError

from pools.providers import host as far_end
from pools.providers.base import ProviderError
from pools.providers.ssh.options import Host

Reply = TypeVar("Reply")

TIMEOUT = 120
TUNNEL_WITHIN = 30
NO_PYTHON, OLD_PYTHON, SSH_FAILED = 90, 91, 255
NO_PROMPTS = {"SSH_ASKPASS_REQUIRE": "never"}  # A jump host does not get our options.
_OPTIONS = [
    *("BatchMode=yes", "StrictHostKeyChecking=yes", "ConnectTimeout=10", "LogLevel=INFO"),
    *("ServerAliveInterval=5", "ServerAliveCountMax=3"),
    # What a person's configuration adds for their own sessions stays out of ours.
    *("ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no", "RequestTTY=no", "RemoteCommand=none"),
    *("PermitLocalCommand=no", "ControlPersist=no"),
]
_PYTHONS = "python3 python3.14 python3.13 python3.12 python3.11 python3.10"
# One line with no single quote, which any login shell hands to sh unchanged.
_RUN_PYTHON = (
    f'for p in {_PYTHONS}; do "$p" -c "import sys; sys.exit(sys.version_info < (3, 10))" </dev/null 2>/dev/null'
    f' && exec "$p" -I -; done; for p in python3 python; do "$p" -V 1>&2 && exit {OLD_PYTHON}; done; exit {NO_PYTHON}'
)
_CAUSES = {
    "HOST IDENTIFICATION HAS CHANGED": "The host key of {host} has changed: check why, then mend known_hosts.",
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
    config: str | None = None
    program: ClassVar[ModuleType] = far_end

    def ask(self, do: str, shape: type[Reply], **fields: object) -> Reply:
        """Runs the program there. The request may hold a token, so it travels on standard input.

        Jobs can change what runs at login, so the reply is anybody's word.
        """
        request = {"do": do, "host": re.sub(r"[\[\]]", "", self.host.label), **fields}
        program = f"{inspect.getsource(self.program)}\nanswer({request!a})\n"
        code, output, errors = self._run(self._python(), program)
        # A login script may print anything before the reply.
        _, marked, last = output.rpartition(far_end.REPLY_MARK)
        if code or not marked:
            raise self._failure(code, errors or output)
        try:
            return TypeAdapter(shape).validate_json(last.partition("\n")[0])
        except ValidationError:
            raise ProviderError(f"Host {self.host.label} gave a reply that cannot be read.", output) from None

    def keep_tunnel(self, folder: Path, port: int, target: str, trial: bool = False) -> None:
        """The host's loopback `port` leads to `target`, whatever becomes of this process. A trial ends by itself."""
        # The forward is added to a running client: ClearAllForwardings would clear ours too.
        forward = ["ssh", "-F", os.devnull, "-S", "control", "-O", "forward", "-R", f"127.0.0.1:{port}:{target}", "--"]
        script = f"""rm -f control open
{shlex.join(self._ssh("-M", "-S", "control", "-N"))} &
client=$!
while [ ! -S control ] && kill -0 $client 2>/dev/null; do sleep 0.1; done
if [ -S control ]; then {shlex.join([*forward, self.host.host])} && : >open || kill $client; fi
{f"[ -e open ] && sleep {TUNNEL_WITHIN}; kill $client 2>/dev/null" if trial else ""}
wait $client
rm -f open
: >broken
exit {3 if trial else 1}
"""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "broken").unlink(missing_ok=True)
        far_end.start_loop(folder, script, NO_PROMPTS)
        deadline = time.monotonic() + TUNNEL_WITHIN
        while not (folder / "open").exists():
            if (folder / "broken").exists() or time.monotonic() > deadline or not folder.exists():
                raise self._failure(SSH_FAILED, far_end.log_tail(folder))
            time.sleep(0.05)

    def try_tunnel(self, port: int, target: str) -> None:
        folder = Path(tempfile.mkdtemp(prefix="skyweb-tunnel-"))
        try:
            self.keep_tunnel(folder, port, target, trial=True)
        finally:
            close_tunnel(folder)

    def _python(self) -> list[str]:
        """The command for a Python there that reads its program from standard input."""
        return [*self._ssh("-S", "none"), f"sh -c '{_RUN_PYTHON}'"]

    def _ssh(self, *more: str) -> list[str]:
        given = {"-F": self.config, "-l": self.host.user, "-p": self.host.port, "-i": self.host.identity_file}
        options = [*_OPTIONS, *(["IdentitiesOnly=yes"] if self.host.identity_file else [])]
        flags = [*((flag, str(value)) for flag, value in given.items() if value), *(("-o", one) for one in options)]
        return ["ssh", *(word for pair in flags for word in pair), *more, "--", self.host.host]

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
                    os.killpg(client.pid, signal.SIGKILL)  # With its jump host's client.
                raise ProviderError(f"Host {self.host.label} did not answer within {TIMEOUT} s.") from None
        return client.returncode, output, errors

    def _failure(self, code: int, output: str) -> ProviderError:
        lines = output.strip().splitlines() or [f"exit code {code}"]
        sentence = "SSH to host {host} failed: {last_line}"
        if code == NO_PYTHON:
            sentence = "Host {host} has no Python on its PATH: install Python 3.10 or later."
        elif code == OLD_PYTHON:
            sentence = "Host {host} has {last_line}, which is too old: install Python 3.10 or later."
        elif code == far_end.FAILED:
            sentence = "On host {host}: {last_line}"
        elif code == SSH_FAILED:
            for pattern, cause in _CAUSES.items():
                if telling := [line for line in lines if re.search(pattern, line)]:
                    sentence, lines = cause, telling[:1]
                    break
        return ProviderError(sentence.format(host=self.host.label, last_line=lines[-1].strip()[:200]), output)


def close_tunnel(folder: Path) -> None:
    with suppress(OSError):  # On an earlier leader's machine, it ends with its connection.
        far_end.stop_loop(folder)
    shutil.rmtree(folder, ignore_errors=True)
