"""Running git, rclone and the container engine for a job."""

import re
import subprocess
from collections import deque
from collections.abc import Sequence
from typing import Any

_NOISE = re.compile(r"^(\d{4}/\d\d/\d\d [\d:]+ )?((NOTICE|ERROR|CRITICAL) ?: |Error: |fatal: |Failed to \w+: )*")


class Unavailable(Exception):
    """Something that the job names cannot be had."""


def run(command: Sequence[str], failure: str, **options: Any) -> str:
    """Gives its output. If it fails, raises Unavailable with `failure` and the tool's own reason."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise Unavailable(f"{failure}: {reason(done.stderr)}")
    return done.stdout.strip()


def run_aloud(command: Sequence[str], failure: str, **options: Any) -> None:
    """Like `run`, with all that it prints going to the job's log as it comes."""
    last: deque[bytes] = deque(maxlen=5)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        try:
            for line in process.stdout or ():
                say(line.decode(errors="replace").rstrip("\n"))
                last.append(line)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise Unavailable(f"{failure}: {reason(b''.join(last).decode(errors='replace'))}")


def say(line: str) -> None:
    with open(1, "wb", closefd=False) as log:
        log.write(line.encode(errors="replace") + b"\n")


def reason(errors: str) -> str:
    """The line that names the cause: git's first fatal one with what led to it, or else the last."""
    lines = [line.strip() for line in errors.replace("\n\t", " ").splitlines() if line.strip()] or ["no reason given"]
    fatal = next((index for index, line in enumerate(lines) if line.startswith("fatal: ")), None)
    chosen = lines[-1:] if fatal is None else lines[max(0, fatal - 1) : fatal + 1]
    return " ".join(_NOISE.sub("", line) for line in chosen)
