"""When the worker has no memory left, stops the job that is furthest over its request."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

from skyweb.agent.system import background, processes
from skyweb.agent.system.folder import Record
from skyweb.protocol import Cause
from skyweb.sizes import size_text

log = logging.getLogger(__name__)

GIB = 1 << 30
# Bytes a second. Memory is checked again before a job growing this fast could use up what is free.
MAX_GROWTH_RATE = 4 * GIB
MIN_INTERVAL, MAX_INTERVAL = 0.2, 5
# The fraction of the worker's memory to keep free, and the most bytes that this may be, so that this watchdog acts
# before the kernel's OOM killer.
MARGIN, MAX_MARGIN = 0.03, 512 << 20


async def watch(
    memory: float,
    busy: asyncio.Event,
    supervised: Callable[[], list[Record]],
    kill: Callable[[int, Cause, str], None],
) -> None:
    """Kills a job whenever the worker runs out of memory. `memory` is the worker's size, in GiB."""
    headroom = memory * GIB
    while await busy.wait():
        await asyncio.sleep(min(max(headroom / MAX_GROWTH_RATE, MIN_INTERVAL), MAX_INTERVAL))
        records = [record for record in supervised() if record.memory_request is not None]
        headroom, victim = await background.in_thread(_check, memory * GIB, records)
        if victim:
            log.warning("Stopping allocation %s, which is out of memory: %s.", *victim)
            kill(victim[0], Cause.OUT_OF_MEMORY, victim[1])


def _check(size: float, records: list[Record]) -> tuple[float, tuple[int, str] | None]:
    """Returns the worker's free memory in bytes and, if a job must be stopped, its allocation id and the reason."""
    margin = min(size * MARGIN, MAX_MARGIN)
    on_machine = _available() - margin
    # The worker's configured size is enforced only while some job has requested memory. Otherwise only the machine's
    # free memory counts.
    has_requests = any(record.memory_request for record in records)
    if on_machine >= 0 and not has_requests:
        return min(on_machine, size), None
    all_processes = processes.snapshot()
    trees = [processes.descendants(all_processes, [record.pid]) for record in records]

    def headroom(used: list[int]) -> float:
        return min(on_machine, size - margin - sum(used)) if has_requests else on_machine

    # Try resident sizes first. They are cheap but too high, since they include mapped files and repeat shared pages.
    if (left := headroom([sum(process.resident_bytes for process in tree) for tree in trees])) >= 0:
        return left, None
    used = [sum(map(processes.unreclaimable_bytes, tree)) for tree in trees]
    if (left := headroom(used)) >= 0 or not records:
        return left, None
    use, record = max(zip(used, records, strict=True), key=lambda pair: pair[0] - (pair[1].memory_request or 0) * GIB)
    if use - (record.memory_request or 0) * GIB < margin:  # Stopping the job would not help.
        return left, None
    requested = f"{record.memory_request:g} GiB" if record.memory_request else "none"
    reason = "the worker had none left, and this job was furthest over its request"
    return left, (record.observation.id, f"{reason}: it used {size_text(use)} and asked for {requested}")


def _available() -> float:
    with contextlib.suppress(OSError):
        if kib := re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text()):
            return int(kib[1]) << 10
    return float("inf")
