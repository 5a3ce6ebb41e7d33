"""The agent's command line, and the systemd unit that runs the same command."""

import argparse
import getpass
import json
import math
import os
import re
import sys
import urllib.parse
from pathlib import Path

from skyweb.agent.connection.update import own_bundle
from skyweb.agent.sandbox import support

MAX_GPUS = 64

_UNIT = """\
# Join once by hand first, so that the folder holds this worker's token.
[Unit]
Description=skyweb agent
Wants=network-online.target
After=network-online.target

[Service]
{linger}ExecStart={command}
User={user}
Environment={path}
SyslogIdentifier=skyweb-agent
Restart=always
RestartSec=2
RestartPreventExitStatus=2 3
# Jobs outlive the agent, and one that runs out of memory must not stop it.
KillMode=process
OOMPolicy=continue
Delegate=yes
DelegateSubgroup=skyweb-agent
TasksMax=infinity
# A service does not get the limits in /etc/security, where machines with InfiniBand raise this one.
LimitMEMLOCK=infinity

[Install]
WantedBy=multi-user.target
"""
_LINGER = """\
# Lingering gives the user cgroups, and keeps a logout from removing the jobs' files in /dev/shm.
ExecStartPre=-+loginctl enable-linger {user}
"""


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if not options.url and not options.stop_all:
        parser.error("the following arguments are required: --url")
    return options


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="skyweb agent", description="Join this machine to a pool, and run its jobs.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--url", type=_url, help="the server's address")
    add("--token", help="a join token, needed only the first time; also read from SKYWEB_JOIN_TOKEN")
    add("--dir", type=_folder, required=True, help="where this worker keeps its identity, jobs and caches")
    add("--name", help="the worker's name (default: the host name)")
    add("--cpus", type=_positive, metavar="N", help="CPUs to offer (default: all)")
    add("--memory", type=_positive, metavar="GIB", help="memory to offer (default: all)")
    add("--gpus", type=_gpus, metavar="NAME:N[,NAME:N]", help="GPUs to offer, in place of asking nvidia-smi")
    add("--gpu-indexes", type=_indexes, metavar="I[,I]", help="which GPUs to offer, or the numbers of those in --gpus")
    add(
        "--address",
        help="where other workers reach this one (default: the address that it connects to the server from)",
    )
    add(
        "--allow-http",
        action="store_true",
        help="allow an http:// server that is not on loopback; tokens travel unencrypted",
    )
    add("--job-user", metavar="USER", help="who runs jobs when the agent is root (default: nobody)")
    add(
        "--image",
        help="the image of the dedicated container that the agent runs in; jobs run directly in that container",
    )
    add(
        "--hide",
        type=_folder,
        action="append",
        default=[],
        metavar="PATH",
        help="one more file or folder to hide from the jobs of this account's workers; may be repeated",
    )
    add(
        "--sandbox",
        choices=("auto", "landlock", "none"),
        help="the strongest sandbox to use (default: auto); only `none` lets jobs use the machine's real sudo",
    )
    add("--systemd", action="store_true", help="print a systemd unit for this command, and exit")
    add("--stop-all", action="store_true", help="end the agent of --dir and all its jobs, and exit")
    return parser


def restart_arguments(options: argparse.Namespace) -> list[str]:
    """Returns arguments that start the same worker again, from any folder and without the join token."""
    values = vars(options) | {
        "gpus": options.gpus and ",".join(f"{name}:1" for name in options.gpus),
        "gpu_indexes": options.gpu_indexes and ",".join(map(str, options.gpu_indexes)),
    }
    names = ("url", "dir", "name", "cpus", "memory", "gpus", "gpu_indexes", "address", "job_user", "image", "sandbox")
    flags = [f"--{name.replace('_', '-')}={values[name] or ''}" for name in names if values[name] is not None]
    flags += [f"--hide={path}" for path in options.hide]
    return [*flags, "--allow-http"] if options.allow_http else flags


def systemd_unit(options: argparse.Namespace) -> str:
    bundle = own_bundle()
    words = [sys.executable, *([str(bundle)] if bundle else ["-m", "skyweb.agent"]), *restart_arguments(options)]
    command = " ".join(_quote(word).replace("$", "$$") for word in words)
    user, path = getpass.getuser(), _quote(f"PATH={os.environ.get('PATH', '')}")
    # A lingering user has a manager, through which a job without namespaces could run programs outside its sandbox.
    lingers = os.geteuid() and options.sandbox in (None, "auto") and support.can_mount()
    return _UNIT.format(command=command, user=user, path=path, linger=_LINGER.format(user=user) if lingers else "")


def _quote(word: str) -> str:
    return word if re.fullmatch(r"[\w/.:=,-]+", word) else json.dumps(word, ensure_ascii=False).replace("%", "%%")


def _url(text: str) -> str:
    try:
        parts = urllib.parse.urlsplit(text.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected an address like https://skyweb.example.com, got {text!r}")


def _folder(text: str) -> Path:
    if not text.strip() or os.pathsep in text:
        raise argparse.ArgumentTypeError(f"expected a folder with no ':' in its name, got {text!r}")
    return Path(text).expanduser().resolve()


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def _gpus(text: str) -> list[str]:
    """Expands `L4:1,T4:2` to one name for each GPU."""
    names: list[str] = []
    for entry in text.split(",") if text.strip() else []:
        match = re.fullmatch(r"\s*([^:\s][^:]*?)\s*(?::\s*([0-9]{1,4})\s*)?", entry)
        names += [match[1]] * int(match[2] or 1) if match else []
        if not match or len(names) > MAX_GPUS:
            raise argparse.ArgumentTypeError(f"expected up to {MAX_GPUS} GPUs, like H100:8 or L4:1,T4:2, got {text!r}")
    return names


def _indexes(text: str) -> list[int]:
    entries = [entry.strip() for entry in text.split(",")] if text.strip() else []
    indexes = [int(entry) for entry in entries if re.fullmatch("[0-9]{1,3}", entry)]
    if len(set(indexes)) != len(entries):
        raise argparse.ArgumentTypeError(f"expected different whole numbers, like 2,3, got {text!r}")
    return indexes
