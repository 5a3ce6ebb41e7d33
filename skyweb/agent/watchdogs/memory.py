"""When the worker has no memory left, stops the job that is furthest over its request."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

from skyweb.agent.system import background, processes
from skyweb.agent.system.folder import Record
from skyweb.agent.system.space import size_text
from skyweb.protocol import Cause

log = logging.getLogger(__name__)

GIB = 1 << 30
FASTEST_GROWTH = 4 * GIB  # A second. The next look comes before a job this fast could use up what is left.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.2, 5
MARGIN, MAX_MARGIN = 0.03, 512 << 20  # Kept free, so that the kernel does not choose first.


async def watch(
    memory: float,
    busy: asyncio.Event,
    supervised: Callable[[], list[Record]],
    kill: Callable[[int, Cause, str], None],
) -> None:
    """`memory` is the worker's, in GiB."""
    room = memory * GIB
    while await busy.wait():
        await asyncio.sleep(min(max(room / FASTEST_GROWTH, SHORTEST_PAUSE), LONGEST_PAUSE))
        records = [record for record in supervised() if record.memory_request is not None]
        room, victim = await background.in_thread(_look, memory * GIB, records)
        if victim:
            log.warning("Allocation %s is stopped: %s.", *victim)
            kill(victim[0], Cause.OUT_OF_MEMORY, victim[1])


def _look(size: float, records: list[Record]) -> tuple[float, tuple[int, str] | None]:
    """Returns the bytes that are left, and whom to stop, with the reason."""
    margin = min(size * MARGIN, MAX_MARGIN)
    on_machine = _available() - margin
    # The worker's own size binds only while some job has been promised a part of it.
    is_promised = any(record.memory_request for record in records)
    if on_machine >= 0 and not is_promised:
        return min(on_machine, size), None
    everything = processes.snapshot()
    trees = [processes.descendants(everything, [record.pid]) for record in records]

    def room(used: list[int]) -> float:
        return min(on_machine, size - margin - sum(used)) if is_promised else on_machine

    # Resident sizes are cheap, but count files, and shared pages once for each process.
    if (left := room([sum(process.resident_bytes for process in tree) for tree in trees])) >= 0:
        return left, None
    used = [sum(map(processes.unreclaimable_bytes, tree)) for tree in trees]
    if (left := room(used)) >= 0 or not records:
        return left, None
    use, record = max(zip(used, records, strict=True), key=lambda pair: pair[0] - (pair[1].memory_request or 0) * GIB)
    if use - (record.memory_request or 0) * GIB < margin:  # Stopping it would not help.
        return left, None
    asked = f"{record.memory_request:g} GiB" if record.memory_request else "none"
    why = f"the worker had no more, and this job was furthest over its request: it used {size_text(use)} and asked for"
    return left, (record.observation.id, f"{why} {asked}")


def _available() -> float:
    with contextlib.suppress(OSError):
        if kib := re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text()):
            return int(kib[1]) << 10
    return float("inf")
