"""Places a trace's arrivals in order, with the scheduler's own code: `python -m benchmarks.packing NODES ARRIVALS`.

NODES has the columns sn, cpu_milli, memory_mib, gpu and model. ARRIVALS has name, cpu_milli, memory_mib, num_gpu,
gpu_milli and gpu_spec. No task ever ends. Each task that fits is printed as TASK,NODE,GPU|GPU.
"""

import argparse
import csv
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jobs.planner.packing import MIX_SAMPLE_SIZE, RoomIndex
from jobs.planner.placement import Placement, place
from jobs.planner.request import Part, Request
from pools.capacity import Need, Room
from skyweb.protocol import Gpu
from skyweb.spec.values import Accelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=Path)
    parser.add_argument("arrivals", type=Path)
    parser.add_argument("--best-fit", action="store_true", help="Ignore the job mix, for comparison.")
    options = parser.parse_args()
    nodes, tasks = _read(options.nodes), _read(options.arrivals)
    began = time.process_time()
    rooms = [_room(number, node) for number, node in enumerate(nodes)]
    placed = 0
    for task, found in zip(tasks, pack(rooms, map(_needs, tasks), not options.best_fit), strict=True):
        if found:
            placed += 1
            print(task["name"], nodes[found.room.worker_id]["sn"], "|".join(map(str, found.share.gpus)), sep=",")
    rate = placed / max(time.process_time() - began, 1e-9)
    print(f"Placed {placed} of {len(tasks)}: {rate:.0f} a second of CPU time.", file=sys.stderr)


def pack(rooms: Sequence[Room], arrivals: Iterable[tuple[Need, ...]], learn: bool = True) -> Iterator[Placement | None]:
    """Yields each arrival's placement. The scheduler reads the mix in each pass; here, whenever arrivals quadruple."""
    room_index, seen, next_pass = RoomIndex(rooms), list[tuple[Need, ...]](), 1
    for needs in arrivals:
        if learn and len(seen) >= next_pass:
            room_index, next_pass = RoomIndex(rooms, Counter(seen[-MIX_SAMPLE_SIZE:]).copy), 4 * len(seen)
        seen.append(needs)
        placements = place(Request((Part(needs),)), room_index, {})
        yield placements[0][0] if placements else None


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def _room(number: int, node: dict[str, str]) -> Room:
    gpus = [Gpu(index, node["model"]) for index in range(int(node["gpu"]))]
    return Room(number, int(node["cpu_milli"]) / 1000, int(node["memory_mib"]) / 1024, gpus)


def _needs(task: dict[str, str]) -> tuple[Need, ...]:
    cpus, memory = int(task["cpu_milli"]) / 1000, int(task["memory_mib"]) / 1024
    gpus, models = int(task["num_gpu"]) * int(task["gpu_milli"]) / 1000, set(task.get("gpu_spec", "").split("|"))
    return tuple(Need(cpus, memory, Accelerator(model, gpus) if gpus else None) for model in sorted(models))


if __name__ == "__main__":
    main()
