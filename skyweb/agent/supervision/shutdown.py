"""One agent to a folder, and how to end it together with everything that it started."""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path

from skyweb.agent.runtime import discovery, home, images
from skyweb.agent.system import cgroups, processes
from skyweb.agent.system.folder import Folder, remove, secrets_folder
from skyweb.protocol import Phase

AGENT_PATIENCE = 5
JOBS_PATIENCE = 60


class Busy(Exception):
    """Another process is in the way, for now."""


def lock(folder: Folder, as_agent: bool = True) -> int:
    """Makes this process the folder's only agent, until the descriptor is closed."""
    descriptor = os.open(folder.pid_file, os.O_RDWR | os.O_CREAT, 0o600)
    if not _try_lock(descriptor):
        os.close(descriptor)
        raise Busy(f"An agent is already running in {folder.path}. Give each agent its own --dir.")
    # In place, so that it works on a full disk. With no pid there, a second `--stop-all` waits for the first.
    os.ftruncate(descriptor, os.pwrite(descriptor, b"%d\n" % os.getpid() if as_agent else b"", 0))
    return descriptor


def stop_all(folder: Folder) -> None:
    with contextlib.ExitStack() as held:
        if folder.path.is_dir():
            held.callback(os.close, _end_agent(folder))
        stop_jobs(folder)


def stop_jobs(folder: Folder) -> None:
    """For the holder of the lock. Records stay, so that a later agent reports the jobs as lost."""
    if folder.supervisors.is_dir():
        _end_supervisors(folder)
    places = discovery.jobs_folders(folder)
    records = {allocation: folder.read(allocation) for allocation in folder.claimed()}
    unended = [key for key, record in records.items() if not record or record.observation.phase != Phase.ENDED]
    processes.kill_marked([home.process_marker(jobs, allocation) for jobs in places for allocation in unended])
    cgroups.sweep(cgroups.own_groups(), discovery.tag(folder))
    for jobs in places:
        images.sweep(jobs, discovery.tag(folder))
    in_memory = Path(secrets_folder(discovery.tag(folder), "*"))
    remove([str(path) for path in (*places, *in_memory.parent.glob(in_memory.name))])


def clear(folder: Folder) -> None:
    """Removes what the agent made, and nothing else: the folder may hold other people's files."""
    made = (folder.allocations, folder.supervisors, folder.uploads, folder.heard, folder.bundles, folder.token)
    files = (folder.server_users, folder.reserve, folder.supervisors_lock, folder.supervisors_log, folder.pid_file)
    remove([str(path) for path in (*made, folder.journal, *files)])


def _end_agent(folder: Folder) -> int:
    started, told = time.monotonic(), set()
    while True:
        try:
            return lock(folder, as_agent=False)
        except Busy:
            waited = time.monotonic() - started
            if waited > JOBS_PATIENCE:
                raise Busy(f"The agent in {folder.path} will not end.") from None
        # The lock is held, so the number is its holder's, once that has had time to write it.
        pid = _settled_pid(folder.pid_file)
        number = signal.SIGTERM if waited < AGENT_PATIENCE else signal.SIGKILL
        if pid and (pid, number) not in told:
            told.add((pid, number))
            processes.send(pid, number)


def _settled_pid(path: Path) -> int | None:
    time.sleep(0.03)
    with contextlib.suppress(OSError, ValueError), path.open() as file:
        pid = int(file.read())
        return None if _try_lock(file.fileno()) or pid <= 0 else pid
    return None


def _end_supervisors(folder: Folder) -> None:
    supervisors = {record.supervisor: record.pid for record in map(folder.read, folder.claimed()) if record}
    for path in folder.supervisors.iterdir():
        if connection := folder.connect(path.name):
            processes.resume(supervisors.get(path.name, 0))
            with connection, contextlib.suppress(OSError):
                connection.sendall(b'{"quit": true}\n')
    deadline = time.monotonic() + JOBS_PATIENCE
    with folder.supervisors_lock.open("a") as shared:
        while not _try_lock(shared.fileno()):
            if time.monotonic() > deadline:
                raise Busy(f"Some processes of the jobs in {folder.path} will not end.")
            time.sleep(0.01)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
