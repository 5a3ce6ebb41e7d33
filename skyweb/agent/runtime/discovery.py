"""Builds the `WorkerSettings` when the agent starts, by inspecting the machine."""

import contextlib
import fnmatch
import hashlib
import logging
import os
import pwd
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from skyweb.agent.runtime import virtualenv
from skyweb.agent.runtime.environments import program
from skyweb.agent.sandbox import support
from skyweb.agent.sandbox.layout import STAGING
from skyweb.agent.system import cgroups
from skyweb.agent.system.folder import CannotStart, Folder
from skyweb.agent.system.settings import JobUser, WorkerSettings

log = logging.getLogger(__name__)

_INHERITED = (
    *("LANG", "LANGUAGE", "LC_*", "TZ", "LD_LIBRARY_PATH"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("*_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
    *("PIP_*", "UV_*", "HF_HUB_*", "HF_ENDPOINT"),
    *("CUDA_*", "NVIDIA_*", "NCCL_*", "GLOO_*", "OPENBLAS_*", "OMP_*", "MKL_*", "NVPL_*"),
)
_WITHHELD = (
    *("SKYWEB_*", "*_TOKEN", "*_KEY", "*_PASSWORD", "*_SECRET", "CUDA_VISIBLE_DEVICES"),
    # These would send a job's `pip install` somewhere other than its virtualenv.
    *("PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT"),
    "UV_SYSTEM_PYTHON",
    # These would give all users one cache, where each could plant packages and models for the others.
    *("*_CACHE_DIR", "UV_*_DIR", "PIP_SRC", "HF_HUB_CACHE", "CUDA_CACHE_PATH"),
    # These name files that hold the account's keys.
    *("PIP_CLIENT_CERT", "UV_ENV_FILE"),
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+@")


def discover_settings(folder: Folder, user: JobUser, url: str, image: str, sandbox: str = "auto") -> WorkerSettings:
    jobs = _make_jobs_folder(folder, user)
    agent_variables = {name: value for name, value in os.environ.items() if not name.startswith("SKYWEB_")}
    environment = {
        name: value
        for name, value in agent_variables.items()
        # If the agent runs in its own container (`--image`), jobs inherit nearly all its environment variables, since
        # the image sets them for the jobs.
        if (image and name != "CUDA_VISIBLE_DEVICES") or (_matches(name, _INHERITED) and not _matches(name, _WITHHELD))
    }
    if not image and sandbox != "none":
        _withhold_logins(environment)
    path = _reachable(user, _search_path())
    bash = shutil.which("bash", path=os.pathsep.join(path))
    if not bash:
        raise CannotStart(f"Jobs need bash, and {user.name} has none on the PATH. Install it.")
    environment |= {
        "PATH": os.pathsep.join(path),
        "USER": user.name,
        "LOGNAME": user.name,
        "SHELL": bash,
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
    settings.worker_memory_cgroup = (
        cgroups.own_groups().get("memory", "") if externally_managed and not own_cgroups else ""
    )
    settings.sandbox = support.probe(settings, sandbox)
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


def _withhold_logins(environment: dict[str, str]) -> None:
    """Keeps the account's passwords for package indexes from jobs. A proxy's stays, since it is the way to the network.

    An address is kept without its login, so that an installer fails instead of using a public package of that name.
    """
    for name, value in list(environment.items()):
        if not name.startswith(("PIP_", "UV_", "HF_")) or name == "PIP_PROXY":
            continue
        if name.endswith("_CONFIG_FILE") and _LOGIN_IN_URL.search(_text_of(value)):
            del environment[name]
            log.warning("Jobs do not get %s, because that file holds a login. Give them one as a secret.", name)
        elif _LOGIN_IN_URL.search(value):
            environment[name] = _LOGIN_IN_URL.sub("", value)
            log.warning("Jobs get %s without the login in it. Give them one as a secret.", name)


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _search_path() -> list[str]:
    """Returns the agent's PATH and the standard folders, without the agent's own virtualenv."""
    own_virtualenv = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
    entries = [*os.environ.get("PATH", "").split(os.pathsep), "/usr/local/bin", "/usr/bin", "/bin"]
    return [entry for entry in dict.fromkeys(entries) if entry.startswith("/") and Path(entry) != own_virtualenv]


def _reachable(user: JobUser, folders: list[str]) -> list[str]:
    """Returns the `folders` that the job user can enter."""
    if not user.separate:
        return folders
    script = 'for folder; do [ -x "$folder" ] && printf "%s\\0" "$folder"; done'
    found = subprocess.run(["/bin/sh", "-c", script, "sh", *folders], capture_output=True, **user.popen_arguments())
    return os.fsdecode(found.stdout).split("\0")[:-1]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
