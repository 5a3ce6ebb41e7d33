"""Measures each job's use of a disk, and finds the job whose growth explains a fall in free space."""

import contextlib
import os
import stat
import subprocess
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from skyweb.agent.runtime.home import folders_of
from skyweb.agent.sandbox.layout import POOL_FOLDERS
from skyweb.agent.system import processes
from skyweb.agent.system.folder import Folder, Record
from skyweb.agent.system.settings import JOB_FOLDER, WorkerSettings
from skyweb.agent.system.space import Space, walk
from skyweb.protocol import Phase


@dataclass
class Usage:
    """The use of one disk at one moment, in bytes. Jobs that have ended count until their files are removed."""

    free: int
    shared: int = 0  # In the users' caches.
    own: dict[int, int] = field(default_factory=dict)  # By allocation: its folder, its log, and files open for writing.
    written: dict[int, int] = field(default_factory=dict)  # By allocation: all bytes written, to any file or pipe.


def measure(folder: Folder, settings: WorkerSettings, path: str) -> Usage:
    device, file_cost, all_processes = os.stat(path).st_dev, Space.of(path).file_cost, processes.snapshot()

    def sizes(files: Iterator[os.stat_result], overlays: Collection[int] = ()) -> dict[int, int]:
        found = (file for file in files if file.st_dev == device or file.st_dev in overlays)
        return {file.st_ino: max(file.st_blocks * 512, file_cost) for file in found}

    def sizes_under(*tops: str) -> dict[int, int]:
        return sizes(file for top in tops for _, file in walk(top, device))

    shared = sizes_under(f"{settings.jobs}/caches")
    usage = Usage(0, sum(shared.values()))
    for record in _records(folder):
        allocation, tree = record.observation.id, _processes_of(record, all_processes)
        own = sizes_under(*folders_of(settings.jobs, allocation), folder.log(allocation))
        overlays = _overlay_devices(tree) if os.stat(settings.jobs).st_dev == device else ()
        open_files = sizes((file for pid in tree for file in processes.files_written_by(pid)), overlays)
        others = open_files | sizes_under(*_pool_folders(settings, record))
        elsewhere = sum(size for inode, size in others.items() if inode not in own and inode not in shared)
        usage.written[allocation] = _written(record, tree)
        # A large file may only have been opened, or be another setup's, so count no more than the job has written.
        usage.own[allocation] = sum(own.values()) + min(elsewhere, usage.written[allocation])
    usage.free = Space.of(path).free
    return usage


def written_by_each(folder: Folder) -> dict[int, int]:
    """Returns the bytes that each allocation has written."""
    all_processes = processes.snapshot()
    return {
        record.observation.id: _written(record, _processes_of(record, all_processes)) for record in _records(folder)
    }


def find_culprit(before: Usage, now: Usage) -> tuple[int, int] | None:
    """Returns the allocation that grew the most between two measurements, and its total use in bytes.

    Returns None if its growth is less than half of the fall in free space.
    """
    growth = {job: size - before.own.get(job, 0) for job, size in now.own.items()}
    totals, shared = dict(now.own), now.shared - before.shared
    # Growth of the caches is charged to a job only if no other job has written enough to explain half of it.
    unexplained = {job: now.written[job] - before.written.get(job, 0) - max(0, growth[job]) for job in growth}
    writers = [job for job, size in unexplained.items() if size >= shared / 2]
    if shared > 0 and len(writers) == 1:
        growth[writers[0]] += shared
        totals[writers[0]] += shared
    job = max(growth, key=growth.__getitem__, default=None)
    return (job, totals[job]) if job is not None and growth[job] >= (before.free - now.free) / 2 else None


def remove_shared_files(settings: WorkerSettings, record: Record | None, made_after: float, larger_than: int) -> None:
    """Removes large new files from the folders that outlive an allocation, with the job user's rights.

    A file is kept if the file system does not record when it was created.
    """

    def as_job_user(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True, **settings.user.popen_arguments()).stdout

    device = os.stat(settings.jobs).st_dev
    for top in (f"{settings.jobs}/caches", *_pool_folders(settings, record)):
        for path, file in walk(top, device):
            if stat.S_ISREG(file.st_mode) and file.st_blocks * 512 > larger_than:
                with contextlib.suppress(ValueError):
                    if float(as_job_user("stat", "--format=%.3W", "--", path)) >= made_after:
                        as_job_user("rm", "-f", "--", path)


def _pool_folders(settings: WorkerSettings, record: Record | None) -> list[str]:
    """Returns the pool's folders if the record is that of its setup, to which they are charged."""
    is_setup = record and record.prepares_home and record.observation.id > 0
    return [f"{settings.jobs}/{name}" for name in POOL_FOLDERS] if is_setup else []


def _overlay_devices(tree: list[int]) -> set[int]:
    """Returns the device numbers of a job's home and temporary folder. An overlay has one that is not its disk's."""
    for pid in tree:
        with contextlib.suppress(OSError):
            return {os.lstat(f"/proc/{pid}/root{JOB_FOLDER}/{name}").st_dev for name in POOL_FOLDERS}
    return set()


def _records(folder: Folder) -> list[Record]:
    return [record for record in map(folder.read, folder.claimed()) if record and record.pid]


def _processes_of(record: Record, all_processes: list[processes.Process]) -> list[int]:
    is_live = record.observation.phase != Phase.ENDED
    return [process.pid for process in processes.descendants(all_processes, [record.pid])] if is_live else []


def _written(record: Record, tree: list[int]) -> int:
    """Returns the bytes that a job has written.

    The supervisor's counter includes every child that it has reaped, so its value at the job's start is subtracted.
    """
    if record.written_before is None:
        return 0
    so_far = record.written_after or sum(map(processes.bytes_written, [record.pid, *tree]))
    return max(0, so_far - record.written_before)
