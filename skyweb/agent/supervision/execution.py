"""One allocation inside its supervisor: files, `setup`, `run`, and the end of every process."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from skyweb.agent.data.process import KEEP_IMAGE, LEAVE, DataProcess, needs_data_process
from skyweb.agent.logs.joblog import JobLog
from skyweb.agent.logs.logfile import LogFile
from skyweb.agent.runtime import images, sandbox
from skyweb.agent.runtime.container import Container
from skyweb.agent.runtime.home import Bind, Home
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.supervision.ending import HELPER_PATIENCE, KILL_INTERVAL, Ending, TermHandlers, doubt_for
from skyweb.agent.system import cgroups, commands, processes, space
from skyweb.agent.system.cgroups import Cgroup
from skyweb.agent.system.folder import Folder, Record, sync
from skyweb.protocol import Assignment, Cause, Observation, Phase, Want

ABANDON_GRACE = 5
WORTH_SYNCING = 5  # Seconds of work above which a result is made to survive a power cut at once. See runner.py.
_NEVER_STARTED = (Cause.LAUNCH_FAILED, Cause.NO_ROOM, Cause.BAD_FILES)
_SIGNALS = [int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]
_SIGNAL_NAMES = {128 + number: number.name for number in signal.Signals}


class Execution:
    """Never blocks. The supervisor calls `advance` whenever anything has happened."""

    def __init__(
        self,
        settings: WorkerSettings,
        folder: Folder,
        assignment: Assignment,
        supervisor: str,
        find_cgroup: Callable[[float | None], Cgroup | None],
        reaps_all: bool,
        own: processes.OwnProcess,
    ) -> None:
        self.id = assignment.id
        self.has_news = self.ended = False
        self.output, self._output_writer = os.pipe()
        os.set_blocking(self.output, False)
        settings.user.give(self._output_writer)  # Or the job could not open /dev/stdout.
        self._settings, self._assignment, self._find_cgroup, self._reaps_all = (
            settings,
            assignment,
            find_cgroup,
            reaps_all,
        )
        self._own, self._home = own, Home(settings, assignment)
        self._files = [folder.log(self.id), folder.state(self.id)]
        log_file = LogFile(folder.log(self.id), settings.tag, self.id)
        self._log = JobLog(log_file, assignment.secrets.values(), assignment.log_limit)
        self._seen = Observation(self.id, Phase.ASSIGNED)
        self._record = Record(self._seen, supervisor, assignment.gpus, os.getpid(), assignment.memory_request)
        self._record.answers_pings, self._record.written_before = True, own.bytes_written()
        self._state = os.open(folder.state(self.id), os.O_WRONLY)
        self._want = Want.SETUP
        self._hosts: dict[str, str] = {}
        self._cgroup: Cgroup | None = None
        self._next: Callable[[], None] | None = self._prepare  # What follows once the step under way has succeeded.
        self._busy = False  # With a step: a script, an errand of the data process's, or the container's start.
        self._child: int | None = None  # The script, or the engine's client that holds the container.
        self._data_process: DataProcess | None = None
        self._container: Container | None = None
        self._binds: list[Bind] = []
        self._image = ""
        self._container_lost = False
        self._oom_kills = 0
        self._dismissed_at: float | None = None  # When the data process was told to leave.
        self._flush_grace: float | None = None  # None for as long as it takes.
        self._data_process_interrupted = False
        self._groups: list[int] = []  # Without a subreaper, the only way to find a script's orphans.
        self._exit_code: int | None = None
        self._handlers = TermHandlers()  # Of the latest script.
        self._ending: Ending | None = None
        self._time_limit_at: float | None = None
        self._advanced_at = 0.0
        self._is_abandoned = False

    def steer(self, want: Want, hosts: dict[str, str]) -> None:
        self._want, self._hosts = max(self._want, want), hosts
        if want == Want.STOP:
            self._stop(Cause.STOPPED)
            self._hurry_data_process(self._assignment.stop_grace)
        elif self._seen.phase > Phase.ASSIGNED:
            try:
                self._home.set_hosts(hosts)
            except OSError as error:
                self._stop(Cause.VANISHED, f"cannot write the hosts file: {error.strerror}")

    def abandon(self, why: str, signalled: bool = False) -> None:
        if self._ending and time.monotonic() < self._ending.doubted_until and (signalled or self._exit_code != 0):
            self._overrule()  # The signal reached the script first.
        self._is_abandoned = True
        grace = self._assignment.stop_grace if self._settings.borrowed else ABANDON_GRACE
        self._stop(Cause.VANISHED, why).hurry(grace)
        self._hurry_data_process(grace)

    def kill(self, cause: Cause, detail: str) -> None:
        """For a job that harms its neighbours, which it would go on doing through a grace period."""
        if self._cause == Cause.EXITED and self._exit_code:
            self._overrule()
        self._stop(Cause.NO_ROOM if self._seen.phase == Phase.ASSIGNED else cause, detail).hurry(0)
        self._hurry_data_process(self._assignment.stop_grace)

    def sync(self) -> None:
        sync(self._files)

    @property
    def descriptors(self) -> list[int]:
        """Those besides `output` that call for `advance`."""
        line = [self._data_process.line.fileno()] if self._data_process else []
        return line + ([self._container.answers] if self._container else [])

    def is_deleted(self) -> bool:
        return os.fstat(self._state).st_nlink == 0

    def deadline(self) -> float | None:
        if not self._ending:
            times = (self._time_limit_at, self._child and self._handlers.next_look)
            return min(filter(None, times), default=None)
        if self._dismissed_at and self._data_process:
            return time.monotonic() + 0.2
        return self._ending.deadline(self._advanced_at) if self._reaps_all else time.monotonic() + KILL_INTERVAL

    def read_output(self) -> bool:
        try:
            data = os.read(self.output, 1 << 16)
        except BlockingIOError:
            return False
        self._log.write(data)
        if self._ending:
            self._ending.note_output()
        self.has_news = True
        return True

    def advance(self) -> None:
        self._advanced_at = time.monotonic()
        self._hear_helpers()
        if self._child:  # Before it is waited for, while its handlers can still be read.
            self._handlers.look(self._child, self._advanced_at)
        anyone_left = self._reap()
        if self._time_limit_at and time.monotonic() >= self._time_limit_at:
            self._stop(Cause.TIME_LIMIT)
        while self._next and not (self._busy or self._cause):
            if self._next == self._run and self._want == Want.SETUP:
                self._enter(Phase.READY)
                break
            step, self._next = self._next, None
            try:
                step()
            except (OSError, ValueError, commands.Unavailable) as error:
                self._fail_to_start(error)
        if not (self._next or self._busy):
            self._stop(Cause.EXITED)
        if not self._ending:
            return
        if self._data_process and not self._child:
            anyone_left = bool(self._groups or processes.own_descendants(spared=self._data_process.pid))
        in_doubt = self._advanced_at < self._ending.doubted_until
        if anyone_left or self._child:
            self._ending.end_processes(
                self._container, self._groups, self._data_process.pid if self._data_process else None
            )
        elif self._data_process:
            self._dismiss_data_process(self._data_process)
        elif not in_doubt:
            self._finish()
            return
        self._record_result(in_doubt)

    @property
    def _cause(self) -> Cause | None:
        return self._ending.cause if self._ending else None

    @property
    def _may_handle_term(self) -> bool:
        """A container's handlers cannot be seen from here."""
        return self._handlers.any_seen or bool(self._container)

    def _prepare(self) -> None:
        self._home.create()
        self._next = self._move_in
        if needs_data_process(self._assignment):
            self._data_process = DataProcess(self._settings, self._assignment, self._home, self._output_writer)
            self._busy = True

    def _move_in(self) -> None:
        self._home.furnish()
        self._home.set_hosts(self._hosts)
        self._binds, self._next = self._home.binds(self._binds), self._setup
        if self._home.contained:
            self._container = Container(self._settings, self._assignment, self._image, self._binds, self._output_writer)
            self._child, self._busy = self._container.pid, True
        else:
            self._cgroup = self._find_cgroup(self._settings.memory_limit(self._assignment))
            self._oom_kills = self._own_oom_kills()

    def _setup(self) -> None:
        self._home.set_hosts(self._hosts)
        self._next = self._keep_image if self._container and self._assignment.prepares_home else self._run
        if self._assignment.setup:
            self._spawn("setup", Phase.SETUP)

    def _keep_image(self) -> None:
        assert self._data_process
        self._data_process.order(KEEP_IMAGE)
        self._next, self._busy = self._run, True

    def _run(self) -> None:
        if self._assignment.run:
            self._spawn("run", Phase.RUNNING)
        else:
            self._seen.started_at, self._exit_code = self._seen.started_at or time.time(), 0
            self._enter(Phase.RUNNING)

    def _spawn(self, stage: str, phase: Phase) -> None:
        home, limit = self._home, self._assignment.time_limit
        if not self._seen.started_at:
            self._seen.started_at = time.time()
            self._time_limit_at = time.monotonic() + limit if limit else None
        self._exit_code, self._handlers = None, TermHandlers()
        self._enter(phase)  # First, so that a record never says less than has happened.
        command, environment = home.command(stage), home.environment(stage)
        if self._container:
            self._container.start(command, environment, home.workdir)
        else:
            limits = self._cgroup.entered() if self._cgroup else contextlib.nullcontext()
            with limits, self._own.passing_on_oom_score(self._settings.oom_score(self._assignment)):
                self._child = self._start_process(command, environment)
            if not self._reaps_all:
                self._groups.append(self._child)
        self._busy = True

    def _start_process(self, command: list[str], environment: dict[str, str]) -> int:
        home, user = self._home, self._settings.user
        # An interactive shell complains that it has no terminal, and then points its stderr at its stdout.
        streams = [(self._output_writer, 1), (0 if home.interactive else 1, 2)]

        def start_in_namespace() -> None:
            os.setsid()
            sandbox.enter(self._binds, f"{home.folder}/shadows", user)
            os.chdir(home.workdir)
            for ours, theirs in streams:
                os.dup2(ours, theirs)
            os.execve(command[0], command, environment)

        if self._binds:
            return sandbox.fork(start_in_namespace)
        actions = [(os.POSIX_SPAWN_DUP2, *stream) for stream in streams]
        with user.acting():
            os.chdir(home.workdir)
            # Not `setsid`, which conda's Pythons lack. The supervisor's own session has no terminal either.
            pid = os.posix_spawn(
                command[0], command, environment, file_actions=actions, setpgroup=0, setsigdef=_SIGNALS
            )
        os.chdir("/")
        return pid

    def _enter(self, phase: Phase) -> None:
        if phase != self._seen.phase:
            self._seen.phase, self.has_news = phase, True
            self._record.write(self._state)

    def _fail_to_start(self, error: Exception) -> None:
        bad_variables = isinstance(error, ValueError) or getattr(error, "errno", None) == errno.E2BIG
        setup_has_run = self._assignment.setup and self._seen.phase == Phase.RUNNING
        if isinstance(error, commands.Unavailable) and not setup_has_run:
            self._seen.started_at = None
            self._stop(Cause.BAD_FILES, str(error))
        elif bad_variables or setup_has_run:
            self._exit_code = 126  # A shell's code for a command that cannot be run.
            self._stop(Cause.EXITED, f"cannot start the script: {error}")
        else:
            self._seen.started_at = None
            self._stop(space.cause_of_failed_start(error, self._settings.jobs), f"cannot start the job: {error}")

    def _reap(self) -> bool:
        """Returns whether any process is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._child_ended(os.waitstatus_to_exitcode(ended[1]))
                elif self._data_process and ended[0] == self._data_process.pid:
                    self._data_process_ended(self._data_process, ended[1])
            any_child = True
        except ChildProcessError:
            any_child = False
        self._groups = [group for group in self._groups if processes.send(-group, 0)]
        return any_child or bool(self._groups)

    def _hear_helpers(self) -> None:
        for answer in self._data_process.answers() if self._data_process else ():
            if "cause" in answer:
                self._data_process_failed(Cause(answer["cause"]), answer["detail"])
                continue
            self._busy = False
            if "binds" in answer:
                self._binds, self._image = [Bind(*bind) for bind in answer["binds"]], answer["image"]
        if container := self._container:
            was_ready = container.ready
            if result := container.read():
                self._script_ended(*result)
            elif container.ready != was_ready:
                self._busy = False

    def _child_ended(self, code: int) -> None:
        self._child, code = None, 128 - code if code < 0 else code
        if not self._container:
            killed = code == 128 + signal.SIGKILL and self._own_oom_kills() > self._oom_kills
            self._script_ended(code, killed or bool(code and self._cgroup and self._cgroup.ran_out_of_memory()))
            return
        self._hear_helpers()
        self._container_lost = bool(code)
        why = commands.reason(self._container.complaint)
        if self._container.ready:
            self._stop(Cause.VANISHED, "its container was stopped from outside")
        elif code in (126, 127) or self._assignment.run_options:
            self._stop(Cause.BAD_FILES, f"cannot start bash in {self._assignment.image}: {why}")
        else:
            self._stop(Cause.LAUNCH_FAILED, f"cannot start a container: {why}")

    def _script_ended(self, code: int, out_of_memory: bool) -> None:
        self._exit_code, self._busy, limit = code, False, self._assignment.memory
        if code and out_of_memory:
            self._stop(Cause.OUT_OF_MEMORY, f"the limit is {limit:g} GiB" if limit else "the worker has no more")
        elif code or not self._next:
            self._stop(Cause.EXITED)

    def _own_oom_kills(self) -> int:
        """Where the limit is the whole worker's, as in a pod."""
        return cgroups.oom_kills(Path(self._settings.own_memory_group)) if self._settings.own_memory_group else 0

    def _data_process_ended(self, ended: DataProcess, status: int) -> None:
        self._hear_helpers()
        processes.send(-ended.pid, signal.SIGKILL)
        ended.line.close()
        self._data_process = None
        if status:
            started = self._seen.phase > Phase.ASSIGNED
            self._data_process_failed(
                Cause.VANISHED if started else Cause.LAUNCH_FAILED, "its mounts' process was killed"
            )

    def _data_process_failed(self, cause: Cause, detail: str) -> None:
        if self._cause and detail and self._seen.phase > Phase.ASSIGNED:
            self._drain()
            os.write(self._output_writer, f"[skyweb: {detail}]\n".encode(errors="replace")[:4096])
        if self._cause == Cause.EXITED and not self._exit_code and detail:
            self._overrule()
        self._stop(cause if detail and not self._is_abandoned else Cause.VANISHED, self._log.masked(detail))

    def _hurry_data_process(self, grace: float) -> None:
        self._flush_grace = min(grace, grace if self._flush_grace is None else self._flush_grace)

    def _dismiss_data_process(self, leaving: DataProcess) -> None:
        """It has the grace period again to flush, and longer after a script's own end."""
        now = time.monotonic()
        if not self._dismissed_at:
            self._dismissed_at = now
            leaving.order(LEAVE)
        grace = 0 if self._seen.phase == Phase.ASSIGNED and not self._container else self._flush_grace
        if grace is not None and now >= self._dismissed_at + grace and not self._data_process_interrupted:
            self._data_process_interrupted, self._dismissed_at, self._flush_grace = True, now, 0
            processes.send(leaving.pid, signal.SIGTERM)
        elif self._data_process_interrupted and now >= self._dismissed_at + HELPER_PATIENCE:
            processes.send(leaving.pid, signal.SIGKILL)

    def _stop(self, cause: Cause, detail: str = "") -> Ending:
        """The first cause stands."""
        if not self._ending:
            now = time.time()
            doubt = doubt_for(cause, self._exit_code, self._may_handle_term, now - (self._seen.started_at or now))
            self._ending = Ending(cause, detail, self._assignment.stop_grace, doubt)
        return self._ending

    def _overrule(self) -> None:
        self._ending = None
        if self._record.result:
            self._record.result = None
            self._record.write(self._state)

    def _record_result(self, in_doubt: bool) -> None:
        """So that a script that has finished is not run again if the machine stops while its leftovers are ended."""
        may_be_signalled = in_doubt and (self._exit_code or self._may_handle_term)
        has_more_to_send = self._assignment.buckets or self._assignment.pool_mounts
        if self._cause == Cause.EXITED and not (self._record.result or may_be_signalled or has_more_to_send):
            self._record.result = self._end()
            self._record.write(self._state)

    def _drain(self) -> None:
        for _ in range(64):  # Bounded, since the job may have passed its pipe to a process outside it.
            if not self.read_output():
                break

    def _end(self) -> Observation:
        assert self._ending
        seen, cause = self._seen, self._ending.cause
        in_setup = seen.phase < Phase.RUNNING or cause in _NEVER_STARTED
        code = None if seen.phase == Phase.READY else self._exit_code
        how = code, _SIGNAL_NAMES.get(code or 0, ""), self._ending.detail
        return Observation(self.id, Phase.ENDED, seen.started_at, time.time(), cause, in_setup, *how)

    def _finish(self) -> None:
        self._drain()
        if self._container:
            self._container.close()
            if self._container_lost:
                images.remove_container(self._settings, self.id)
        try:
            self._log.close()
        except OSError as error:
            if self._cause == Cause.EXITED:
                self._overrule()
                self._stop(Cause.DISK_FULL, f"cannot write the log on the worker: {error}")
        if self._cgroup and self._settings.memory_limit(self._assignment):
            self._cgroup.remove()
        end = self._record.observation = self._end()
        self._record.result, self._record.written_after = None, self._own.bytes_written()
        self.has_news = True
        self._record.write(self._state)
        if end.started_at and time.time() - end.started_at > WORTH_SYNCING:
            self.sync()
        for descriptor in (self._state, self.output, self._output_writer):
            os.close(descriptor)
        self.ended = True
