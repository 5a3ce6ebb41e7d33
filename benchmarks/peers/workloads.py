"""The workloads. There is one worker, with 8 slots unless another number is given. Figures are medians of the rounds.

true     An array of jobs that run `true`, each with a log file, from sending it until the last has ended. A small array
         goes first. Every array here must end in success, with one log for each job.
latency  From sending one job until it reads the clock: seven jobs a round, each after a random pause of up to a second.
busy     One array of 1 s jobs on 64 slots: their seconds, divided by the slots' seconds from sending it until the last
         has ended. 1,000 jobs take 16 turns, so 97.7% is the most.
far      The same, with every byte between server and worker held back for 25 ms each way.
idle     The time from a stop to ready, on the state that an earlier start left. Then, with no job run, CPU time over
         15 s and the sum of Pss, of all the system's processes, once they have used under a fifth of a core for 3 s.
array    Sending an array of long jobs until it is acknowledged; and, once its first jobs run, cancelling it.
list     With every slot taken and separately submitted jobs waiting, the whole list command. `squeue` always prints
         them all; the others print 50 unless asked for all, which is timed once.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.peers.base import SLOTS, System, command_of
from tests.support.harness import eventually

LONG_JOB = "sleep 3000"
MANY_SLOTS = 64
ROUND_TRIP = 0.05


class Row(NamedTuple):
    label: str
    unit: str
    beside: str = ""  # The peer whose figure the ratio divides by.
    beside_row: "Row | None" = None  # Where that figure is, if not in this row.

    def show(self, value: float) -> str:
        value *= {"ms": 1000, "%": 100}.get(self.unit, 1)
        digits = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3
        return f"{value:,.{digits}f} {self.unit}".replace(" %", "%")


Figures = Iterator[tuple[Row, float]]


def trivial_jobs(kind: type[System], size: float, rounds: int) -> Figures:
    count = round(1000 * size)
    with kind() as system:
        run(system, "true", SLOTS)
        seconds = [run(system, "true", count).seconds for _ in range(1 if kind.slow else rounds)]
        yield Row(f"{count:,} jobs of `true`", "s", "hyperqueue"), median(seconds)
        yield from memory_after("those jobs", system)


def latency(kind: type[System], size: float, rounds: int) -> Figures:
    delays = []
    with kind() as system:
        run(system, "true", 1)
        for _ in range(7 * rounds):
            time.sleep(random.random())  # Slurm starts jobs on a timer of one second.
            ran = run(system, "date +%s.%N", 1)
            delays.append(float(ran.logs[0]) - ran.sent)
    yield Row("Submit to first instruction", "ms", "hyperqueue"), median(delays)


def busy(kind: type[System], size: float, rounds: int, round_trip: float = 0) -> Figures:
    count = round(1000 * size)
    with kind(MANY_SLOTS, round_trip) as system:
        run(system, "true", 1)
        ran = run(system, "sleep 1; echo slept", count)
    assert set(ran.logs) == {"slept\n"}
    where = f", {round_trip * 1000:.0f} ms to the worker and back" if round_trip else ""
    row = Row(f"Slots busy, {count:,} jobs of 1 s on {MANY_SLOTS}{where}", "%", "hyperqueue")
    yield row, count / MANY_SLOTS / ran.seconds


def far(kind: type[System], size: float, rounds: int) -> Figures:
    return busy(kind, size, rounds, ROUND_TRIP)


def idle(kind: type[System], size: float, rounds: int) -> Figures:
    with kind() as system:
        starts = []
        for _ in range(1 if kind.slow else rounds):
            system.stop()
            starts.append(timed(system.start))
        yield Row("Second start to ready", "s", "skypilot"), median(starts)
        system.settle()
        until_idle(system)
        yield Row("Idle CPU, of one core", "%", "skypilot"), cpu_share(system, 15)
        pids = [process.pid for process in system.processes()]
        yield Row("Idle memory", "MiB", "skypilot"), memory(pids)
        if agent := [pid for pid in pids if "skyweb.agent" in command_of(pid)]:
            yield Row("Idle memory of the agent and its fork server", "MiB"), memory(agent)


def large_array(kind: type[System], size: float, rounds: int) -> Figures:
    count, submits, cancels = round(10_000 * size), [], []
    with kind() as system:
        run(system, "true", 1)
        for _ in range(rounds):
            array = system.submit(LONG_JOB, count)
            submits.append(array.acknowledged - array.sent)
            if hasattr(system, "cancel"):
                system.until_full(array)
                began = time.time()
                cancels.append((timed(system.cancel, array), system.wait(array, "CANCELLED") - began))
            else:
                system.stop()
                system.start()
        yield from memory_after("an array is submitted and cancelled", system)
    submitting = Row(f"Submit an array of {count:,}", "s", "hyperqueue")
    yield submitting, median(submits)
    for until, seconds in zip(("acknowledged", "all have ended"), zip(*cancels, strict=True), strict=False):
        yield Row(f"Cancel it, until {until}", "s", "hyperqueue", submitting), median(seconds)


def long_list(kind: type[System], size: float, rounds: int) -> Figures:
    count = round(10_000 * size)
    with kind() as system:
        system.queue_up(LONG_JOB, count)
        assert "waiting" in system.listing(everything=False)
        until_idle(system)
        seconds = [timed(system.listing, everything=False) for _ in range(rounds)]
        yield Row(f"The list command, {count:,} waiting", "s", "slurm"), median(seconds)
        began = time.perf_counter()
        listed = system.listing(everything=True)
        seconds = time.perf_counter() - began
        assert listed.count("waiting") == count, listed[:2000]
        yield Row("The same, printing every job", "s", "slurm"), seconds
        yield from memory_after("that", system)


def memory_after(work: str, system: System) -> Figures:
    if hasattr(system, "processes"):  # xargs leaves no process to measure.
        yield Row(f"Memory after {work}", "MiB", "skypilot"), memory([process.pid for process in system.processes()])


# Each workload's function, and the peers that can run it.
WORKLOADS = {
    "true": (trivial_jobs, {"xargs", "hyperqueue", "slurm"}),
    "latency": (latency, {"xargs", "hyperqueue", "slurm"}),
    "busy": (busy, {"xargs", "hyperqueue", "slurm"}),
    "far": (far, set()),
    "idle": (idle, {"hyperqueue", "slurm", "skypilot"}),
    "array": (large_array, {"hyperqueue", "slurm"}),
    "list": (long_list, {"slurm", "skypilot"}),
}


class Ran(NamedTuple):
    sent: float
    seconds: float
    logs: list[str]


def run(system: System, script: str, count: int) -> Ran:
    before = system.logs()
    array = system.submit(script, count)
    ended = system.wait(array)
    logs = [log.read_text() for log in system.logs() - before]
    assert len(logs) == count, f"{len(logs)} logs of {count} jobs"
    return Ran(array.sent, ended - array.sent, logs)


def timed(function: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def until_idle(system: System) -> None:
    eventually(lambda: cpu_share(system, 3) < 0.2, within=180)


def cpu_share(system: System, seconds: float) -> float:
    def used() -> float:
        return sum(process.own_seconds + process.reaped_seconds for process in system.processes())

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def memory(pids: list[int]) -> float:
    total = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended meanwhile.
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0])
    return total / 1024
