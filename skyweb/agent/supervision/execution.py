"""The state machine that takes one allocation from its assignment to its end, inside a supervisor."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Collection, Mapping

from skyweb.agent.data.process import DataProcess
from skyweb.agent.logs.joblog import JobLog
from skyweb.agent.logs.logfile import LogFile
from skyweb.agent.runtime import hints
from skyweb.agent.runtime.base import Failed, Runtime, RuntimeContext, ScriptExited, StartFailed
from skyweb.agent.runtime.environments.reuse import Reuse
from skyweb.agent.runtime.factory import create_runtime
from skyweb.agent.runtime.home import Home
from skyweb.agent.runtime.resources import SupervisorResources
from skyweb.agent.runtime.stopper import KILL_INTERVAL, Stopper
from skyweb.agent.runtime.surroundings import Surroundings
from skyweb.agent.runtime.tools import job_tools
from skyweb.agent.supervision.ending import Ending, Trigger, confirmation_delay, replaces_cause
from skyweb.agent.supervision.record_writer import RecordWriter
from skyweb.agent.supervision.states import MOVES, StartupTimer, State
from skyweb.agent.supervision.stop_notes import StopNotes
from skyweb.agent.system import commands, processes, space
from skyweb.agent.system.folder import Folder
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment, Cause, Observation, Phase, Want

# The grace period, in seconds, of a job whose supervisor must exit. In a pod or a Slurm job, the job gets its usual
# grace period instead.
ABANDON_GRACE = 5
_NEVER_STARTED = (Cause.LAUNCH_FAILED, Cause.NO_ROOM, Cause.BAD_FILES)
_SIGNAL_NAMES = {128 + number: number.name for number in signal.Signals}


class Execution:
    """Takes one allocation through its states, without ever blocking on a process.

    The supervisor calls `advance` after every event, and at each `deadline`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        folder: Folder,
        assignment: Assignment,
        supervisor: str,
        resources: SupervisorResources,
    ) -> None:
        self.id = assignment.id
        self.state = State.NEW
        self.has_update = False  # The allocation's record or log has changed since the agent was last notified.
        self.output, output_writer = os.pipe()
        os.set_blocking(self.output, False)
        settings.user.chown(output_writer)  # Otherwise the job could not open /dev/stdout.
        self.record = RecordWriter(folder, assignment, supervisor, resources)
        self._context = RuntimeContext(settings, assignment, Home(settings, assignment), output_writer, resources)
        self.timer = StartupTimer(self._context.home.in_container)
        self._reports_startup = False  # A job with no files and no `setup` has nothing to report.
        log_file = LogFile(self.record.log_path, settings.tag, self.id)
        self._log = JobLog(log_file, assignment.secrets.values(), assignment.log_limit)
        self._surroundings = Surroundings(self._context)
        self._data = DataProcess(self._context, self._surroundings.layers)
        self._runtime: Runtime | None = None  # Set once `Runtime.prepare` has returned without an error.
        self._environments: Reuse | None = None  # Set if `setup` installs packages, once the job's files are there.
        self._want = Want.SETUP
        self._hosts: dict[str, str] = {}
        self._is_waiting = False  # Whether the script or other work that the current state started is still running.
        self._time_limit_at: float | None = None
        self._exit_code: int | None = None  # The latest script's exit code.
        self._ending: Ending | None = None  # Set from STOPPING on, and only by `_end`.
        self._stop_notes: StopNotes | None = None  # Set along with `_ending`, unless the script has succeeded.
        self._is_abandoned = False
        self._may_have_orphans = False  # A child of the supervisor has exited during this job.
        self._advanced_at = 0.0

    def update_want(self, want: Want, hosts: dict[str, str]) -> None:
        """Applies what the server wants of this allocation, and the current addresses of its group."""
        self._want, self._hosts = max(self._want, want), hosts
        if want == Want.STOP:
            self._end(Cause.STOPPED)
            self._data.limit_grace(self._context.assignment.stop_grace)
        elif self._phase > Phase.ASSIGNED:
            try:
                self._context.home.hosts.write(hosts)
            except OSError as error:
                self._end(Cause.VANISHED, f"cannot write the hosts file: {error.strerror}")

    def abandon(self, detail: str, trigger: Trigger) -> None:
        """Ends the job as lost, because its supervisor has to exit."""
        self._is_abandoned = True
        grace = self._context.assignment.stop_grace if self._context.settings.externally_managed else ABANDON_GRACE
        self._end(Cause.VANISHED, detail, trigger, max_grace=grace)
        self._data.limit_grace(grace)

    def kill(self, cause: Cause, detail: str) -> None:
        """Ends the job for a watchdog, with no grace period, since it would go on harming other jobs meanwhile."""
        self._end(Cause.NO_ROOM if self._phase == Phase.ASSIGNED else cause, detail, Trigger.WATCHDOG, max_grace=0)
        self._data.limit_grace(self._context.assignment.stop_grace)

    @property
    def descriptors(self) -> list[int]:
        """The file descriptors, besides `output`, on which the supervisor waits before it calls `advance`."""
        return self._data.descriptors + (self._runtime.descriptors if self._runtime else [])

    def deadline(self) -> float | None:
        """When to call `advance` if nothing happens before, on the monotonic clock."""
        next_poll_at = self._runtime.next_poll_at if self._runtime else None
        if not self._ending:
            sockets = self._surroundings.sockets
            next_link_at = sockets.next_update_at if sockets else None
            return min(filter(None, (self._time_limit_at, next_poll_at, next_link_at)), default=None)
        if self.state == State.CLOSING:
            return next_poll_at
        timers = (self._ending.confirm_at, self._ending.stopper.deadline())
        pending = (at for at in timers if at > self._advanced_at)
        return self._data.next_poll_at or min(pending, default=time.monotonic() + KILL_INTERVAL)

    def read_output(self) -> bool:
        """Moves one chunk of the job's output to its log. Returns False if there was none."""
        try:
            data = os.read(self.output, 1 << 16)
        except BlockingIOError:
            return False
        self._log.write(data)
        if self._ending:
            self._ending.stopper.record_output()
        self.has_update = True
        return True

    def advance(self, ready: Collection[int]) -> None:
        """Handles new events and timeouts, and moves through as many states as it can without waiting.

        `ready` has those of `descriptors` that are readable.
        """
        self._advanced_at = time.monotonic()
        exit_codes = self._context.resources.reap()
        self._may_have_orphans |= bool(exit_codes)
        self._poll(ready, exit_codes)
        if self._time_limit_at and time.monotonic() >= self._time_limit_at:
            self._end(Cause.TIME_LIMIT)
        sockets = self._surroundings.sockets
        if sockets and self._runtime and not self._ending and self._advanced_at >= sockets.next_update_at:
            sockets.update(self._runtime.job_folder)
        while not (self._ending or self._is_waiting):
            if self.state == State.READY and self._want == Want.SETUP:
                self._report(Phase.READY)
                return
            try:
                _NEXT_STEP[self.state](self)
            except (OSError, ValueError, commands.Unavailable) as error:
                self._on_start_error(error)
        if self.state == State.STOPPING:
            self._continue_stopping()
        if self.state == State.CLOSING and (not self._runtime or self._runtime.close()):
            self._finish()

    @property
    def _phase(self) -> Phase:
        return self.record.observation.phase

    @property
    def _may_handle_term(self) -> bool:
        return self._runtime is not None and self._runtime.may_handle_term

    def _move(self, state: State) -> None:
        assert state in MOVES[self.state], f"{self.state.name} cannot move to {state.name}"
        if self.timer.leave(self.state) and self._reports_startup and state in (State.READY, State.STOPPING):
            self.timer.startup.environments = self._environments.report if self._environments else ""
            self.record.observation.startup = self.timer.startup
        self.state = state

    def _report(self, phase: Phase) -> None:
        if phase != self._phase:
            self.has_update = True
            self.record.write_phase(phase)

    # The steps up to RUNNING. Each moves to the next state, and starts that state's work.

    def _fetch(self) -> None:
        self._move(State.FETCHING)
        needs_data = self._data.is_needed
        self._reports_startup = needs_data or bool(self._context.assignment.setup)
        self._surroundings.create_folders(needs_data)
        if needs_data:
            self._data.start()
            self._is_waiting = True

    def _prepare_runtime(self) -> None:
        self._move(State.PREPARING)
        self._surroundings.complete(self._hosts)
        network = self._surroundings.network
        self.record.observation.published_port = network.published_port if network else 0
        binds = self._data.binds + self._surroundings.layers.pipes() + job_tools.prepare(self._context.home)
        runtime = create_runtime(self._context, binds, self._data.image_id, network)
        self._is_waiting = not runtime.prepare()
        self._runtime = runtime

    def _restore(self) -> None:
        if (decision := self._data.environments).key or decision.report:
            self._environments = Reuse(self._context.home, decision)
        if self._environments and self._environments.has_steps:
            self._move(State.RESTORING)
            self._start_step(self._environments.begin())
        else:
            self._start_setup()

    def _start_setup(self) -> None:
        self._move(State.SETUP)
        self._context.home.hosts.write(self._hosts)
        if self._context.assignment.setup:
            self._start_script("setup", Phase.SETUP)

    def _leave_setup(self) -> None:
        if self._environments and self._environments.has_steps:
            self._move(State.SAVING_ENVIRONMENTS)
            self._start_step(self._environments.end())
        elif self._data.has_image_to_save:
            self._move(State.SAVING_IMAGE)
            self._data.save_image()
            self._is_waiting = True
        else:
            self._become_ready()

    def _become_ready(self) -> None:
        self._move(State.READY)

    def _start_run(self) -> None:
        self._move(State.RUNNING)
        if self._context.assignment.run:
            self._start_script("run", Phase.RUNNING)
        else:
            observation = self.record.observation
            observation.started_at, self._exit_code = observation.started_at or time.time(), 0
            self._report(Phase.RUNNING)
            self._end(Cause.EXITED)

    def _start_step(self, command: list[str]) -> None:
        self._context.home.steps[self.state.name] = command
        self._start_script(self.state.name, Phase.SETUP)

    def _start_script(self, stage: str, phase: Phase) -> None:
        assert self._runtime
        if not self.record.observation.started_at:
            self.record.observation.started_at, limit = time.time(), self._context.assignment.time_limit
            self._time_limit_at = time.monotonic() + limit if limit else None
        else:
            self._drain_output()
        self._log.start_script()
        self._exit_code = None
        # Record the phase before starting the script, so that a crash in between cannot make it run twice.
        self._report(phase)
        self._runtime.start(stage)
        self._is_waiting = True

    # Events.

    def _poll(self, ready: Collection[int], exit_codes: Mapping[int, int]) -> None:
        for event in self._data.poll(exit_codes, job_has_started=self._phase > Phase.ASSIGNED):
            if isinstance(event, Failed):
                self._on_data_failure(event.cause, event.detail)
            else:
                self._is_waiting = False
        for event in self._runtime.poll(ready, exit_codes) if self._runtime else ():
            if isinstance(event, ScriptExited):
                self._on_script_exit(event.code, event.out_of_memory)
            elif isinstance(event, Failed):
                self._end(event.cause, event.detail)
            elif isinstance(event, StartFailed):
                self._on_start_error(event.error)
            else:
                self._is_waiting = False

    def _on_start_error(self, error: Exception) -> None:
        bad_variables = isinstance(error, ValueError) or getattr(error, "errno", None) == errno.E2BIG
        setup_has_run = self._context.assignment.setup and self._phase == Phase.RUNNING
        if isinstance(error, commands.Unavailable) and not setup_has_run:
            self.record.observation.started_at = None
            self._end(Cause.BAD_FILES, str(error))
        elif bad_variables or setup_has_run:
            self._exit_code = 126  # A shell's code for a command that cannot be run.
            self._end(Cause.EXITED, f"cannot start the script: {error}")
        else:
            self.record.observation.started_at = None
            self._end(space.cause_of_failed_start(error, self._context.settings.jobs), f"cannot start the job: {error}")

    def _on_script_exit(self, code: int, out_of_memory: bool) -> None:
        self._exit_code, self._is_waiting, limit = code, False, self._context.assignment.memory
        if self._environments and self.state in (State.RESTORING, State.SAVING_ENVIRONMENTS):
            self._exit_code = None  # It is not that of the job's own script.
            if not self._environments.accept(code, is_end=self.state == State.SAVING_ENVIRONMENTS):
                self._end(Cause.OUTDATED)
        elif missing := job_tools.failure(self._context.home):
            self._end(Cause.NO_TOOL, self._log.masked(missing))
        elif code and out_of_memory:
            self._end(Cause.OUT_OF_MEMORY, f"the limit is {limit:g} GiB" if limit else "the worker had none left")
        elif code or self.state == State.RUNNING:
            self._end(Cause.EXITED)

    def _on_data_failure(self, cause: Cause, detail: str) -> None:
        if not detail:  # The data process got SIGTERM, and lost nothing.
            self._end(Cause.VANISHED)
            return
        # A job that is already ending may keep its first cause, so put this failure in its log too.
        if self._ending and self._phase > Phase.ASSIGNED:
            self._drain_output()
            os.write(self._context.output, commands.notice(detail)[:4096])
        self._end(Cause.VANISHED if self._is_abandoned else cause, self._log.masked(detail), Trigger.DATA_FAILURE)

    # The end.

    def _end(
        self, cause: Cause, detail: str = "", trigger: Trigger = Trigger.ORDINARY, max_grace: float | None = None
    ) -> None:
        """Begins to stop the job. If it is stopping already, `replaces_cause` decides which cause is kept.

        In either case, giving `max_grace` limits the grace period to that many seconds, and confirms the cause at once.
        """
        if not self._ending:
            self._move(State.STOPPING)
            self._ending = self._new_ending(cause, detail)
            if self._exit_code != 0 and self._phase > Phase.ASSIGNED:
                is_shutdown = trigger == Trigger.SHUTDOWN_SIGNAL
                self._stop_notes = StopNotes(self._context, self._exit_code, is_shutdown)
        elif replaces_cause(trigger, self._ending.cause, self._exit_code, time.monotonic() >= self._ending.confirm_at):
            if self.record.has_early_result:
                self.record.write_early_result(None)
            self._ending = self._new_ending(cause, detail)
        if max_grace is not None:
            self._ending = self._ending._replace(confirm_at=0)
            self._ending.stopper.limit_grace(max_grace)

    def _new_ending(self, cause: Cause, detail: str) -> Ending:
        now, grace, script_exited = time.time(), self._context.assignment.stop_grace, cause == Cause.EXITED
        run_seconds = now - (self.record.observation.started_at or now)
        delay = confirmation_delay(cause, self._exit_code, self._may_handle_term, run_seconds)
        if self._runtime:
            stopper = self._runtime.stop(grace, script_exited)
        else:  # No script has run, but the data process may have left orphans.
            stopper = Stopper(self._context.resources.children, grace, script_exited)
        return Ending(cause, detail, time.monotonic() + delay if delay else 0, stopper)

    def _continue_stopping(self) -> None:
        """Stops the job's processes, and then the data process, which must upload whatever they wrote."""
        assert self._ending
        is_confirmed = self._advanced_at >= self._ending.confirm_at
        if self._has_processes():
            self._ending.stopper.advance(self._data.pid, self._before_signal)
        elif self._data.pid:
            self._data.stop(at_once=not self._runtime)  # With no runtime, nothing can have been written.
        elif is_confirmed:
            self._move(State.CLOSING)
            return
        self._write_early_result(is_confirmed)

    def _has_processes(self) -> bool:
        """Whether any process is left, other than the data process and its own."""
        if (self._runtime and self._runtime.has_processes) or self._context.resources.children.groups:
            return True
        # Listing the machine's processes takes longer than a short job, so it is done only if it could find any.
        return bool((self._data.pid or self._may_have_orphans) and processes.own_descendants(self._data.pid))

    def _before_signal(self, number: int) -> None:
        if self._stop_notes:
            self._stop_notes.before_signal(number)

    def _write_early_result(self, is_confirmed: bool) -> None:
        """Records a finished script's result while its leftover processes are still being stopped.

        Otherwise the script would be run again if the machine went down in that time.
        """
        assert self._ending
        may_be_shutdown = not is_confirmed and (self._exit_code or self._may_handle_term)
        may_have_uploads = self._context.assignment.buckets or self._context.assignment.pool_mounts
        is_final = self._ending.cause == Cause.EXITED and not (may_be_shutdown or may_have_uploads)
        if is_final and not self.record.has_early_result:
            self.record.write_early_result(self._result())

    def _finish(self) -> None:
        self._surroundings.close()
        if self._environments:
            self._environments.close()
        self._drain_output()
        if self._exit_code and self._ending and self._ending.cause == Cause.EXITED:
            self._write_hints()
        elif self._exit_code == 0:
            self._log.name_missing_commands()
        try:
            self._log.close()
        except OSError as error:
            self._end(Cause.DISK_FULL, f"cannot write the log on the worker: {error}", Trigger.LOG_FAILURE)
        end = self._result()
        self._surroundings.pass_folder_on(end)  # The agent removes the folder once it has seen the end.
        self.record.write_end(end, self._stop_notes.result(self._exit_code) if self._stop_notes else None)
        os.close(self.output)
        os.close(self._context.output)
        self._move(State.ENDED)

    def _write_hints(self) -> None:
        with contextlib.suppress(OSError):
            found = list(hints.for_failure(self._context, self._log.recent.decode(errors="replace")))
            if self._environments and self._environments.is_restored and self._phase == Phase.SETUP:
                found.append("`setup` began with the packages of an earlier launch. To rule those out, use --no-cache")
            for hint in found:
                self._log.write(b"\n" * (self._log.recent[-1:] not in b"\n") + commands.notice(hint))

    def _result(self) -> Observation:
        assert self._ending
        cause, started_at = self._ending.cause, self.record.observation.started_at
        in_setup = self._phase < Phase.RUNNING or cause in _NEVER_STARTED
        code = None if self._phase == Phase.READY else self._exit_code
        signal_name = _SIGNAL_NAMES.get(code or 0, "")
        return Observation(
            id=self.id,
            phase=Phase.ENDED,
            started_at=started_at,
            ended_at=time.time(),
            cause=cause,
            in_setup=in_setup,
            exit_code=code,
            signal=signal_name,
            detail=self._ending.detail,
            error_line=self._log.error_line(bool(signal_name)) if code and cause == Cause.EXITED else "",
            published_port=self.record.observation.published_port,
            startup=self.record.observation.startup,
        )

    def _drain_output(self) -> None:
        # Bounded, since a process outside the job may hold the output pipe and write to it forever.
        for _ in range(64):
            if not self.read_output():
                break


# The step that follows each state, once that state's work has succeeded. RUNNING is left only through `_end`.
_NEXT_STEP = {
    State.NEW: Execution._fetch,
    State.FETCHING: Execution._prepare_runtime,
    State.PREPARING: Execution._restore,
    State.RESTORING: Execution._start_setup,
    State.SETUP: Execution._leave_setup,
    State.SAVING_ENVIRONMENTS: Execution._become_ready,
    State.SAVING_IMAGE: Execution._become_ready,
    State.READY: Execution._start_run,
}
