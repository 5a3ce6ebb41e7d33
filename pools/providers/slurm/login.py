"""Slurm's commands, where jobs are submitted. Each worker has a folder that the compute nodes share.

It is sent as text to a Python there, so it needs nothing but the standard library of Python 3.10. No shell reads
what it is given.
"""

import base64
import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Any

REPLY_MARK, FAILED = "skyweb-reply:", 92  # As in host.py.
TIMEOUT, ENDING_WITHIN = 30, 60
ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("REVOKED", "TIMEOUT"),
)
_REACH = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=5)"


class Failure(Exception):
    pass


def answer(request: dict[str, Any]) -> None:
    # SBATCH_TIMELIMIT, SQUEUE_PARTITION and the like would change what we ask for and what we see.
    for name in [
        name for name in os.environ if name.startswith(("SKYWEB_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SINFO_"))
    ]:
        del os.environ[name]
    os.environ.update(request.pop("environment"))
    root, do = Path(request.pop("folder")).expanduser(), request.pop("do")
    del request["host"]
    try:
        reply = globals()[f"do_{do}"](root, **request)
    except (Failure, OSError) as error:
        print(f"\n{' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(FAILED)
    print(f"\n{REPLY_MARK}{json.dumps(reply)}")


def do_submit(root: Path, name: str, options: list[str], script: str, flags: list[str], token: str, bundle: str) -> str:
    """Returns sbatch's complaint, if it has one."""
    folder = root / name
    folder.mkdir(mode=0o711 if os.geteuid() == 0 else 0o700, parents=True, exist_ok=True)
    with (folder / "submit.lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Lustre may have no locks. `singleton` still lets only one run.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _live(name):
            return ""
        (folder / "agent.pyz").write_bytes(zlib.decompress(base64.b64decode(bundle)))
        (folder / "join-token").touch(0o600)
        (folder / "join-token").write_text(token)
        (folder / "batch.sh").write_text(script)
        own = [f"--job-name={name}", f"--chdir={folder}", "--output=batch.log", "--dependency=singleton"]
        arguments = [folder / "batch.sh", folder, sys.executable, folder / "join-token", *flags]
        done = _run(["sbatch", *options, *own, "--no-requeue", "--export=ALL", *arguments], pass_fds=[lock.fileno()])
    return (done.stderr or "sbatch failed") if done.returncode else ""


def do_list(root: Path, prefix: str) -> dict[str, list[str]]:
    """Each one's state, reason, time limit, end and last words. Slurm remembers ended jobs for some minutes."""
    names = {path.name for path in (root.iterdir() if root.exists() else ()) if path.name.startswith(prefix)}
    found = {name: ["", "", "", ""] for name in names}
    for name, *job in sorted(_jobs(), key=lambda job: (job[1] not in ENDED, job[1] != "PENDING")):
        if name in names or (name.startswith(prefix) and job[0] not in ENDED):
            found[name] = job
    return {name: [*job, _log_tail(root / name) if job[0] in ("", *ENDED) else ""] for name, job in found.items()}


def do_remove(root: Path, name: str) -> None:
    deadline, pause = time.monotonic() + ENDING_WITHIN, 0.2
    _output("scancel", f"--user={os.getuid()}", f"--name={name}")
    while _live(name):
        if time.monotonic() > deadline:
            raise Failure(f"Slurm job {name} is still ending.")
        time.sleep(pause := min(pause * 1.5, 5))
    _run(["chmod", "-R", "u+rwX", root / name])  # Jobs leave read-only folders.
    _output("rm", "-rf", str(root / name))


def do_nodes(root: Path) -> list[list[str]]:
    fields = ("Partition", "StateLong", "CPUsState", "Memory", "AllocMem", "Gres", "GresUsed", "NodeList")
    lines = _output("sinfo", "--noheader", "--Node", f"--Format={','.join(f'{one}:1000' for one in fields)}")
    return [row for line in lines.splitlines() if len(row := line.split()) == len(fields)]


def do_check(root: Path, options: list[str], url: str) -> list[tuple[str, bool, str]]:
    version = _output("sbatch", "--version").strip()
    _jobs()
    root.mkdir(parents=True, exist_ok=True)
    findings = [("slurm", True, f"{version} answers")]
    if (tested := _run(["sbatch", "--test-only", *options, "--wrap=true"])).returncode:
        return [*findings, ("submission", False, tested.stderr)]
    findings.append(("submission", True, "a job would be accepted"))
    # With the folder as its program's place to start, a node that lacks the folder fails too.
    reach = ["env", "-C", root, sys.executable, "-c", _REACH, url]
    tried = _run(["srun", *options, "--job-name=skyweb-check", "--time=1", "--immediate=15", *reach])
    who = "a compute node"
    if "Unable to allocate" in tried.stderr or "unrecognized option" in tried.stderr:
        who, tried = "no trial job could start now, so only the login node was tried, and it", _run(reach)
    trouble = [line for line in tried.stderr.splitlines() if not line.startswith(("srun:", "slurmstepd:"))][-1:]
    outcome = f"did not reach {url}: {''.join(trouble)}" if tried.returncode else f"reached the server at {url}"
    return [*findings, ("workers", not tried.returncode, f"{who} {outcome}")]


def _jobs(*which: str) -> list[list[str]]:
    form = ["--noheader", "--sort=i", "--format=%j|%T|%r|%l|%e"]
    lines = _output("squeue", "--me", "--all", "--states=all", *form, *which, SLURM_TIME_FORMAT="%s")
    return [job for line in lines.splitlines() if len(job := line.split("|")) == 5]


def _live(name: str) -> bool:
    return any(job[1] not in ENDED for job in _jobs(f"--name={name}"))


def _log_tail(folder: Path) -> str:
    with contextlib.suppress(OSError), (folder / "batch.log").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
        return log.read().decode(errors="replace")
    return ""


def _output(*command: str, **variables: str) -> str:
    if (done := _run(list(command), env=os.environ | variables)).returncode:
        raise Failure(done.stderr or f"{command[0]} failed.")
    return done.stdout


def _run(command: list[Any], **more: Any) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT, **more
        )
    except FileNotFoundError:
        raise Failure(f"`{command[0]}` is not on the PATH. Set that with the infra's --environment.") from None
    except subprocess.TimeoutExpired:
        raise Failure(f"`{command[0]}` did not answer within {TIMEOUT} s.") from None
