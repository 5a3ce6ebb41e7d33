"""Chooses which variables jobs get from the agent and from a login, leaving out the account's keys."""

import contextlib
import fnmatch
import logging
import os
import re
import sys
from pathlib import Path

log = logging.getLogger(__name__)

_INHERITED = (
    *("LANG", "LANGUAGE", "LC_*", "TZ", "LD_LIBRARY_PATH"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("*_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
    *("PIP_*", "UV_*", "HF_HUB_*", "HF_ENDPOINT", "CONDA_CHANNEL_ALIAS"),
    *("CUDA_*", "NVIDIA_*", "NCCL_*", "GLOO_*", "OPENBLAS_*", "OMP_*", "MKL_*", "NVPL_*"),
    *("CC", "CXX", "CPATH", "LIBRARY_PATH", "PKG_CONFIG_PATH", "JAVA_HOME", "ROCM_HOME", "ROCM_PATH"),
)
_WITHHELD = (
    *("SKYWEB_*", "*_TOKEN", "*_KEY", "*_PASSWORD", "*_SECRET", "CUDA_VISIBLE_DEVICES"),
    *("*APIKEY*", "*_PASS", "*_PASSWD", "*_AUTH", "*_CREDENTIALS"),
    # These would send a job's `pip install` somewhere other than its virtualenv.
    *("PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT"),
    "UV_SYSTEM_PYTHON",
    # These would give all users one cache, where each could plant packages and models for the others.
    *("*_CACHE_DIR", "UV_*_DIR", "PIP_SRC", "HF_HUB_CACHE", "CUDA_CACHE_PATH"),
    # These name files that hold the account's keys.
    *("PIP_CLIENT_CERT", "UV_ENV_FILE"),
)
# What the machine's profile may set, but a job must not get.
_NOT_FOR_JOBS = (
    *("PATH", "HOME", "PWD", "OLDPWD", "SHLVL", "_", "SHELLOPTS", "BASHOPTS", "BASH_ENV", "ENV", "TERM", "TMOUT"),
    *("PS1", "PROMPT_COMMAND", "HIST*", "LS_COLORS", "MAIL", "DISPLAY", "DBUS_*", "SSH_*", "KRB5CCNAME"),
    *("TMP", "TEMP", "TMPDIR", "XDG_*_HOME", "XDG_RUNTIME_DIR", "*CACHE*", "HF_HOME", "TORCH_HOME"),
    *("VIRTUAL_ENV*", "CONDA_*", "_CE_*", "_CONDA_*", "PYTHONHOME", "PYTHONUSERBASE"),
)
_LOGS = ("*_LOG", "*_LOG_FILE", "*_LOGFILE", "*_DEBUG_FILE", "*_DUMP_FILE", "PIP_REPORT")  # Jobs would read these.
_DISKS = ("SCRATCH", "WORK", "PROJECT")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+@|/t/[\w-]+(?=/|$)")  # The second form is a conda token.
# Some indexes take their token in the query, or as a part of the path.
_TOKEN_IN_URL = re.compile(r"://[^/\s]*(?:/[^/\s]*)*?(?:\?|/(?=[\w-]*[\dA-Z])[\w-]{16})")
_STANDARD_FOLDERS = ("/usr/local/bin", "/usr/bin", "/bin")
_ADMIN_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")
_GPU_FOLDERS = ("/usr/local/cuda/bin", "/opt/rocm/bin")


def from_agent(variables: dict[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in variables if _matches(name, _INHERITED) and not _matches(name, _WITHHELD)}


def from_login(variables: dict[str, str]) -> dict[str, str]:
    """Nobody passed these to the agent on purpose, so any that seems to hold a key is left out altogether."""
    chosen = {name: value for name, value in from_agent(variables).items() if not _matches(name, _LOGS)}
    for name, value in list(chosen.items()):
        text = _text_of(value) if name.endswith("_CONFIG_FILE") else value
        has_login = "@" in text if name.lower().endswith("_proxy") else _LOGIN_IN_URL.search(text)
        if has_login or _TOKEN_IN_URL.search(text):
            del chosen[name]
            log.warning("Jobs do not get the account's %s, which seems to hold a key. Give them one as a secret.", name)
    return chosen


def site_variables(machine: dict[str, str], login: dict[str, str]) -> dict[str, str]:
    """Returns the rest of what the machine sets for everyone, such as the function `module`, and a cluster's disks."""
    skipped = (*_INHERITED, *_WITHHELD, *_NOT_FOR_JOBS)
    disks = {name: login[name] for name in _DISKS if login.get(name, "").startswith("/")}
    return {name: value for name, value in machine.items() if not _matches(name, skipped)} | disks


def withhold_logins(environment: dict[str, str]) -> None:
    """Keeps the account's passwords for package indexes from jobs. A proxy's stays, since it is the way to the network.

    An address is kept without its login, so that an installer fails instead of using a public package of that name.
    """
    for name, value in list(environment.items()):
        if not name.startswith(("PIP_", "UV_", "HF_", "CONDA_")) or name == "PIP_PROXY":
            continue
        if name.endswith("_CONFIG_FILE") and _LOGIN_IN_URL.search(_text_of(value)):
            del environment[name]
            log.warning("Jobs do not get %s, because that file holds a login. Give them one as a secret.", name)
        elif _LOGIN_IN_URL.search(value):
            environment[name] = _LOGIN_IN_URL.sub("", value)
            log.warning("Jobs get %s without the login in it. Give them one as a secret.", name)


def search_path(agents: str, logins: str) -> list[str]:
    """Joins the agent's PATH and a login's, without the agent's own virtualenv.

    A folder that only the login has goes before the system's folders if it is before them there.
    """
    own_virtualenv = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
    own = [*agents.split(":"), *_STANDARD_FOLDERS]
    others = [entry for entry in (*logins.split(":"), *_ADMIN_FOLDERS, *_GPU_FOLDERS) if os.path.isdir(entry)]
    first = [entry for entry in _before_system(others) if entry not in own]
    entries = dict.fromkeys([*_before_system(own), *first, *own, *others])
    return [entry for entry in entries if entry.startswith("/") and Path(entry) != own_virtualenv]


def _before_system(path: list[str]) -> list[str]:
    return path[: next((at for at, entry in enumerate(path) if entry in (*_STANDARD_FOLDERS, *_ADMIN_FOLDERS)), 0)]


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
