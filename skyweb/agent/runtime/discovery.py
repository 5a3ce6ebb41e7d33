"""Builds the `WorkerSettings` when the agent starts, by inspecting the machine."""

import hashlib
import os
import pwd
import shutil
import socket
import stat
import subprocess
from pathlib import Path

from skyweb.agent.runtime import virtualenv
from skyweb.agent.runtime.environments import program
from skyweb.agent.runtime.login import inherited, private_files, profiles, time_zone
from skyweb.agent.runtime.tools import installation, own_conda
from skyweb.agent.sandbox import support
from skyweb.agent.sandbox.layout import STAGING
from skyweb.agent.system import cgroups
from skyweb.agent.system.folder import CannotStart, Folder
from skyweb.agent.system.settings import JobUser, WorkerSettings


def discover_settings(folder: Folder, user: JobUser, url: str, image: str, sandbox: str = "auto") -> WorkerSettings:
    jobs = _make_jobs_folder(folder, user)
    agent_variables = {name: value for name, value in os.environ.items() if not name.startswith("SKYWEB_")}
    own_path = os.environ.get("PATH", "")
    bash = shutil.which("bash", path=os.pathsep.join(_reachable(user, inherited.search_path(own_path, ""))))
    if not bash:
        raise CannotStart(f"Jobs need bash, and {user.name} has none on the PATH. Install it.")
    machine = profiles.of_machine(user, bash)
    login = machine | profiles.of_account(user, bash)
    # If the agent runs in its own container (`--image`), jobs inherit nearly all its environment variables, since the
    # image sets them for the jobs.
    environment = dict(agent_variables) if image else inherited.from_agent(agent_variables)
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    if not image and sandbox != "none":
        inherited.withhold_logins(environment)
    agents_own = environment | {"PATH": own_path}
    environment |= inherited.from_login({name: login[name] for name in login.keys() - agent_variables.keys()})
    path = _reachable(user, inherited.search_path(own_path, login.get("PATH", "")))
    environment |= {
        "PATH": os.pathsep.join(path),
        "USER": user.name,
        "LOGNAME": user.name,
        "SHELL": bash,
        "HOSTNAME": socket.gethostname(),
        "TERM": "xterm",  # `tput` and `clear` fail with none, and with `dumb`.
        "PYTHONUNBUFFERED": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # Makes CUDA number the GPUs as nvidia-smi does.
    }
    own_cgroups, limits_advice = cgroups.prepare(tag(folder))
    externally_managed = bool(image or os.environ.get("SKYWEB_MACHINE"))
    settings = WorkerSettings(
        str(folder.path),
        str(jobs),
        tag(folder),
        url,
        user,
        bash,
        environment,
        own_cgroups,
        agent_variables,
        image,
        externally_managed,
        limits_advice=limits_advice,
    )
    settings.machine_variables = inherited.site_variables(machine, login | agent_variables)
    settings.login_folders = [*path, *_folders_of_code(settings.machine_variables | environment)]
    settings.container_zone = time_zone.command(environment.get("TZ", ""))
    settings.worker_memory_cgroup = (
        cgroups.own_groups().get("memory", "") if externally_managed and not own_cgroups else ""
    )
    settings.sandbox = support.probe(settings, sandbox)
    installation.install(settings)
    settings.conda = own_conda.find(settings)
    settings.login_private = private_files.find(settings, agents_own)
    if not image:
        virtualenv.prepare(settings, path)
    program.install(settings)
    return settings


def choose_user(name: str | None, in_image: bool = False) -> JobUser:
    """Returns the job user. By default that is the agent's user, or `nobody` for a root agent outside an image."""
    uid = os.geteuid()
    name = name or ("nobody" if uid == 0 and not in_image else None)
    try:
        entry = pwd.getpwnam(name) if name else pwd.getpwuid(uid)
    except KeyError:
        if name:
            raise CannotStart(f"There is no user {name!r} here. Name one with --job-user.") from None
        # In a container, the uid may have no passwd entry.
        return JobUser(str(uid), uid, os.getegid(), [], os.environ.get("HOME", "/"), separate=False)
    if uid not in (0, entry.pw_uid):
        raise CannotStart(f"Only root can run jobs as {name}. Leave out --job-user, or start the agent as root.")
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return JobUser(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, separate=entry.pw_uid != uid)


def tag(folder: Folder) -> str:
    """Returns an id for this agent, used in the names of its cgroups, containers and temporary files."""
    return hashlib.sha256(bytes(folder.path)).hexdigest()[:16]


def jobs_folders(folder: Folder) -> list[Path]:
    """Returns the existing folders for this agent's jobs' files: in the worker folder, under /var/tmp, or both."""
    return [path for path in (_fallback_jobs_folder(folder), folder.path / "jobs") if _is_safely_owned(path)]


def _fallback_jobs_folder(folder: Folder) -> Path:
    """Returns the folder for the jobs' files when the job user cannot enter the worker folder."""
    return Path(f"/var/tmp/skyweb-{tag(folder)}")


def _is_safely_owned(path: Path) -> bool:
    """Whether `path` is a real folder that belongs to the agent's user, and that no other user can write."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _make_jobs_folder(folder: Folder, user: JobUser) -> Path:
    inside = not _is_safely_owned(_fallback_jobs_folder(folder)) and _reachable(user, [str(folder.path)])
    jobs = folder.path / "jobs" if inside else _fallback_jobs_folder(folder)
    if not os.path.lexists(jobs):
        jobs.mkdir(mode=0o700)
    if not _is_safely_owned(jobs):
        raise CannotStart(f"{jobs} is meant for this agent's jobs, but another user can change it. Remove it.")
    if user.separate:
        os.chown(jobs, -1, user.gid)
        jobs.chmod(0o750)
    for shared in (jobs / "home", jobs / "tmp"):
        shared.mkdir(mode=0o700, exist_ok=True)
        user.chown(str(shared))
    for name in ("caches", STAGING):
        (jobs / name).mkdir(exist_ok=True)
    return jobs


def _folders_of_code(variables: dict[str, str]) -> list[str]:
    values = (variables.get(name, "") for name in ("LD_LIBRARY_PATH", "PYTHONPATH", "MODULEPATH"))
    return [folder for value in values for folder in value.split(":") if os.path.isabs(folder)]


def _reachable(user: JobUser, folders: list[str]) -> list[str]:
    """Returns the `folders` that the job user can enter."""
    if not user.separate:
        return folders
    script = 'for folder; do [ -x "$folder" ] && printf "%s\\0" "$folder"; done'
    found = subprocess.run(["/bin/sh", "-c", script, "sh", *folders], capture_output=True, **user.popen_arguments())
    return os.fsdecode(found.stdout).split("\0")[:-1]
