"""Measures running jobs, and checks the worker's health."""

import asyncio
import time
from collections.abc import Callable

from skyweb.agent.supervision.runner import ProcessRunner
from skyweb.agent.system import background, machine, processes
from skyweb.agent.system.folder import MAX_DETAIL, Record
from skyweb.protocol import Assignment, Cause, GpuReading, HealthCheck, Observation, Phase, Sample, Want

SAMPLE_INTERVAL = 5
HEALTH_TIME_LIMIT = 60
HEALTH_LOG_LIMIT = 1 << 20


async def sample(runner: ProcessRunner, deliver: Callable[[list[Sample]], None]) -> None:
    meter = Meter()
    while await runner.busy.wait():
        await asyncio.sleep(SAMPLE_INTERVAL)
        if records := runner.running():
            deliver(await background.in_thread(meter.measure, records))


class Meter:
    def __init__(self) -> None:
        self._previous: dict[int, tuple[float, float]] = {}  # The time, and the CPU seconds used by then.

    def measure(self, records: list[Record]) -> list[Sample]:
        everything, now = processes.snapshot(), time.time()
        reaped = {process.pid: process.reaped_seconds for process in everything}
        any_gpus = any(record.gpus for record in records)
        rows = machine.query_gpus("utilization.gpu", "memory.used") if any_gpus else []
        gpus = [GpuReading(int(index), machine.number(use), machine.gib(size)) for index, use, size in rows]
        samples, previous, self._previous = [], self._previous, {}
        for record in records:
            allocation, tree = record.observation.id, processes.descendants(everything, [record.pid])
            seconds = sum(process.own_seconds + process.reaped_seconds for process in tree)
            # What the supervisor has reaped includes earlier jobs, so only its growth counts.
            total = seconds + reaped.get(record.pid, 0)
            since, before = previous.get(allocation, (record.observation.started_at or now, total - seconds))
            self._previous[allocation] = now, total
            own = [gpu for gpu in gpus if gpu.index in record.gpus]
            uses = [gpu.use for gpu in own if gpu.use is not None]
            sizes = [gpu.memory for gpu in own if gpu.memory is not None]
            samples.append(
                Sample(
                    allocation,
                    now,
                    cpus=round(max(0, total - before) / max(now - since, 0.1), 3),
                    memory=round(sum(process.resident_bytes for process in tree) / 2**30, 4),
                    gpu_use=sum(uses) / len(uses) if uses else None,
                    gpu_memory=sum(sizes) if sizes else None,
                    gpus=own,
                )
            )
        return samples


class Health:
    """Says why the worker should get no job: a full disk, or the pool's script.

    That runs like any job, under a negative id that the server never hears of.
    """

    def __init__(self, runner: ProcessRunner, gpus: list[int], deliver: Callable[[str], None]) -> None:
        self._runner, self._gpus, self._deliver = runner, gpus, deliver
        self._check: HealthCheck | None = None
        self._task: asyncio.Task[None] | None = None
        self._verdict = ""  # The script's.
        runner.disks.on_change = lambda: self._conclude(self._verdict)

    def follow(self, check: HealthCheck | None) -> None:
        if not check:
            self._conclude("")  # Clears a failure of a script that has since been removed, even across a restart.
        if check == self._check:
            return
        if self._task:
            self._task.cancel()
        self._check, self._task = check, background.start(self._repeat(check)) if check else None

    def _conclude(self, verdict: str) -> None:
        self._verdict = verdict
        self._deliver(self._runner.disks.problem or verdict)

    async def _repeat(self, check: HealthCheck) -> None:
        while True:
            self._conclude(await self._run(check.script))
            await asyncio.sleep(max(check.interval, 0.1))

    async def _run(self, script: str) -> str:
        allocation = -time.time_ns()
        verdict: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def observe(observation: Observation, log_size: int) -> None:
            if observation.phase == Phase.ENDED:
                tail = self._runner.read_log(allocation, max(0, log_size - MAX_DETAIL), MAX_DETAIL)
                self._runner.forget(allocation)
                if not verdict.done():
                    verdict.set_result(_explain(observation, tail.decode(errors="replace").strip()))

        assignment = Assignment(allocation, run=script, home="worker", gpus=self._gpus, stop_grace=2)
        assignment.time_limit, assignment.log_limit = HEALTH_TIME_LIMIT, HEALTH_LOG_LIMIT
        self._runner.start(assignment, Want.RUN, {}, observe)
        try:
            return await verdict
        except asyncio.CancelledError:
            self._runner.steer(allocation, Want.STOP, {})
            raise


def _explain(observation: Observation, output: str) -> str:
    if observation.cause == Cause.TIME_LIMIT:
        problem = f"the health script ran for more than {HEALTH_TIME_LIMIT} s"
    elif observation.cause != Cause.EXITED:
        problem = f"the health script could not run: {observation.detail}"
    elif observation.exit_code:
        problem = f"the health script exited with code {observation.exit_code}"
    else:
        return ""
    return f"{problem}: {output}" if output else problem
