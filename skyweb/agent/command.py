"""Starts an agent, and turns the way that it ends into an exit code."""

import argparse
import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
from pathlib import Path

from skyweb import __version__
from skyweb.addresses import is_loopback
from skyweb.agent import options
from skyweb.agent.connection.client import AgentClient
from skyweb.agent.connection.update import Updater
from skyweb.agent.data import held_volumes
from skyweb.agent.runtime import abilities, discovery
from skyweb.agent.sandbox import device_discovery, devices, support
from skyweb.agent.supervision import shutdown
from skyweb.agent.system import cgroups, machine, private_paths, systemd
from skyweb.agent.system.folder import CannotStart, Folder
from skyweb.agent.system.loopback import ServerUsers
from skyweb.agent.system.server import Server
from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Hello, Refusal

log = logging.getLogger("skyweb.agent")

FAILED = 1
REFUSED = 3  # An exit code that tells systemd and the providers' restart loops that a restart would not help.


def main(argv: list[str] | None) -> int:
    args = options.parse(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S %Z")
    log.setLevel(logging.INFO)
    try:
        if args.stop_all:
            shutdown.stop_all(Folder(args.dir))
            return 0
        if args.url.startswith("http:") and not is_loopback(args.url) and not args.allow_http:
            raise CannotStart(
                f"{args.url} would carry tokens and secrets unencrypted. Use https or a tunnel,"
                " or add --allow-http if you trust the network."
            )
        if args.systemd:
            print(options.systemd_unit(args), end="")
            return 0
        return _run_agent(args)
    except (CannotStart, shutdown.Busy, OSError) as error:
        print(f"skyweb agent: {error}", file=sys.stderr)
        return REFUSED if isinstance(error, CannotStart) else FAILED
    except KeyboardInterrupt:
        return 0


def _run_agent(args: argparse.Namespace) -> int:
    folder, user = Folder(args.dir), discovery.choose_user(args.job_user, bool(args.image))
    from_environment = os.environ.pop("SKYWEB_JOIN_TOKEN", "")
    join_token = (args.token or from_environment).strip()
    if not join_token and not folder.token.exists():
        raise CannotStart(f"{folder.path} has not joined a pool yet. Pass --token, from `skyweb pool token POOL`.")
    os.umask(0o022)  # The job user must be able to read every file that is not explicitly private.
    folder.path.mkdir(mode=0o711 if user.separate else 0o700, parents=True, exist_ok=True)
    if user.separate and folder.path.stat().st_uid == user.uid:
        raise CannotStart(f"{folder.path} belongs to {user.name}, who runs the jobs. Choose a --dir that root owns.")
    lock = shutdown.lock(folder)
    try:
        if not folder.token.exists():
            shutdown.stop_jobs(folder)  # Stop any jobs left by an earlier worker in this folder.
        folder.create()
        server = Server(args.url, _worker_token(folder), ServerUsers(folder.server_users, args.url))
        settings = discovery.discover_settings(folder, user, args.url, args.image or "", args.sandbox or "auto")
        _hide_paths(settings, folder, args.hide)
        log.info("Jobs run as %s, in %s.", user.name, settings.jobs)
        no_limits = settings.limits_advice and f"Jobs get no cgroups. {settings.limits_advice}"
        for warning in filter(None, (no_limits, systemd.kill_warning(), systemd.shared_memory_warning(user.uid))):
            log.warning("%s", warning)
        hello = _build_hello(args, settings, server.token, join_token)
        settings.memory = hello.memory
        settings.gpu_devices = device_discovery.discover(hello.gpus)
        settings.has_gpus = bool(hello.gpus or settings.gpu_devices or devices.has_nvidia_driver())
        settings.cpus = hello.cpus if hello.cpus < machine.cpus({}) else 0
        settings.hides_gpus = support.can_hide_gpus(settings)
        updater = Updater(server, folder.bundles, options.restart_arguments(args))
        refusal = asyncio.run(_run_until_signal(server, hello, folder, settings, updater))
        if not refusal:
            log.info("The agent has stopped. Its jobs go on, and it adopts them when it is started again.")
            return 0
        if refusal.removed:
            shutdown.stop_jobs(folder)
            shutdown.clear(folder)
            held_volumes.remember(folder, refusal.volumes)
        raise CannotStart(refusal.reason)
    finally:
        os.close(lock)


async def _run_until_signal(
    server: Server, hello: Hello, folder: Folder, settings: WorkerSettings, updater: Updater
) -> Refusal | None:
    task = asyncio.create_task(AgentClient(server, hello, folder, settings, updater).run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        return await task
    return None


def _hide_paths(settings: WorkerSettings, folder: Folder, hidden: list[Path]) -> None:
    """Hides `hidden` from this worker's jobs, and tells the account's other workers what to hide from theirs."""
    saved_login = os.environ.get("SKYWEB_HOME") and Path(os.environ["SKYWEB_HOME"]).expanduser().resolve()
    settings.hidden_paths = [str(path) for path in (*hidden, saved_login) if path]
    if settings.image:  # No other worker shares a container's files.
        return
    settings.private_list = str(private_paths.folder())
    # Workers in one hidden folder share an entry, so that a cluster's workers do not leave one each.
    own = next((path for path in hidden if folder.path.is_relative_to(path)), folder.path)
    try:
        private_paths.register(own, hidden, code=(sys.prefix, sys.base_prefix))
    except OSError as error:
        log.warning("Other workers of this account will not hide %s from their jobs: %s", folder.path, error)
        if not os.access(settings.private_list, os.R_OK):
            settings.private_list = ""


def _worker_token(folder: Folder) -> str:
    """Reads or creates the worker's token.

    A new token is synced to disk before use, so that a crash while joining cannot register the worker twice.
    """
    if not folder.token.exists():
        draft = folder.token.with_suffix(".new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            print(secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(folder.token)
    return folder.token.read_text().strip()


def _build_hello(args: argparse.Namespace, settings: WorkerSettings, token: str, join_token: str) -> Hello:
    cpus, memory = machine.resources()
    return Hello(
        token=token,
        name=args.name or socket.gethostname(),
        cpus=args.cpus or cpus,
        memory=args.memory or memory,
        gpus=machine.gpus(args.gpus, args.gpu_indexes),
        join_token=join_token,
        address=args.address or "",
        machine=machine.identity(),
        job_user=settings.user.name,
        separate_user=settings.user.separate,
        limits=cgroups.describe(settings.cgroups),
        limits_advice=settings.limits_advice,
        abilities=abilities.probe(settings),
        sandbox=support.describe(settings.sandbox),
        sandbox_advice=support.advice_for(settings),
        agent_version=__version__,
    )
