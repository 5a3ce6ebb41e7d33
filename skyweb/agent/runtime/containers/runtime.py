"""The container runtime, which runs a job's scripts in Docker or Podman.

One container serves both `setup` and `run`. Its first process is `_INIT_SCRIPT`, which reads commands from stdin and
replies on stderr. So variables and secrets appear neither in the engine's records nor on its command line, and the
container exits by itself if the supervisor dies.
"""

import contextlib
import os
import re
import shlex
import signal
import time
from collections.abc import Collection, Mapping, Sequence

from skyweb.agent.runtime import shell
from skyweb.agent.runtime.base import Completed, Event, Failed, Runtime, RuntimeContext, ScriptExited
from skyweb.agent.runtime.containers import images, mounts, root_folder
from skyweb.agent.runtime.resources import Children
from skyweb.agent.runtime.stopper import HELPER_EXIT_TIMEOUT, Stopper
from skyweb.agent.runtime.sudo.commands import PACKAGE_MANAGERS
from skyweb.agent.sandbox import devices
from skyweb.agent.sandbox.layout import Bind
from skyweb.agent.sandbox.system_layer import COMMANDS
from skyweb.agent.system import cgroups, commands, processes
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.processes import MACHINE_MEMORY
from skyweb.agent.system.settings import TOOLS, WorkerSettings
from skyweb.agent.system.termination import FILTER_IDLE_TIMEOUT, LOG_FILTERS
from skyweb.protocol import Assignment, Cause

# Seconds that programs that pass on a job's output, such as `tee`, get to finish after the script exits. The wait is
# fixed, since `_INIT_SCRIPT` cannot see whether they are busy.
FILTER_WAIT = 10
REMOVAL_TIMEOUT = 60
_FIRST_COMMANDS = "/usr/lib/skyweb-root"  # In the container. It goes first on the PATH if the job may call sudo.
# The container's first process, in bash. $1 is a command to run before it exits. $2 is not empty if it must check that
# a bucket's mount is visible. $3 is the job's home. $4 and $5 are _FIRST_COMMANDS and skyweb's sudo, and $6 lists the
# package managers if the job may call them.
_INIT_SCRIPT = r"""
[[ -z $2 || $(</proc/self/mountinfo) == *fuse.rclone* ]] || { echo "it cannot see the bucket's mount" >&2; exit 125; }
exec 3>&2 2>/dev/null
set -m
trap exit TERM
# `kill -1` is confined to the container only if this script is pid 1, which a run option such as --pid can change.
[ $$ = 1 ] && everyone=-1
if [ "$6" ] && mkdir -p "$4"; then
    for name in $6; do type -P $name >/dev/null && ln -sf "$5" "$4/$name"; done
    # The image's own sudo works only for root.
    [ $UID = 0 ] || { ln -sf "$5" "$4/sudo"; ln -sf "$5" /usr/bin/sudo; }
fi
# ssh takes the home from passwd.
if [ -w /etc/passwd ]; then
    users= own="root:x:0:0::$3:$BASH"
    while IFS=: read -r name password uid gid comment home shell; do
        [ "$uid" = 0 ] && own=
        [ "$uid" = $UID ] && home=$3
        users+=$name:$password:$uid:$gid:$comment:$home:$shell$'\n'
    done </etc/passwd
    echo -n "$users${own:+$own$'\n'}" >/etc/passwd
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
# Whether process $1 is an output filter, as in termination.py. $2 is a pattern for the program's name.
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


class ContainerRuntime(Runtime):
    """Runs the scripts in a container.

    `pid` is the `docker run` process while the container lives, and then `docker rm` if `close` needs to run it.
    """

    def __init__(self, context: RuntimeContext, binds: Sequence[Bind], image_id: str) -> None:
        super().__init__(context)
        self.pid: int | None = None
        self._binds, self._image_id = binds, image_id
        self._init: _InitConnection | None = None  # Set from `prepare` until `close`.
        self._client_failed = False  # `docker run` exited with an error, so the container may still exist.
        self._removal_deadline: float | None = None
        self._helper: int | None = None  # The process that gives the container's `/` to the job user.

    def prepare(self) -> bool:
        settings, assignment, home = self._context.settings, self._context.assignment, self._context.home
        binds = mounts.all_binds(settings, assignment, home, self._binds)
        has_mounts = any(bucket.mode != "COPY" for bucket in assignment.buckets)
        command = [settings.engine, "run", *_options(settings, assignment, binds), *assignment.run_options]
        command += devices.container_options(settings, assignment.gpus)  # A run option must not override these.
        command += ["--entrypoint=bash", self._image_id, "-c", _INIT_SCRIPT, "skyweb"]
        command += [_chown_command(settings, binds), "mounts" if has_mounts else "", home.path]
        command += [_FIRST_COMMANDS, f"{COMMANDS}/sudo", " ".join(PACKAGE_MANAGERS) * mounts.may_call_sudo(home)]
        self._init = _InitConnection(command, settings.agent_environment, self._context.output)
        self.pid = self._init.client_pid
        return False

    def start(self, stage: str) -> None:
        assert self._init
        home = self._context.home
        command, variables = shell.command(home, stage), shell.environment(home, stage)
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        script = f"export {exports}; {'' if 'PATH' in variables else 'PATH=$HOME/.local/bin:$PATH;'}"
        script += f" PATH=$PATH:{TOOLS}/bin:{COMMANDS}; [ -d {_FIRST_COMMANDS} ] && PATH={_FIRST_COMMANDS}:$PATH;"
        script += f' cd {shlex.quote(home.inside(home.workdir))} && exec "$BASH" {shlex.join(command[1:])}'
        self._init.send(f"start {shlex.quote(script)} || :")

    @property
    def descriptors(self) -> list[int]:
        return [self._init.replies] if self._init else []

    @property
    def has_processes(self) -> bool:
        return bool(self.pid or self._helper)

    @property
    def next_poll_at(self) -> float | None:
        return self._removal_deadline

    @property
    def may_handle_term(self) -> bool:
        return True  # The container's processes need not descend from the supervisor, so it cannot inspect them.

    def poll(self, ready: Collection[int], exit_codes: Mapping[int, int]) -> list[Event]:
        events = self._init.read() if self._init else []
        if self._helper in exit_codes:
            self._helper = None
            events.append(Completed())
        elif any(isinstance(event, Completed) for event in events) and mounts.owns_image(self._context.home):
            self._helper = processes.fork(self._give_root_folder)
            events = [event for event in events if not isinstance(event, Completed)]
        if self.pid and self.pid in exit_codes:
            code, self.pid = exit_codes[self.pid], None
            if self._init:
                self._client_failed = bool(code)
                events.append(self._explain_exit(self._init, code))
        return events

    def stop(self, grace: float, script_exited: bool) -> Stopper:
        if not self._init:
            return super().stop(grace, script_exited)
        return _ContainerStopper(self._init, self._context.resources.children, grace, script_exited)

    def close(self) -> bool:
        if self._init:
            self._init.close()
            self._init = None
            if self._client_failed:
                with contextlib.suppress(OSError):
                    self.pid = images.start_container_removal(self._context.settings, self._context.assignment.id)
                    self._removal_deadline = time.monotonic() + REMOVAL_TIMEOUT
        elif self.pid and self._removal_deadline and time.monotonic() >= self._removal_deadline:
            self._removal_deadline = None
            processes.send(self.pid, signal.SIGKILL)
        return self.pid is None

    def _give_root_folder(self) -> None:
        processes.close_inherited()
        with contextlib.suppress(OSError):
            root_folder.give_to_job_user(self._context.settings, self._context.assignment.id)

    def _explain_exit(self, init: "_InitConnection", code: int) -> Failed:
        """Returns the failure to report when `docker run` exits. It is ignored if the job is already ending."""
        assignment, reason = self._context.assignment, commands.reason(init.engine_errors)
        if init.is_ready:
            return Failed(Cause.VANISHED, "its container was stopped from outside")
        if code in (126, 127) or assignment.run_options:
            return Failed(Cause.BAD_FILES, f"cannot start bash in {assignment.image}: {reason}")
        return Failed(Cause.LAUNCH_FAILED, f"cannot start a container: {reason}")


class _InitConnection:
    """Starts `docker run` or `podman run`, and talks to `_INIT_SCRIPT` through its stdin and stderr."""

    def __init__(self, command: list[str], environment: dict[str, str], output: int) -> None:
        self.is_ready = self.found_filters = False
        self.engine_errors = ""  # The latest lines on stderr that did not come from the init script.
        self._unread = b""
        stdin, self._commands = os.pipe()
        # The write end stays open here, so that `replies` never reaches end-of-file.
        self.replies, self._replies_writer = os.pipe()
        os.set_blocking(self.replies, False)
        streams = enumerate((stdin, output, self._replies_writer))
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in streams]
        try:
            self.client_pid = os.posix_spawn(command[0], command, environment, file_actions=actions, setpgroup=0)
        finally:
            os.close(stdin)

    def send(self, command: str) -> None:
        with contextlib.suppress(OSError, ValueError), open(self._commands, "wb", closefd=False) as pipe:
            pipe.write(os.fsencode(command) + b"\0")

    def read(self) -> list[Event]:
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self.replies, 1 << 16)
        *lines, self._unread = self._unread[-(1 << 16) :].split(b"\n")
        events: list[Event] = []
        for line in lines:
            if exited := re.fullmatch(rb"skyweb-exit (\d{1,3}) (\d{1,9})", line):
                events.append(ScriptExited(int(exited[1]), out_of_memory=int(exited[2]) > 0))
            elif line == b"skyweb-ready":
                events += [] if self.is_ready else [Completed()]
                self.is_ready = True
            elif line == b"skyweb-filters":
                self.found_filters = True
            else:
                self.engine_errors = f"{self.engine_errors}\n{line.decode(errors='replace')}"[-2000:]
        return events

    def close_input(self) -> bool:
        """Makes the init script kill every process in the container and exit. Returns False if already closed."""
        descriptor, self._commands = self._commands, -1
        if descriptor >= 0:
            os.close(descriptor)
        return descriptor >= 0

    def close(self) -> None:
        self.close_input()
        os.close(self.replies)
        os.close(self._replies_writer)


class _ContainerStopper(Stopper):
    """Has `_INIT_SCRIPT` signal the job from inside the container, since the supervisor may see only `docker run`."""

    def __init__(self, init: _InitConnection, children: Children, grace: float, script_exited: bool) -> None:
        super().__init__(children, grace, script_exited)
        self._init = init

    def _terminate(self, spared: int | None) -> None:
        names, wait = (".*", FILTER_WAIT) if self._waits_for_filters else ("|".join(LOG_FILTERS), FILTER_IDLE_TIMEOUT)
        self._init.send(f"stop '{names}' {wait}")

    def _wait_for_filters(self, now: float) -> None:
        if self._init.found_filters:
            self._init.found_filters = False
            self._kill_at += FILTER_WAIT * self._waits_for_filters

    def _kill(self, spared: int | None) -> float:
        """Kills the job's processes, and on later calls the engine's. Returns the seconds until the next call.

        The engine first gets HELPER_EXIT_TIMEOUT to remove the container.
        """
        return HELPER_EXIT_TIMEOUT if self._init.close_input() else super()._kill(spared)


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
    # Docker's and Podman's default of 64 MB of shared memory is too little for PyTorch's data loaders.
    options += [f"--shm-size={memory or MACHINE_MEMORY // 2}"]
    if any(option.startswith("--ipc") for option in assignment.run_options):
        options.pop()  # Podman refuses --shm-size together with --ipc.
    options += [f"--memory={memory}", f"--memory-swap={memory}"] if memory else []
    options += [f"--oom-score-adj={score}"] if (score := settings.oom_score(assignment)) else []
    # Run as the job user. As root, the job could leave a setuid program in its home, which a later job could run on the
    # host.
    if user.separate:
        options += [f"--user={user.uid}:{user.gid}", "--security-opt=no-new-privileges"]
        options += [f"--group-add={group}" for group in user.groups if group != user.gid]
    else:
        options += ["--user=0:0"]
    # A device node that root made in its owner's cache would open that device to their jobs outside containers.
    options += ["--cap-drop=MKNOD"]
    return [*options, *(f"--volume={_volume(b)}" for b in binds)]


def _volume(bind: Bind) -> str:
    if ":" in bind.source + bind.destination:
        raise Unavailable(f"a container cannot mount {bind.destination}, since the path contains a colon")
    return f"{bind.source}:{bind.destination}{':ro' * bind.read_only}"


def _chown_command(settings: WorkerSettings, binds: Sequence[Bind]) -> str:
    """Returns a shell command that hands the job's files back to the agent's user before the container exits.

    An agent that is not root could otherwise neither read nor remove files made by the container's users.
    """
    owner = "0:0" if settings.engine_kind == "podman" else f"{os.geteuid()}:{os.getegid()}"
    paths = shlex.join(b.destination for b in binds if b.source.startswith(f"{settings.jobs}/") and not b.read_only)
    return f"find {paths} -xdev ! -user {owner.partition(':')[0]} -exec chown -h {owner} {{}} +" if os.geteuid() else ""
