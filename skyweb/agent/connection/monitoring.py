"""Samples what running jobs use, and checks the worker's health."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable

from skyweb.agent.supervision.runner import ProcessRunner
from skyweb.agent.system import background, machine, processes
from skyweb.agent.system.folder import MAX_DETAIL, Record
from skyweb.protocol import Assignment, Cause, GpuReading, HealthCheck, Observation, Phase, Sample, Want

SAMPLE_INTERVAL = 5
HEALTH_TIME_LIMIT = 60
HEALTH_LOG_LIMIT = 1 << 20
HEALTH_RECHECK_GAP = 10  # The fewest seconds between two runs of the health script that failed jobs cause.


async def sample_periodically(runner: ProcessRunner, deliver: Callable[[list[Sample]], None]) -> None:
    sampler = Sampler()
    while await runner.busy.wait():
        await asyncio.sleep(SAMPLE_INTERVAL)
        if records := runner.running():
            deliver(await background.in_thread(sampler.measure, records))


class Sampler:
    def __init__(self) -> None:
        # By allocation: the Unix time of its last sample, and the CPU seconds counted by then.
        self._previous: dict[int, tuple[float, float]] = {}

    def measure(self, records: list[Record]) -> list[Sample]:
        all_processes, now = processes.snapshot(), time.time()
        reaped: dict[int, float] = defaultdict(float)  # By process group. A supervisor's has its sandbox's init too.
        for process in all_processes:
            reaped[process.group] += process.reaped_seconds
        any_gpus = any(record.gpus for record in records)
        rows = machine.query_gpus("utilization.gpu", "memory.used") if any_gpus else []
        gpus = [GpuReading(int(index), machine.number(use), machine.gib(size)) for index, use, size in rows]
        samples, previous, self._previous = [], self._previous, {}
        for record in records:
            allocation, tree = record.observation.id, processes.supervised_by(all_processes, record.pid)
            seconds = sum(process.own_seconds + process.reaped_seconds for process in tree)
            # A supervisor's CPU time for reaped children includes its earlier jobs, so only the increase since the last
            # sample is charged to this job.
            total = seconds + reaped[record.pid]
            since, before = previous.get(allocation, (record.observation.started_at or now, total - seconds))
            self._previous[allocation] = now, total
            job_gpus = [gpu for gpu in gpus if gpu.index in record.gpus]
            uses = [gpu.use for gpu in job_gpus if gpu.use is not None]
            sizes = [gpu.memory for gpu in job_gpus if gpu.memory is not None]
            samples.append(
                Sample(
                    allocation,
                    now,
                    cpus=round(max(0, total - before) / max(now - since, 0.1), 3),
                    memory=round(sum(process.resident_bytes for process in tree) / 2**30, 4),
                    gpu_use=sum(uses) / len(uses) if uses else None,
                    gpu_memory=sum(sizes) if sizes else None,
                    gpus=job_gpus,
                )
            )
        return samples


class HealthMonitor:
    """Tells `deliver` why the worker is unhealthy (a full disk or a failed health script), or "" if it is healthy.

    The health script runs like any allocation, under a negative id that is never reported to the server.
    """

    def __init__(self, runner: ProcessRunner, gpus: list[int], deliver: Callable[[str], None]) -> None:
        self._runner, self._gpus, self._deliver = runner, gpus, deliver
        self._check: HealthCheck | None = None
        self._task: asyncio.Task[None] | None = None
        self._script_problem = ""
        self._job_failed = asyncio.Event()
        runner.disks.on_change = lambda: self._publish(self._script_problem)

    def set_check(self, check: HealthCheck | None) -> None:
        if not check:
            self._publish("")  # Clear any failure that was reported for a health script that has since been removed.
        if check == self._check:
            return
        if self._task:
            self._task.cancel()
        self._check, self._task = check, background.start(self._run_periodically(check)) if check else None

    def check_soon(self) -> None:
        """Call it when a job has failed, which may be the first sign that the worker is broken."""
        self._job_failed.set()

    def _publish(self, script_problem: str) -> None:
        self._script_problem = script_problem
        self._deliver(self._runner.disks.problem or script_problem)

    async def _run_periodically(self, check: HealthCheck) -> None:
        not_before = 0.0
        while True:
            self._job_failed.clear()
            self._publish(await self._run(check))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wait_for_failure(not_before), max(check.interval, 0.1))
                not_before = time.monotonic() + HEALTH_RECHECK_GAP

    async def _wait_for_failure(self, not_before: float) -> None:
        await self._job_failed.wait()
        await asyncio.sleep(not_before - time.monotonic())

    async def _run(self, check: HealthCheck) -> str:
        """Runs the script once, and returns why it failed, or "" if it passed."""
        allocation = -time.time_ns()
        result: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def observe(observation: Observation, log_size: int) -> None:
            if observation.phase == Phase.ENDED:
                tail = self._runner.read_log(allocation, max(0, log_size - MAX_DETAIL), MAX_DETAIL)
                self._runner.forget(allocation)
                if not result.done():
                    result.set_result(_describe_failure(observation, tail.decode(errors="replace").strip()))

        assignment = Assignment(allocation, run=check.script, home="worker", gpus=self._gpus, stop_grace=2)
        assignment.time_limit, assignment.log_limit = HEALTH_TIME_LIMIT, HEALTH_LOG_LIMIT
        # It is the pool's own script, so like the setup it runs in the pool's home, and not in a layer over it.
        assignment.prepares_home, assignment.shared_paths = True, check.shared_paths
        self._runner.start(assignment, Want.RUN, {}, observe)
        try:
            return await result
        except asyncio.CancelledError:
            self._runner.update_want(allocation, Want.STOP, {})
            raise


def _describe_failure(observation: Observation, output: str) -> str:
    if observation.cause == Cause.TIME_LIMIT:
        problem = f"the health script ran for more than {HEALTH_TIME_LIMIT} s"
    elif observation.cause != Cause.EXITED:
        problem = f"the health script could not run: {observation.detail}"
    elif observation.exit_code:
        problem = f"the health script exited with code {observation.exit_code}"
    else:
        return ""
    return f"{problem}: {output}" if output else problem
