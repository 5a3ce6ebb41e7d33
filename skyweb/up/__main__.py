"""The `skyweb up` command: prepares the home, starts the child processes, and waits until they are ready."""

import fcntl
import os
import socket
import sys
import time
from importlib import import_module
from typing import IO, Any

import click
import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import Error, connections

from skyweb.up import web
from skyweb.up.children import Children, Stop
from skyweb.up.imports import lean_imports

DEFAULT_PORT = 8460  # Not 8000, since model servers that run as jobs on this machine use that port by default.
READY_TIMEOUT = 60


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--host", default="127.0.0.1", show_default=True, help="The IPv4 address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True, help="0 picks a free one."
)
@click.option("--cpus", help="This machine's CPUs for jobs, instead of what is detected.")
@click.option("--memory", metavar="GIB", help="This machine's memory for jobs, instead of what is detected.")
@click.option("--gpus", metavar="NAME:N", help="This machine's GPUs for jobs, instead of what is detected.")
@click.option("--address", help="Where other workers reach this machine, for jobs that span several.")
@click.option("--job-user", metavar="USER", help="When started as root: who runs the jobs. Default: nobody.")
@click.option("--hide", metavar="PATH", multiple=True, help="Hide one more file or folder of this machine from jobs.")
@click.option(
    "--sandbox",
    type=click.Choice(["auto", "landlock", "none"]),
    help="The strongest sandbox for this machine's worker in the pool `default`. Default: auto.",
)
@click.option("--no-worker", is_flag=True, help="Run no jobs on this machine.")
def up(
    file: str | None, host: str, port: int, no_worker: bool, hide: tuple[str, ...], **worker_flags: str | None
) -> None:
    """Starts skyweb. With FILE, also launches that job and shows its log."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in worker_flags.items() if value is not None]
    flags += [f"--hide={path}" for path in hide]
    if no_worker and flags:
        raise click.UsageError(f"{flags[0].partition('=')[0]} describes the worker that --no-worker leaves out.")
    try:
        _run(file, host, port, None if no_worker else flags)
    except (ImproperlyConfigured, CommandError) as error:
        raise click.ClickException(str(error)) from None
    except Error as error:
        raise click.ClickException(f"Cannot use the database: {str(error).strip().splitlines()[0]}") from None


def _run(file: str | None, host: str, port: int, worker_flags: list[str] | None) -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "skyweb.settings"
    if host not in ("127.0.0.1", "localhost") and not os.environ.get("SKYWEB_PUBLIC_URL"):
        os.environ.setdefault("SKYWEB_ALLOWED_HOSTS", "*")  # The host names that others will use are unknown.
    with lean_imports():
        django.setup()
        from django.conf import settings  # These need Django to be set up.

        from jobs.log_stores import registry as log_stores
        from skyweb.up import commands, first_run, local_worker
        from users import policy
        from users.signin.links import create_sign_in_link

        # Import before the children are forked, so that the scheduler and the web server share these modules' memory.
        import_module("jobs.scheduler.loop")
        if settings.PLUGIN_APPS:
            import_module("skyweb.ops.plugins")  # Fail here on broken routes, or the web server would restart forever.
    policy.load()
    log_stores.configured()
    lock = (settings.HOME / "up.lock").open("w")
    _lock_or_exit(
        lock, f"skyweb is already running from {settings.HOME}. Stop it, or set SKYWEB_HOME to another folder."
    )
    listener = _listen(host, port)
    with lock, listener, Children([lock.fileno(), listener.fileno()]) as children:
        url = settings.LOCAL_URL = _url_of(listener)
        # The CLI's saved login (client.json) uses this address.
        settings.ALLOWED_HOSTS.append(listener.getsockname()[0])
        # A restarted child is a new Python process, which lacks the two settings above unless they are in its
        # environment.
        os.environ.update(SKYWEB_LOCAL_URL=url, SKYWEB_ALLOWED_HOSTS=",".join(settings.ALLOWED_HOSTS))
        first_run.migrate()
        admin = first_run.first_admin()
        join_token = first_run.local_join_token()
        connections.close_all()

        children.start(commands.web_server(listener.fileno()), forked=lambda: web.serve(listener.fileno()))
        children.start(commands.scheduler(), forked=lambda: call_command("scheduler"))
        started = time.time()
        if worker_flags is not None:
            local_worker.link_previous_folder(url)
            children.start(commands.agent(url, join_token, [*commands.address_flag(host), *worker_flags]))
        deadline = time.monotonic() + READY_TIMEOUT
        while not (commands.is_healthy(url) and (worker_flags is None or first_run.local_worker_joined(started))):
            if time.monotonic() > deadline:
                raise click.ClickException(f"skyweb did not start within {READY_TIMEOUT} s; see the messages above.")
            children.watch(0.02)
            if children.given_up:
                raise click.exceptions.Exit(1)
        link = (settings.PUBLIC_URL or url) + create_sign_in_link(admin)
        first_run.save_client_file(url, admin)
        local_worker.record_url(url)
        welcome = f"skyweb is ready at {url}. This link signs you in, once:\n\n    {link}\n"
        if worker_flags is not None and (restrictions := first_run.describe_restrictions()):
            welcome += f"\n{restrictions}\n"
        connections.close_all()
        children.hand_over(welcome, then=commands.launch(file, f"\n{welcome}\nCtrl-C stops skyweb.") if file else None)


def _lock_or_exit(lock: IO[Any], message: str) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise click.ClickException(message) from None


def _listen(host: str, port: int) -> socket.socket:
    # Retry for a second: the web server of a `skyweb up` that was just killed may still hold the port.
    deadline = time.monotonic() + 1
    while True:
        try:
            return socket.create_server((host, port), backlog=1024)
        except OSError as error:
            if time.monotonic() > deadline:
                why = str(error.strerror).partition(" (")[0]
                raise click.ClickException(
                    f"Cannot listen on {host}, port {port}: {why}. Choose another with --host or --port."
                ) from None
            time.sleep(0.1)


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"


if __name__ == "__main__":
    try:
        up(prog_name="skyweb up")
    except Stop:
        sys.exit(1)
