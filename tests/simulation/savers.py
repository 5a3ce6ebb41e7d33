"""Workers that save outputs with the agent's real `Saver` and schedules, through the server's real routes.

Only the folder, the clock and the wire are made up. Where the agent's thread would wait, the call is unwound, and it is
made again later.
"""

import errno
import io
import json
import stat
import urllib.error
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from jobs.outputs.api import agents as routes
from jobs.outputs.gangs import saves
from jobs.storage import chunks
from pools.models import Worker
from skyweb.agent.checkpoints import gang, progress, saver, schedule
from skyweb.agent.checkpoints.capture import Capture
from skyweb.agent.system import backoff
from skyweb.agent.system.folder import Stop
from skyweb.base.errors import Refused
from skyweb.protocol import Cause, Fate, Observation, Phase, Unsaved, Want
from tests.simulation.machines import Machine
from tests.simulation.trainer import Folder
from tests.support.outputs import content_of

ROUTES = {
    ("GET", ""): routes.output_terms,
    ("POST", ""): routes.save_output,
    ("POST", "round"): routes.poll_round,
    ("POST", "status"): routes.report_save,
    ("POST", "chunks/missing"): routes.missing_output_chunks,
    ("PUT", "chunks"): routes.receive_output_chunks,
    ("POST", "chunks/read"): routes.restore_output_chunks,
}


@contextmanager
def made_up(history):
    """Gives the code that saves outputs the history's clock, its folders and its server's disk."""
    clock = SimpleNamespace(time=lambda: history.clock, sleep=history.pass_time, thread_time=lambda: 0)
    clock.monotonic = clock.time
    disk = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(total=1 << 40, free=history.free_bytes))
    with ExitStack() as stack:
        for module in (saver, schedule, gang, progress, saves):
            stack.enter_context(patch.object(module, "time", clock))
        stack.enter_context(patch.object(backoff, "random", history.random))
        stack.enter_context(patch.object(chunks, "shutil", disk))
        stack.enter_context(patch.multiple(saver, Capture=MemoryCapture, Progress=Progress, extract=extract))
        yield


class Waits(BaseException):
    """Raised where the agent's thread would wait for `seconds`."""

    def __init__(self, seconds):
        self.seconds = seconds


class NeverSet:
    """Stands for a `threading.Event`."""

    def __init__(self, min_wait=0):
        self.min_wait = min_wait

    def is_set(self):
        return False

    def clear(self):
        pass

    def wait(self, seconds):
        raise Waits(max(seconds, self.min_wait))


class MemoryCapture(Capture):
    def set_plan(self, plan, now_ns):
        super().set_plan(plan, now_ns)
        self._texts = dict(self._folder.data)

    def hold(self, only_stable=False):
        return True

    def read(self, file, offset, length):
        return self._texts[file.name][offset : offset + length].encode()


def extract(remote, entries, folder, *_):
    found = {}
    remote.fetch({chunk: 0 for entry in entries for chunk in entry.chunks}, found.__setitem__)
    for entry in entries:
        if stat.S_ISREG(entry.mode):
            data = b"".join(found[chunk][entry.offset :][:length] for chunk, _, length in entry.pieces())
            folder.write(entry.name, data.decode(), entry.mtime_ns)


class Progress(progress.Progress):
    def fail(self, error):
        """The agent outlasts any error in a save, which would hide a fault or a broken invariant."""
        if not isinstance(error, (str, *progress.SAVE_ERRORS)):
            raise error
        return super().fail(error)


class Saver(saver.Saver):
    def __init__(self, output):
        settings = SimpleNamespace(jobs=output.machine.history.folder, user=SimpleNamespace(separate=False))
        assignment = output.process.assignment
        with patch.object(saver, "OutputFolder", lambda *_: output.folder):
            super().__init__(settings, output, assignment.id, assignment.save_interval)
        self.in_gang, self.wake = assignment.in_gang, NeverSet()
        self.client.dropped = NeverSet(backoff.MAX_DELAY)  # A request that is unwound forgets its backoff.

    def is_blank(self):
        return super().is_blank() and not self.folder.files

    def _open_inodes(self):
        return self.folder.open_inodes()

    def _paused(self):
        return nullcontext()


class Output:
    """One allocation's output. It is also its saver's `Server`."""

    url = "http://127.0.0.1"

    def __init__(self, machine, process):
        self.machine, self.process, self.history = machine, process, machine.history
        (job := self.history.folder / str(process.assignment.id)).mkdir()
        self.folder, self.saver, self.schedule = Folder(self.history, job), None, None
        self.trainer = self.stop = self.unsaved = None
        self.is_restored = self.is_saved = False
        self.due_at = 0

    @property
    def holds_back_end(self):
        return not (self.process.alive or self.is_saved or self.unsaved) and self.process.seen.started_at

    def restore(self):
        self.saver = Saver(self)
        self.saver.knows_server = True
        try:
            if self.process.assignment.restore_output:
                self.saver.restore()
            self.is_restored = True
            self.history.invariants.on_restore(self)
        except Waits:
            pass
        except progress.SAVE_ERRORS as error:
            assert saver.is_unwanted(error), f"allocation {self.process.assignment.id} cannot restore: {error}"

    def save(self):
        if self.is_saved or not self.process.seen.started_at or self.history.clock < self.due_at:
            return
        self.saver = self.saver or Saver(self)
        try:
            if self.process.alive:
                self.schedule = self.schedule or (gang.GangSchedule if self.saver.in_gang else schedule.Schedule)(
                    self.saver
                )
                schedule.Schedule.run(self.schedule)
            else:
                self._save_last()
        except Waits as waits:
            self.due_at = self.history.clock + waits.seconds

    def _save_last(self):
        """Does what `Outputs.finish` and `UnsavedOutputs` do around the saver."""
        seen = self.process.seen
        if not self.saver.end and not self.unsaved:
            self.saver.end, self.saver.progress.last_began_at = seen, self.history.clock
        try:
            self.saver.save_last(replace(seen, cause=Cause.EXITED) if seen.cause == Cause.UNSAVED else seen, self.stop)
            fate = Fate.SAVED
        except (*progress.SAVE_ERRORS, progress.Detached) as error:
            if not saver.is_unwanted(error):
                self._keep(str(error))
                raise Waits(5) from None
            fate = Fate.UNWANTED
        self.is_saved = True
        if self.unsaved:
            self.unsaved.fate = fate
            self.machine.news.add(self.unsaved.id)
        if fate == Fate.SAVED:
            self.history.invariants.on_last_save(self)
        self.machine.report(self.process)

    def _keep(self, why):
        if not self.unsaved:
            self.unsaved, self.saver = Unsaved(self.process.assignment.id, why=why), None
            self.machine.news.add(self.unsaved.id)
            if self.process.succeeded:
                self.process.seen.cause = Cause.UNSAVED
            self.machine.report(self.process)

    def open(self, path, method, body, timeout):
        if not (self.machine.reachable and self.history.web.up):
            raise ConnectionError
        route, allocation = path.partition(f"/{self.process.assignment.id}")[2].strip("/"), self.process.assignment.id
        request = SimpleNamespace(auth=self.machine.worker, body=body, read=lambda size: body)
        try:
            reply = ROUTES[method, route](request, allocation)
        except (Refused, OSError) as error:
            assert isinstance(error, Refused) or error.errno == errno.ENOSPC, error
            detail = io.BytesIO(json.dumps({"detail": str(error)}).encode())
            raise urllib.error.HTTPError(path, getattr(error, "status", 507), "", {}, detail) from None
        if (method, route) == ("POST", ""):
            self.history.invariants.on_save(self)
        if self.history.injects_faults and self.history.random.random() < 0.02:
            raise ConnectionError  # The reply is lost.
        if isinstance(reply, dict):
            return io.BytesIO(json.dumps(reply).encode())
        return io.BytesIO(content_of(reply) if hasattr(reply, "streaming") else b"")


class SavingMachine(Machine):
    run_seconds = (0, 15, 25, 40, 60)

    def __init__(self, history, hello):
        super().__init__(history, hello)
        self.outputs, self.news, self.full_until = {}, set(), 0

    @property
    def worker(self):
        return Worker.objects.only("id").get(name=str(self))

    @property
    def is_full(self):
        return self.history.clock < self.full_until

    def save(self):
        for output in list(self.outputs.values()) if self.reconciler else ():
            output.save()

    def fail_write(self, process):
        self._end(process, Cause.EXITED, 1)

    def kill_agent(self, seconds):
        super().kill_agent(seconds)
        for output in self.outputs.values():
            output.saver = output.schedule = None

    def lose_power(self, seconds, unsaved=()):
        super().lose_power(seconds, unsaved)
        self.outputs = {key: one for key, one in self.outputs.items() if key in self.records or one.unsaved}

    def forget(self, allocation):
        super().forget(allocation)
        if allocation not in self.records and allocation in self.outputs and not self.outputs[allocation].unsaved:
            del self.outputs[allocation]

    def report(self, process):
        output, seen = self.outputs.get(process.assignment.id), process.seen
        if not (output and output.holds_back_end):
            super().report(process)
        elif self.reconciler:
            phase = Phase.SETUP if seen.in_setup else Phase.RUNNING
            self.reconciler.observe(Observation(seen.id, phase, seen.started_at), len(process.log))

    def _connect(self):
        self.hello.unsaved = [key for key, output in self.outputs.items() if output.unsaved]
        self.news = set(self.hello.unsaved)
        super()._connect()

    def _take_unsaved(self):
        news, self.news = sorted(self.news & self.outputs.keys()), set()
        return [self.outputs[key].unsaved for key in news]

    def _release(self, allocations):
        for allocation in allocations:
            with suppress(KeyError):
                del self.outputs[allocation]

    def _advance(self, process):
        if process.task and process.alive and process.seen.phase == Phase.ASSIGNED and process.want != Want.STOP:
            key = process.assignment.id
            output = self.outputs[key] = self.outputs.get(key) or Output(self, process)
            if self.reconciler and not output.is_restored:
                output.restore()
            if not output.is_restored:
                return
        super()._advance(process)

    def _work(self, process):
        output = self.outputs.get(process.assignment.id)
        if not (output and output.trainer and output.trainer.is_writing):  # A script ends between two checkpoints.
            super()._work(process)

    def _run(self, process):
        super()._run(process)
        if process.task:
            self.history.join_trainer(self.outputs[process.assignment.id])

    def _end(self, process, cause, exit_code=None):
        if output := self.outputs.get(process.assignment.id):
            is_signalled, writing = cause != Cause.EXITED, sorted(output.folder.open_inodes())
            output.stop = Stop(self.history.clock, is_signalled, killed_writing=writing if is_signalled else [])
            output.stop.is_disk_full = self.is_full
            output.stop = None if cause == Cause.VANISHED else output.stop
            output.folder.open_names.clear()
            output.due_at = 0
        super()._end(process, cause, exit_code)
