"""Lists the machine's paths that the policy is about: what is private, where code is, and what jobs need."""

import contextlib
import errno
import glob
import os
import pwd
import sys
from collections.abc import Iterator
from pathlib import Path

from skyweb.agent.system import private_paths
from skyweb.agent.system.paths import is_within
from skyweb.agent.system.settings import WorkerSettings

TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
# Sockets in these act for whoever has the account's user id: Docker's, systemd's, munge's, PostgreSQL's, Slurm's.
_SERVICES = ("/run", "/var/run", "/var/spool", "/var/snap/lxd", "/var/lib/lxd", "/var/lib/incus")
# What jobs need from /run: drivers, and the services that look up hosts and users. nscd is left out, since its answer
# would override the job's own /etc/passwd.
_NEEDED_SERVICES = (
    *("nvidia*", "opengl-driver*", "current-system", "udev"),
    *("systemd/resolve", "resolvconf", "systemd/userdb", "nslcd", "samba/winbindd"),
)
SYSTEM = ("/bin", "/boot", "/etc", "/lib", "/lib64", "/sbin", "/usr")
# The agent's variables that name the account's keys, sockets and settings, which may be outside its home.
_PRIVATE_VARIABLES = (
    *("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "TMPDIR"),
    *("SSH_AUTH_SOCK", "GNUPGHOME", "KRB5CCNAME", "DOCKER_HOST", "DOCKER_CONFIG", "CONTAINER_HOST", "KUBECONFIG"),
    *("REGISTRY_AUTH_FILE", "RCLONE_CONFIG", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"),
    *("NETRC", "PGPASSFILE", "GIT_CONFIG_GLOBAL", "HF_TOKEN_PATH", "X509_USER_PROXY", "XAUTHORITY"),
)
# People move their keys and caches to a larger disk, and leave a link among their dot files or in one of these.
_PRIVATE_FOLDERS = (".cache", ".config", ".local", ".local/share", ".ssh")


def list_entries(settings: WorkerSettings) -> list[private_paths.Entry]:
    return private_paths.entries_in(settings.private_list) if settings.private_list else []


def private(settings: WorkerSettings, listed: list[private_paths.Entry]) -> Iterator[str]:
    yield from (*TEMPORARY, *_SERVICES, settings.folder, settings.jobs, *settings.hidden_paths)
    yield from filter(None, (settings.private_list, *(path for entry in listed for path in entry.hidden)))
    for name in _PRIVATE_VARIABLES:
        # A value may be a list, or have a scheme such as `unix://` or `FILE:`.
        paths = (part for part in settings.agent_environment.get(name, "").split(":") if part.startswith("/"))
        yield from (path for path in paths if not os.path.realpath(path).startswith("/dev/"))
    # An image's home is part of what the job asked for.
    for home, uid in () if settings.image else homes(settings):
        # On NFS, root may be unable to look into the job user's home.
        with settings.user.impersonate() if uid == settings.user.uid else contextlib.nullcontext():
            in_home = _paths_of_home(home, uid)
        yield from in_home


def code_of_account(settings: WorkerSettings, listed: list[private_paths.Entry]) -> Iterator[str]:
    """Yields the places from which the account's agents, servers and shells run programs."""
    yield from (sys.prefix, sys.base_prefix, str(Path(__file__).parents[3]))
    yield from (path for entry in listed for path in entry.code)
    yield from map(_installation, search_paths(settings))


def search_paths(settings: WorkerSettings) -> Iterator[str]:
    yield from settings.login_folders
    for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
        yield from filter(os.path.isabs, settings.agent_environment.get(name, "").split(":"))


def needed(settings: WorkerSettings) -> Iterator[str]:
    """Yields what jobs must be able to read, even in a hidden folder: their programs, and files that variables name."""
    yield from ("/run/media", "/etc/resolv.conf")
    for pattern in _NEEDED_SERVICES:
        yield from glob.glob(f"/run/{pattern}")
    named = (path for value in settings.environment.values() for path in value.split(":") if os.path.isabs(path))
    # Programs are often installed straight into these, beside the account's keys and images.
    personal = {os.path.realpath(f"{home}/{name}") for home, _ in homes(settings) for name in ("", ".local")}
    for path in (sys.base_prefix, *(_installation(os.path.normpath(path)) for path in named)):
        if os.path.realpath(path) in personal:
            yield from (f"{path}/{name}" for name in ("bin", "include", "lib", "lib64"))
        else:
            yield path


def homes(settings: WorkerSettings) -> set[tuple[str, int]]:
    """Returns the homes of the job user and of the agent's account, each with its user id."""
    uid = os.geteuid()
    found = {(settings.user.home, settings.user.uid), (settings.agent_environment.get("HOME", "/"), uid)}
    with contextlib.suppress(KeyError):
        found.add((pwd.getpwuid(uid).pw_dir, uid))
    return {(home, owner) for home, owner in found if home != "/"}


def agents_own(settings: WorkerSettings) -> list[str]:
    """Returns the real paths of the agent's files, and of the code that it runs."""
    code = code_of_account(settings, list_entries(settings))
    return real_paths(*SYSTEM, *code, settings.folder, settings.jobs, *settings.hidden_paths)


def real_paths(*paths: str) -> list[str]:
    """Returns the real paths of those that exist, each after the folders that hold it."""
    return sorted({os.path.realpath(path) for path in paths if os.path.exists(path)})


def exists(path: str) -> bool:
    """Raises OSError if a disk cannot tell, since the path could come into sight once the disk recovers."""
    try:
        os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG):
            raise
        return False
    return True


def _paths_of_home(home: str, uid: int) -> list[str]:
    """Returns the home, and what its links lead to. A service's home may be a folder such as /bin, which is no secret.

    A real home need not belong to its user: some sites grant it by an access list, and NFS may show another owner.
    """
    real = os.path.realpath(home)
    if not _is_owned(real, uid) and (is_within(real, *SYSTEM, "/dev") or real.count("/") == 1):
        return []
    found = [link for link in _links_in(real) if link.name.startswith(".")]
    found += (link for name in _PRIVATE_FOLDERS for link in _links_in(f"{real}/{name}"))
    links = (path for path in map(os.path.realpath, found) if exists(path))
    return [
        real,
        *(path for path in links if _is_owned(path, uid) and not is_within(path, *SYSTEM, "/dev")),
    ]


def _links_in(folder: str) -> list[os.DirEntry[str]]:
    if not (exists(folder) and os.path.isdir(folder) and os.access(folder, os.R_OK)):
        return []
    return [entry for entry in os.scandir(folder) if entry.is_symlink()]


def _installation(folder: str) -> str:
    """Returns the root of the conda, virtualenv or pyenv that a folder of programs belongs to, or else that folder."""
    parent, name = os.path.split(folder.rstrip("/"))
    marks = ("conda-meta", "pyvenv.cfg", "shims")
    is_part = name in ("bin", "condabin", "shims") and any(os.path.exists(f"{parent}/{mark}") for mark in marks)
    return parent if is_part else folder


def _is_owned(path: str, uid: int) -> bool:
    try:
        return os.stat(path).st_uid == uid
    except OSError:
        return False
