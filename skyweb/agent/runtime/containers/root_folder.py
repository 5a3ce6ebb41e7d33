"""Gives a running container's `/` to the job user, for `sudo mkdir /data`. An image cannot set that folder's owner."""

import os
import re
import subprocess

from skyweb.agent.runtime.containers import images
from skyweb.agent.system.settings import WorkerSettings


def give_to_job_user(settings: WorkerSettings, allocation: int) -> None:
    """The container already runs the image's code, so this makes sure that the folder is the one that the engine made.

    It blocks, and raises OSError if the container has gone.
    """
    name = images.container_name(settings.tag, allocation)

    def first_process() -> str:
        command = [settings.engine, "container", "inspect", "--format={{.State.Pid}}", name]
        return subprocess.run(command, capture_output=True, text=True, env=settings.agent_environment).stdout.strip()

    if not (pid := first_process()).isdigit():
        return
    process = os.open(f"/proc/{pid}", os.O_RDONLY)  # It stays with this process, even if the pid is used again.
    root = os.open("root", os.O_RDONLY | os.O_DIRECTORY, dir_fd=process)
    if first_process() != pid:
        return
    with open(os.open("status", os.O_RDONLY, dir_fd=process)) as file:
        status = file.read()
    is_jobs_init = re.search(rf"(?ms)^Uid:\t{settings.user.uid}\t.*^NSpid:[\t\d]+\t1$", status)
    # Only in a user namespace could the process have changed its root, and it cannot leave one.
    has_kept_root = os.readlink("ns/user", dir_fd=process) == os.readlink("/proc/self/ns/user")
    if is_jobs_init and has_kept_root and not os.path.samestat(os.fstat(root), os.stat("/")):
        settings.user.chown(root)
        os.fchmod(root, 0o755)
