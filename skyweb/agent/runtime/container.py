"""A job's container, from its supervisor's side.

One container serves `setup` and `run`. Its first process is a few lines of bash that take orders on their input and
answer on their error output. So variables and secrets reach neither the engine's records nor its command line, and
the container ends by itself when the supervisor does.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Sequence

from skyweb.agent.runtime import images
from skyweb.agent.runtime.home import Bind, has_nvidia_devices
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.system import cgroups
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.processes import MACHINE_MEMORY
from skyweb.agent.system.termination import LOG_FILTERS, QUIET
from skyweb.protocol import Assignment

FILTER_WAIT = 10  # Seconds, after a script's own end. Bash cannot see whether a filter still has work.
_WANTS_ROOT = re.compile(r"^[^#\n]*\b(sudo|apt|apt-get|dnf|yum|apk) ", re.MULTILINE)
_NOT_ROOT = (
    "[skyweb: this container runs as {}, so sudo and system packages will fail. Put them in the image, or use the run"
    " option --user=0 in a pool that has config.skyweb.any_run_options]\n"
)
_FIRST_PROCESS = r"""
[[ -z $2 || $(</proc/self/mountinfo) == *fuse.rclone* ]] || { echo "it cannot see the bucket's mount" >&2; exit 125; }
exec 3>&2 2>/dev/null
set -m
trap exit TERM
# -1 means the container's processes only while this is the first of them, which a run option can change.
[ $$ = 1 ] && everyone=-1
# Task files say `sudo apt-get`, and few images have sudo.
if [ $UID = 0 ] && ! type sudo >/dev/null; then
    sudo() { while [[ $1 =~ ^-[EHn-]+$ ]]; do shift; done; env "$@"; }
    export -f sudo
fi
start() {
    {
        trap : TERM
        ( [ -f ~/.bashrc ] && . ~/.bashrc; eval "$1" ) </dev/null 2>&1 3>&-
        code=$?
        for file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
            while read -r key count; do [ "$key" = oom_kill ] && kills=$count; done <$file
        done
        echo "skyweb-exit $code ${kills:-0}" >&3
    } &
    [ $$ = 1 ] || everyone+=" -$!"
}
# As in termination.py. $2 is a pattern for the program's name.
is_filter() {
    [[ -p /proc/$1/fd/0 && ! /proc/$1/fd/0 -ef /proc/1/fd/0 && $(</proc/$1/comm) =~ ^($2)$ ]]
}
term() { kill -s TERM -- "$@"; kill -s CONT -- "$@"; }
pause() { read -rt 0.05 || [ $? -gt 128 ]; }
stop() {
    [ $$ = 1 ] && for path in /proc/[0-9]*; do
        pid=${path#/proc/}
        if is_filter $pid "$1"; then filters+=" $pid"; elif [ $pid != 1 ]; then others+=" $pid"; fi
    done
    if [ "$filters" ]; then
        echo skyweb-filters >&3
        kill -s STOP -- $others
        term $others
        while kill -s 0 -- $others; do pause || return; done
        for ((left = $2 * 20; left > 0; left--)); do kill -s 0 -- $filters || break; pause || return; done
    fi
    term $everyone
    while kill -s 0 -- $everyone && pause; do :; done
}
echo skyweb-ready >&3
while IFS= read -rd '' order && eval "$order" && [[ $order != stop* ]]; do :; done
kill -s KILL -- $everyone
eval "$1"
exit 0
"""


class Container:
    def __init__(
        self, settings: WorkerSettings, assignment: Assignment, image: str, binds: Sequence[Bind], output: int
    ) -> None:
        self.ready = self.has_filters = False
        self.complaint = ""  # What the engine said.
        self._unread = b""
        mounts = any(bucket.mode != "COPY" for bucket in assignment.buckets)
        command = [
            settings.engine,
            "run",
            *_options(settings, assignment, binds),
            *assignment.run_options,
            "--entrypoint=bash",
        ]
        command += [image, "-c", _FIRST_PROCESS, "skyweb", _give_back(settings, binds), "mounts" * mounts]
        is_root = not settings.user.separate or any(
            word.startswith(("-u", "--user")) for word in assignment.run_options
        )
        if not is_root and _WANTS_ROOT.search(f"{assignment.setup}\n{assignment.run}"):
            os.write(output, _NOT_ROOT.format(settings.user.name).encode())
        orders, self._orders = os.pipe()
        self.answers, answers = os.pipe()
        os.set_blocking(self.answers, False)
        streams = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in enumerate((orders, output, answers))]
        try:
            self.pid = os.posix_spawn(
                settings.engine, command, settings.own_environment, file_actions=streams, setpgroup=0
            )
        finally:
            os.close(orders)
        self._answers_writer = answers  # Kept open, so that the pipe never reads as ended.

    def start(self, command: list[str], variables: dict[str, str], workdir: str) -> None:
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        script = f"export {exports}; {'' if 'PATH' in variables else 'PATH=$HOME/.local/bin:$PATH;'}"
        script += f' cd {shlex.quote(workdir)} && exec "$BASH" {shlex.join(command[1:])}'
        self._order(f"start {shlex.quote(script)} || :")

    def read(self) -> tuple[int, bool] | None:
        """A script's exit code, and whether the kernel has killed a process for its memory."""
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self.answers, 1 << 16)
        *lines, self._unread = self._unread[-(1 << 16) :].split(b"\n")
        result = None
        for line in lines:
            if ended := re.fullmatch(rb"skyweb-exit (\d{1,3}) (\d{1,9})", line):
                result = int(ended[1]), int(ended[2]) > 0
            elif line == b"skyweb-ready":
                self.ready = True
            elif line == b"skyweb-filters":
                self.has_filters = True
            else:
                self.complaint = f"{self.complaint}\n{line.decode(errors='replace')}"[-2000:]
        return result

    def terminate(self, script_has_ended: bool) -> None:
        names, wait = (".*", FILTER_WAIT) if script_has_ended else ("|".join(LOG_FILTERS), QUIET)
        self._order(f"stop '{names}' {wait}")

    def kill(self) -> bool:
        """Returns whether this is the first time."""
        orders, self._orders = self._orders, -1
        if orders >= 0:
            os.close(orders)
        return orders >= 0

    def close(self) -> None:
        self.kill()
        os.close(self.answers)
        os.close(self._answers_writer)

    def _order(self, order: str) -> None:
        with contextlib.suppress(OSError, ValueError), open(self._orders, "wb", closefd=False) as pipe:
            pipe.write(os.fsencode(order) + b"\0")


def _options(settings: WorkerSettings, assignment: Assignment, binds: Sequence[Bind]) -> list[str]:
    user, memory = settings.user, int((settings.memory_limit(assignment) or 0) * 2**30)
    options = [
        f"--name={images.container_name(settings.tag, assignment.id)}",
        "--rm",
        "--interactive",
        "--network=host",
    ]
    options += ["--sig-proxy=false", "--stop-timeout=0", "--log-driver=none", "--security-opt=label=disable"]
    options += [f"--pids-limit={cgroups.max_processes()}"] if os.path.exists("/proc/sys") else []
    # The usual 64 MB is too little for a data loader.
    options += [f"--shm-size={memory or MACHINE_MEMORY // 2}"]
    if any(option.startswith("--ipc") for option in assignment.run_options):
        options.pop()  # Podman refuses the two together.
    options += [f"--memory={memory}", f"--memory-swap={memory}"] if memory else []
    options += [f"--oom-score-adj={score}"] if (score := settings.oom_score(assignment)) else []
    if user.separate:  # As root it could leave a setuid program in its home, for the next job to run on the host.
        options += [f"--user={user.uid}:{user.gid}", "--security-opt=no-new-privileges"]
        options += [f"--group-add={group}" for group in user.groups if group != user.gid]
    else:
        options += ["--user=0:0"]
    return [*options, *gpu_options(settings.engine_kind, assignment.gpus), *(f"--volume={_volume(b)}" for b in binds)]


def gpu_options(engine_kind: str, gpus: list[int]) -> list[str]:
    if gpus and has_nvidia_devices() and engine_kind == "docker":
        return [f'--gpus="device={",".join(map(str, gpus))}"']
    if gpus and has_nvidia_devices():
        return [f"--device=nvidia.com/gpu={index}" for index in gpus]
    amd = ["--device=/dev/kfd", "--device=/dev/dri"] if gpus and os.path.exists("/dev/kfd") else []
    return [*amd, "--env=NVIDIA_VISIBLE_DEVICES=void"]  # CUDA's images ask for all of them.


def _volume(bind: Bind) -> str:
    if ":" in bind.source + bind.destination:
        raise Unavailable(f"a container cannot mount {bind.destination}, since it holds a colon")
    return f"{bind.source}:{bind.destination}"


def _give_back(settings: WorkerSettings, binds: Sequence[Bind]) -> str:
    """An agent that is not root could neither read nor remove what the container's users have made."""
    owner = "0:0" if settings.engine_kind == "podman" else f"{os.geteuid()}:{os.getegid()}"
    ours = shlex.join(bind.destination for bind in binds if bind.destination.startswith(f"{settings.jobs}/"))
    return f"find {ours} -xdev ! -user {owner.partition(':')[0]} -exec chown -h {owner} {{}} +" if os.geteuid() else ""
