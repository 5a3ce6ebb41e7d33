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

from skyweb import __version__
from skyweb.agent import options
from skyweb.agent.connection.client import AgentClient
from skyweb.agent.connection.update import Updater
from skyweb.agent.runtime import abilities, discovery
from skyweb.agent.runtime.settings import WorkerSettings
from skyweb.agent.supervision import shutdown
from skyweb.agent.system import cgroups, machine
from skyweb.agent.system.folder import CannotStart, Folder
from skyweb.agent.system.loopback import ServerUsers
from skyweb.agent.system.server import Server, is_loopback
from skyweb.protocol import Hello, Refusal

log = logging.getLogger("skyweb.agent")

FAILED = 1
REFUSED = 3  # Starting again would not help.


def main(argv: list[str] | None) -> int:
    chosen = options.parse(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    try:
        if chosen.stop_all:
            shutdown.stop_all(Folder(chosen.dir))
            return 0
        if chosen.url.startswith("http:") and not is_loopback(chosen.url) and not chosen.allow_http:
            raise CannotStart(
                f"{chosen.url} would carry tokens and secrets unencrypted. Use https or a tunnel,"
                " or add --allow-http if you trust the network."
            )
        if chosen.systemd:
            print(options.systemd_unit(chosen), end="")
            return 0
        return _work(chosen)
    except (CannotStart, shutdown.Busy, OSError) as error:
        print(f"skyweb agent: {error}", file=sys.stderr)
        return REFUSED if isinstance(error, CannotStart) else FAILED
    except KeyboardInterrupt:
        return 0


def _work(chosen: argparse.Namespace) -> int:
    folder, user = Folder(chosen.dir), discovery.choose_user(chosen.job_user, bool(chosen.image))
    from_environment = os.environ.pop("SKYWEB_JOIN_TOKEN", "")
    join_token = (chosen.token or from_environment).strip()
    if not join_token and not folder.token.exists():
        raise CannotStart(f"{folder.path} has not joined a pool yet. Pass --token, from `skyweb pool token POOL`.")
    os.umask(0o022)  # The job user reads what is not made private on purpose.
    folder.path.mkdir(mode=0o711 if user.separate else 0o700, parents=True, exist_ok=True)
    if user.separate and folder.path.stat().st_uid == user.uid:
        raise CannotStart(f"{folder.path} belongs to {user.name}, who runs the jobs. Choose a --dir that root owns.")
    lock = shutdown.lock(folder)
    try:
        if not folder.token.exists():
            shutdown.stop_jobs(folder)  # A new worker inherits nothing from one that had the same path.
        folder.create()
        server = Server(chosen.url, _worker_token(folder), ServerUsers(folder.server_users, chosen.url))
        settings = discovery.discover_settings(folder, user, chosen.url, chosen.image or "")
        log.info("Jobs run as %s, in %s.", user.name, settings.jobs)
        hello = _hello(chosen, settings, server.token, join_token)
        settings.memory = hello.memory
        updater = Updater(server, folder.bundles, options.repeat(chosen))
        refusal = asyncio.run(_until_signalled(server, hello, folder, settings, updater))
        if not refusal:
            log.info("The agent has stopped. Its jobs go on, and it adopts them when it is started again.")
            return 0
        if refusal.removed:
            shutdown.stop_jobs(folder)
            shutdown.clear(folder)
        raise CannotStart(refusal.reason)
    finally:
        os.close(lock)


async def _until_signalled(
    server: Server, hello: Hello, folder: Folder, settings: WorkerSettings, updater: Updater
) -> Refusal | None:
    task = asyncio.create_task(AgentClient(server, hello, folder, settings, updater).run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        return await task
    return None


def _worker_token(folder: Folder) -> str:
    """On disk before it is first used, so that a crash while joining cannot make two workers."""
    if not folder.token.exists():
        draft = folder.token.with_suffix(".new")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            print(secrets.token_urlsafe(32), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(folder.token)
    return folder.token.read_text().strip()


def _hello(chosen: argparse.Namespace, settings: WorkerSettings, token: str, join_token: str) -> Hello:
    cpus, memory = machine.resources()
    return Hello(
        token=token,
        name=chosen.name or socket.gethostname(),
        cpus=chosen.cpus or cpus,
        memory=chosen.memory or memory,
        gpus=machine.gpus(chosen.gpus, chosen.gpu_indexes),
        join_token=join_token,
        address=chosen.address or "",
        machine=machine.identity(),
        job_user=settings.user.name,
        separate_user=settings.user.separate,
        limits=cgroups.describe(settings.cgroups),
        abilities=abilities.probe(settings),
        agent_version=__version__,
    )
