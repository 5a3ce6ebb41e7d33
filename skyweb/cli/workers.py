"""The `skyweb pool` commands for single workers: joining, setup logs and removal."""

import re
import sys
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from skyweb.cli.formatting import local_time
from skyweb.cli.options import DURATION, confirm_losses, connect, name_argument, output_option, yes_option
from skyweb.cli.output import notice, print_json, print_list, report, strip_controls
from skyweb.client import Client, JoinToken, LogChunk, PoolEvent

expiry_option = click.option("--expires-in", type=DURATION, help="How long the join token is valid, such as 15m or 7d.")

discard_option = click.option(
    "--discard-unsaved", is_flag=True, help="Lose the outputs that are not saved yet, instead of refusing."
)


@click.command()
@click.argument("name")
@click.argument("chosen", nargs=-1, metavar="[WORKER]...")
@click.option(
    "--follow/--no-follow", default=True, help="Keep printing until each worker is ready or has failed (the default)."
)
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Start from the last N lines; 0 means all.")
@click.option("-s", "--sync-down", is_flag=True, help="Save the pool's events and each worker's log as files.")
@click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path),
    help="The folder for --sync-down. Default: ~/sky_logs/pool-NAME.",
)
@click.option("--controller", is_flag=True, help="Show the pool's events instead, with the provider's output.")
@output_option
def logs(
    name: str,
    chosen: tuple[str, ...],
    follow: bool,
    tail: int | None,
    sync_down: bool,
    folder: Path | None,
    controller: bool,
    as_json: bool,
) -> None:
    """Show the output of the pool's setup script.

    Give each WORKER by name or by number. Without one, all workers are shown.
    """
    if folder and not sync_down:
        raise click.UsageError("--dir goes with --sync-down.")
    if as_json and (sync_down or not controller):
        raise click.UsageError("-o json goes with --controller, and not with --sync-down. A setup's output is text.")
    client, tail = connect(), tail or None
    present = [worker["name"] for worker in client.pool(name)["workers"]]
    workers = [] if controller else list(chosen) or present
    if sync_down:
        _save(client, name, workers, tail, folder or Path.home() / "sky_logs" / f"pool-{name}")
    elif controller:
        events = [event for one in chosen or [None] for event in client.pool_events(name, worker=one, limit=tail)]
        events.sort(key=lambda event: datetime.fromisoformat(event["at"]), reverse=True)
        print_json({"events": events}) if as_json else click.echo(_as_text(events))
    elif not workers:
        notice(f"Pool {name} has no workers just now. `skyweb pool logs {name} --controller` shows its events.")
    else:
        for worker in workers:
            _show(client, name, worker, follow, tail)


@click.command()
@click.argument("name")
@expiry_option
@output_option
def join(name: str, expires_in: float | None, as_json: bool) -> None:
    """Print the command that joins a machine to the pool."""
    join_token = connect().create_join_token(name, expires_in=expires_in)
    print_json(join_token) if as_json else print_join_command(join_token)


@click.command()
@name_argument
@expiry_option
@click.option("--list", "listing", is_flag=True, help="List the pool's tokens instead.")
@click.option(
    "--revoke",
    type=click.IntRange(min=1),
    metavar="ID",
    help="Revoke this join token. Workers that joined with it stay.",
)
@output_option
def token(name: str, expires_in: float | None, listing: bool, revoke: int | None, as_json: bool) -> None:
    """Create a join token for a pool, and print only the token."""
    if (expires_in is not None) + listing + bool(revoke) > 1:
        raise click.UsageError("Give only one of --expires-in, --list and --revoke.")
    client = connect()
    if revoke:
        client.request("DELETE", f"/pools/{name}/tokens/{revoke}")
        notice(f"Revoked join token {revoke}.")
        return
    if not listing:
        join_token = client.create_join_token(name, expires_in=expires_in)
        print_json(join_token) if as_json else click.echo(join_token["token"])
        return
    reply = client.read_all(f"/pools/{name}/tokens")
    times = {"made": "created_at", "expires": "expires_at", "revoked": "revoked_at"}
    rows = ({"id": one["id"]} | {word: local_time(one[key]) for word, key in times.items()} for one in reply["tokens"])
    print_list(reply, as_json, rows, f"Pool {name} has no join tokens.")


@click.command()
@click.argument("name")
@click.argument("worker")
@discard_option
@yes_option
@output_option
def remove(name: str, worker: str, discard_unsaved: bool, yes: bool, as_json: bool) -> None:
    """Evict a worker's jobs, and remove the worker.

    A pool that gets its machines from infra creates a replacement.
    """
    client = connect()
    losses = partial(client.pool_losses, name, worker)
    confirm_losses(f"Remove worker {worker}, and move its jobs?", yes, [losses])
    reply = client.remove_worker(name, worker, discard_unsaved=discard_unsaved)
    report(reply, as_json, f"Worker {worker} is being removed.")


def print_join_command(join_token: JoinToken) -> None:
    notice(f"Run this on each machine, before {local_time(join_token['expires_at'])}. It needs curl and Python 3.10:")
    click.echo(strip_controls(join_token["join_command"]))
    notice("Once it has joined, the same line with --systemd at its end prints a unit that keeps it running.")
    if re.search(r"//(localhost|127\.[0-9.]+|\[::1\])[:/]", join_token["join_command"]):
        notice(
            "That address works on the server's machine alone. For others, use SSH infra, or start the server with"
            " SKYWEB_PUBLIC_URL, and with a proxy or `--host 0.0.0.0`."
        )


def _show(client: Client, name: str, worker: str, follow: bool, tail: int | None) -> None:
    notice(f"--- worker {worker} ---")
    for item in client.worker_logs(name, worker, follow=follow, tail=tail):
        if isinstance(item, LogChunk):
            sys.stdout.buffer.write(item.data)
            sys.stdout.buffer.flush()
            continue
        if item.done and item.status in ("FAILED", "GONE", "SHUTTING_DOWN"):
            notice(_as_text(client.pool_events(name, worker=worker)))
        notice(f"Worker {worker}: {item.status}" + (f": {item.reason}" if item.reason else "."))


def _save(client: Client, name: str, workers: list[str], tail: int | None, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "events.log").write_text(_as_text(client.pool_events(name, limit=tail)) + "\n")
    click.echo(folder / "events.log")
    for worker in workers:
        path = folder / f"worker-{Path(worker).name}.log"
        with path.open("wb") as file:
            log = client.worker_logs(name, worker, tail=tail)
            file.writelines(item.data for item in log if isinstance(item, LogChunk))
        click.echo(path)


def _as_text(events: list[PoolEvent]) -> str:
    """Formats events, which the API lists newest first, as log lines with the oldest first."""
    lines = (
        f"{local_time(event['at'])}  {event['message']}" + (f" ({event['actor']})" if event["actor"] else "")
        for event in reversed(events)
    )
    return strip_controls("\n".join(line.replace("\n", "\n    ") for line in lines))
