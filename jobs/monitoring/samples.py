"""Stores an allocation's samples of CPU, memory and GPU use in a file beside its log.

When the file holds MAX_POINTS samples, they are averaged down to half as many, so it never exceeds 24 kB.
"""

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
MAX_POINTS = 1000
SUFFIX = ".samples"


class Point(NamedTuple):
    """One stored sample. NaN means that there was no reading."""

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
        if count + 1 >= MAX_POINTS:
            draft = log_files.path_of(sample.id, ".thinned")
            draft.write_bytes(b"".join(RECORD.pack(*point) for point in downsample(read(sample.id), MAX_POINTS // 2)))
            draft.replace(log_files.path_of(sample.id, SUFFIX))


def read(allocation_id: int) -> list[Point]:
    try:
        data = log_files.path_of(allocation_id, SUFFIX).read_bytes()
    except FileNotFoundError:
        return []
    return sorted(Point(*values) for values in RECORD.iter_unpack(data[: len(data) - len(data) % RECORD.size]))


def downsample(points: list[Point], max_points: int) -> list[Point]:
    """Splits the points' time span into at most `max_points` equal intervals, and returns each interval's mean."""
    if len(points) <= max_points:
        return points
    width = (points[-1].at - points[0].at) / (max_points - 1) or 1
    buckets = groupby(points, key=lambda point: (point.at - points[0].at) // width)
    return [Point(*map(_mean, zip(*bucket, strict=True))) for _, bucket in buckets]


def _mean(readings: Iterable[float]) -> float:
    return fmean([reading for reading in readings if not math.isnan(reading)] or [math.nan])
