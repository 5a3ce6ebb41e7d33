"""The agent's runner: starts allocations under supervisors, tracks them, and adopts those of an earlier agent."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyweb.agent.checkpoints.outputs import Outputs
from skyweb.agent.data import caches
from skyweb.agent.data.uploads import BadUpload, Uploads
from skyweb.agent.logs.logfile import LogFile
from skyweb.agent.runtime import home, job_links
from skyweb.agent.runtime.containers import images
from skyweb.agent.supervision.supervisor_pool import SupervisorConnection, SupervisorPool
from skyweb.agent.supervision.turns import Turns
from skyweb.agent.system import background, cgroups, commands, processes, space
from skyweb.agent.system.folder import MAX_DETAIL, Folder, Record, read_range, remove, secrets_folder, sync
from skyweb.agent.system.settings import WorkerSettings
from skyweb.agent.watchdogs import memory
from skyweb.agent.watchdogs.disk import DiskWatchdog
from skyweb.protocol import Assignment, Cause, Observation, Phase, Want

log = logging.getLogger(__name__)

Observer = Callable[[Observation, int], None]  # Called with each new observation and the size of the log.
REMOVAL_DELAY = 1  # Seconds before forgotten allocations' files are removed, so that many go in one batch.
# Seconds before a result is synced to disk. Most results reach the server sooner, and then need no sync.
SYNC_DELAY = 1
CHECK_INTERVAL = 2
LOG_TAIL_BYTES = 1 << 14


@dataclass
class _LiveAllocation:
    """An allocation whose end has not been passed to its observer yet."""

    id: int
    observer: Observer
    want: Want = Want.SETUP
    hosts: dict[str, str] = field(default_factory=dict)
    digests: list[str] = field(default_factory=list)
    fetching: asyncio.Task[None] | None = None  # Fetches its files, or before that waits for its owner's turn.
    connection: SupervisorConnection | None = None
    record: Record | None = None
    assigned_at: float = field(default_factory=time.monotonic)
    is_ending: bool = False  # The supervisor has finished or died, and the runner is cleaning up or saving the output.

    def supervisor_pid(self) -> int:
        return self.record.pid if self.record else 0


class ProcessRunner:
    def __init__(
        self, folder: Folder, settings: WorkerSettings, uploads: Uploads, outputs: Outputs, observer: Observer
    ) -> None:
        self.busy = asyncio.Event()  # Set while any allocation is live.
        self._folder, self._settings, self._uploads, self._observer = folder, settings, uploads, observer
        self._outputs = outputs
        self._supervisors = SupervisorPool(folder, settings)
        self._live: dict[int, _LiveAllocation] = {}
        self._forgotten: list[int] = []
        self._removal_due = asyncio.Event()  # Set if an allocation waits for the removal.
        self._turns = Turns(folder, settings, uploads, self._removal_due.set)
        self._removing: asyncio.Task[None] | None = None
        # Ended allocations that are neither synced to disk nor confirmed by the server.
        self._unsynced: set[int] = set()
        self._syncing: asyncio.Task[None] | None = None
        self.disks = DiskWatchdog(folder, settings, self._supervised_records, self._kill)

    def adopt(self) -> None:
        """Takes over the allocations in the worker folder, removes leftovers, and starts the watchdogs.

        Call it before any other method.
        """
        for allocation in self._folder.claimed():
            # A read returns None if the supervisor is writing the record just then, so try twice.
            record = self._folder.read(allocation) or self._folder.read(allocation)
            unended = record and record.observation.phase != Phase.ENDED
            connection = self._supervisors.adopt(record.supervisor) if record and unended else None
            record = self._folder.read(allocation) or record
            unwritten = not read_range(self._folder.state(allocation), 0, 1)
            if unwritten or (record and record.observation.phase == Phase.ASSIGNED and not connection):
                # No script was started, so it is safe to forget the allocation and let the server send it again.
                remove(self._paths_to_remove(allocation))
                continue
            live = self._add(_LiveAllocation(allocation, self._observer, record=record))
            self._turns.adopt(allocation, record.owner if record else "")
            self._observer(Observation(allocation, Phase.ASSIGNED), 0)
            self._set_connection(live, connection)
            self._outputs.watch(allocation, live.supervisor_pid)
            self._refresh(live)
        claimed = {str(allocation) for allocation in self._folder.claimed()}
        folders = [path for path in Path(self._settings.jobs).iterdir() if path.stem.lstrip("-").isdigit()]
        remove([str(path) for path in folders if path.stem not in claimed])
        job_links.sweep(self._settings.jobs, self._supervised())
        cgroups.sweep(self._settings.cgroups, self._settings.tag)
        self._sweep_containers()
        background.start(self.disks.watch(self.busy, self._uploads.evict))
        background.start(caches.give_way(self._settings, self.busy))
        background.start(memory.watch(self._settings, self.busy, self._supervised_records, self._kill))
        background.start(self._check_supervisors())
        background.start(self._outputs.run(self.busy))

    def start(
        self, assignment: Assignment, want: Want, hosts: dict[str, str], observer: Observer | None = None
    ) -> None:
        live = self._add(_LiveAllocation(assignment.id, observer or self._observer, want, hosts))
        if notice := memory.notice(self._settings, assignment):
            self._log_notice(live, notice)
        if self._turns.try_enter(assignment):
            self._begin(live, assignment)
        else:
            live.fetching = background.start(self._await_turn(live, assignment))

    def update_want(self, allocation: int, want: Want, hosts: dict[str, str]) -> None:
        """Tells an allocation's supervisor what the server now wants, and the addresses of its job group."""
        if not (live := self._live.get(allocation)):
            return
        live.want, live.hosts = want, hosts
        if live.connection:
            _send_state(live)
        elif live.fetching and want == Want.STOP:
            live.fetching.cancel()
            self._end_unstarted(live, Cause.STOPPED, "")

    def read_log(self, allocation: int, offset: int, size: int) -> bytes:
        return self._log_file(allocation).read(offset, size)

    def forget(self, allocation: int) -> None:
        """Schedules the removal of an ended allocation's files, once the server has its result and its log."""
        self._unsynced.discard(allocation)
        self._forgotten.append(allocation)
        if not self._removing or self._removing.done():
            self._removing = background.start(self._remove_forgotten())

    def running(self) -> list[Record]:
        """Returns the records of the allocations whose `setup` or `run` is running."""
        records = self._supervised_records()
        return [record for record in records if record.observation.phase in (Phase.SETUP, Phase.RUNNING)]

    def close(self) -> None:
        """Disconnects from the supervisors. Their jobs keep running."""
        self._supervisors.close()
        for live in self._live.values():
            if live.connection:
                live.connection.close()

    def _supervised_records(self) -> list[Record]:
        """Returns the records of the allocations that have a supervisor, except health checks (negative ids)."""
        alive = [live for live in self._live.values() if live.connection and live.id > 0 and not live.is_ending]
        return [live.record for live in alive if live.record]

    def _kill(self, allocation: int, cause: Cause, detail: str) -> None:
        if live := self._live.get(allocation):
            live.want = Want.STOP  # An older supervisor may not understand `kill`, but it will stop the job.
            _send_state(live, kill=[cause, detail])

    async def _check_supervisors(self) -> None:
        while await self.busy.wait():
            await asyncio.sleep(CHECK_INTERVAL)
            self._supervisors.resume_fork_server()
            for live in list(self._live.values()):
                if live.connection:
                    self._refresh(live)  # The supervisor may have been suspended before it could notify us.
                if live.connection and not live.is_ending:
                    live.connection.check(bool(live.record and live.record.answers_pings))

    def _log_file(self, allocation: int) -> LogFile:
        return LogFile(self._folder.log(allocation), self._settings.tag, allocation)

    def _add(self, live: _LiveAllocation) -> _LiveAllocation:
        self._live[live.id] = live
        self.busy.set()
        return live

    async def _await_turn(self, live: _LiveAllocation, assignment: Assignment) -> None:
        if self._turns.is_taken:
            self._log_progress(live, "waiting for another user's jobs to end; this worker takes one user at a time")
        await self._turns.enter(assignment)
        live.fetching = None
        self._begin(live, assignment)

    def _begin(self, live: _LiveAllocation, assignment: Assignment) -> None:
        live.digests = assignment.digests
        if live.digests or assignment.restore_output:
            self._uploads.hold(live.digests)
            live.fetching = background.start(self._fetch(live, assignment))
        else:
            self._launch(live, assignment)

    async def _fetch(self, live: _LiveAllocation, assignment: Assignment) -> None:
        """Downloads the allocation's uploads and its earlier output, and then launches it."""
        try:
            for digest in live.digests:
                await self._uploads.fetch(digest, lambda text: self._log_progress(live, text))
            if assignment.restore_output:
                await self._outputs.restore(live.id, assignment.save_interval)
        except BadUpload as error:
            self._end_unstarted(live, Cause.BAD_FILES, str(error))
        except OSError as error:
            cause = Cause.NO_ROOM if space.is_disk_full(error) else Cause.LAUNCH_FAILED
            self._end_unstarted(live, cause, f"cannot store the job's files: {error}")
        else:
            live.fetching = None
            self._launch(live, assignment)

    def _log_notice(self, live: _LiveAllocation, text: str) -> None:
        """Adds a line to the log of an allocation that has no supervisor yet."""
        with contextlib.suppress(OSError), contextlib.closing(self._log_file(live.id)) as file:
            file.resume()
            file.append(commands.notice(text))

    def _log_progress(self, live: _LiveAllocation, text: str) -> None:
        self._log_notice(live, text)
        live.observer(Observation(live.id, Phase.ASSIGNED), self._log_file(live.id).size())

    def _launch(self, live: _LiveAllocation, assignment: Assignment) -> None:
        try:
            connection = self._supervisors.acquire()
            self._set_connection(live, connection)
            live.record = Record(Observation(live.id, Phase.ASSIGNED), connection.name, assignment.gpus)
            live.record.owner = assignment.owner
            self._folder.claim(live.record)
        except OSError as error:
            cause = space.cause_of_failed_start(error, self._settings.folder)
            self._end_unstarted(live, cause, f"cannot start the job: {error}")
        else:
            _send_state(live, assignment=assignment, waited=time.monotonic() - live.assigned_at)
            self._outputs.watch(live.id, live.supervisor_pid, assignment)

    def _set_connection(self, live: _LiveAllocation, connection: SupervisorConnection | None) -> None:
        live.connection = connection
        if connection:
            connection.on_notify = lambda: self._refresh(live)

    def _refresh(self, live: _LiveAllocation) -> None:
        """Reads the allocation's record, and reports its progress or begins to handle its end."""
        if live.is_ending:
            return
        record = live.record = self._folder.read(live.id) or live.record
        if record and live.connection:
            live.connection.pid = record.pid or live.connection.pid
        if record and record.observation.phase == Phase.ENDED:
            live.is_ending, end = True, record.observation
            if self.disks.may_explain(end, lambda: self._log_tail(live.id)):
                background.start(self._end_on_full_disk(live, end))
            else:
                self._save_and_end(live, end)
        elif not live.connection or live.connection.closed:
            live.is_ending = True
            background.start(self._handle_dead_supervisor(live))
        elif record:
            live.observer(record.observation, self._log_file(live.id).size())

    async def _end_on_full_disk(self, live: _LiveAllocation, end: Observation) -> None:
        self._save_and_end(live, await self.disks.explain(end))

    def _log_tail(self, allocation: int) -> str:
        file = self._log_file(allocation)
        return file.read(max(0, file.size() - LOG_TAIL_BYTES), LOG_TAIL_BYTES).decode(errors="replace")

    def _save_and_end(self, live: _LiveAllocation, end: Observation) -> None:
        """Saves the allocation's output to the server, and then reports its end."""
        if end.started_at:
            self._unsynced.add(live.id)
            if not self._syncing or self._syncing.done():
                self._syncing = background.start(self._sync_results())
        self._outputs.finish(end, live.record, lambda saved: self._end(live, saved))

    async def _sync_results(self) -> None:
        """Syncs to disk each result that the server lacks, so that a finished job is not rerun after a power cut."""
        while earlier := set(self._unsynced):
            await asyncio.sleep(SYNC_DELAY)
            due, self._unsynced = earlier & self._unsynced, self._unsynced - earlier
            if files := [*map(self._folder.log, due), *map(self._folder.state, due)]:
                await background.in_thread(sync, files)

    async def _handle_dead_supervisor(self, live: _LiveAllocation) -> None:
        """Kills the job's remaining processes, and reports the script's recorded result, or VANISHED if none."""
        await background.in_thread(processes.kill_marked, [home.process_marker(self._settings.jobs, live.id)])
        await background.in_thread(self._sweep_containers)
        job_links.sweep(self._settings.jobs, self._supervised())
        cgroups.sweep(self._settings.cgroups, self._settings.tag)
        last = live.record.observation if live.record else Observation(live.id, Phase.RUNNING)
        if last.phase == Phase.ASSIGNED:
            self._end_unstarted(live, Cause.LAUNCH_FAILED, "its supervisor ended before the job began")
            return
        in_setup, detail = last.phase < Phase.RUNNING, "its supervisor was killed, or the machine restarted"
        end = Observation(live.id, Phase.ENDED, last.started_at, time.time(), Cause.VANISHED, in_setup, detail=detail)
        self._save_and_end(live, (live.record and live.record.result) or end)

    def _sweep_containers(self) -> None:
        images.remove_leftovers(self._settings.jobs, self._settings.tag, self._supervised)

    def _supervised(self) -> list[int]:
        return [live.id for live in list(self._live.values()) if live.connection and not live.connection.closed]

    def _end_unstarted(self, live: _LiveAllocation, cause: Cause, detail: str) -> None:
        if cause in (Cause.LAUNCH_FAILED, Cause.NO_ROOM):
            log.warning("Allocation %s: %s", live.id, detail)
        self._end(live, Observation(live.id, Phase.ENDED, None, time.time(), cause, True, detail=detail[:MAX_DETAIL]))

    def _end(self, live: _LiveAllocation, observation: Observation) -> None:
        del self._live[live.id]
        self._turns.ended(live.id, observation.ended_at or time.time())
        self._outputs.unwatch(live.id)
        if not self._live:
            self.busy.clear()
        if live.connection:
            self._supervisors.release(live.connection)
        if live.digests:
            self._uploads.release(live.digests)
        live.observer(observation, self._log_file(live.id).size())

    async def _remove_forgotten(self) -> None:
        while self._forgotten:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._removal_due.wait(), 0 if self._turns.waiting else REMOVAL_DELAY)
            self._removal_due.clear()
            batch, self._forgotten = self._forgotten, []
            paths = [path for allocation in batch for path in self._paths_to_remove(allocation)]
            await background.in_thread(remove, paths)
            self._turns.removed(batch)

    def _paths_to_remove(self, allocation: int) -> list[str]:
        """Lists an allocation's files. Its record is last, so that a new agent can finish an interrupted removal."""
        return [
            *home.folders_of(self._settings.jobs, allocation),
            secrets_folder(self._settings.tag, allocation),
            self._log_file(allocation).overflow_path,
            self._folder.log(allocation),
            self._folder.state(allocation),
        ]


def _send_state(live: _LiveAllocation, **extra_fields: Any) -> None:
    if live.connection:
        live.connection.send({"id": live.id, "want": live.want, "hosts": live.hosts, **extra_fields})
