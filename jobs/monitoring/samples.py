"""An allocation's use of CPU, memory and GPUs over time, in a file beside its log that never grows past 24 kB."""

import math
import os
import struct
from collections.abc import Iterable
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from jobs.logs import files as log_files
from skyweb.protocol import Sample

RECORD = struct.Struct("!dffff")
MOST_POINTS = 1000
SUFFIX = ".samples"


class Point(NamedTuple):
    """NaN is no reading."""

    at: float
    cpus: float
    memory: float
    gpu_use: float
    gpu_memory: float


def append(samples: Iterable[Sample]) -> None:
    for sample in samples:
        if not 0 < sample.at < 1e11:
            continue
        readings = (sample.cpus, sample.memory, sample.gpu_use, sample.gpu_memory)
        record = RECORD.pack(sample.at, *[one if one is not None and 0 <= one < 1e9 else math.nan for one in readings])
        file = log_files.open_to_write(sample.id, SUFFIX)
        try:
            count = os.lseek(file, 0, os.SEEK_END) // RECORD.size  # A full disk may have cut the last record short.
            os.pwrite(file, record, count * RECORD.size)
        finally:
            os.close(file)
        if count + 1 >= MOST_POINTS:
            draft = log_files.path_of(sample.id, ".thinned")
            draft.write_bytes(b"".join(RECORD.pack(*point) for point in thinned(read(sample.id), MOST_POINTS // 2)))
            draft.replace(log_files.path_of(sample.id, SUFFIX))


def read(allocation_id: int) -> list[Point]:
    try:
        data = log_files.path_of(allocation_id, SUFFIX).read_bytes()
    except FileNotFoundError:
        return []
    return sorted(Point(*values) for values in RECORD.iter_unpack(data[: len(data) - len(data) % RECORD.size]))


def thinned(points: list[Point], most: int) -> list[Point]:
    """The means of at most that many equal stretches of time."""
    if len(points) <= most:
        return points
    width = (points[-1].at - points[0].at) / (most - 1) or 1
    stretches = groupby(points, key=lambda point: (point.at - points[0].at) // width)
    return [Point(*map(_mean, zip(*stretch, strict=True))) for _, stretch in stretches]


def _mean(readings: Iterable[float]) -> float:
    return fmean([reading for reading in readings if not math.isnan(reading)] or [math.nan])
