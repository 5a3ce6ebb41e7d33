"""`skyweb pool drain` and `undrain`, for a worker, a pool or everything."""

import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import click
from click.types import FuncParamType

from skyweb.cli import exit_codes
from skyweb.cli.formatting import local_time
from skyweb.cli.options import DURATION, NAME, confirm, connect, ignored_yes_option, output_option, yes_option
from skyweb.cli.output import notice, print_json, print_table
from skyweb.client import Client, Drain, DrainStatus, Pool
from skyweb.moments import EXAMPLES, parse_moment

TIME = FuncParamType(parse_moment)


@click.command()
@click.argument("name", required=False, type=NAME)
@click.argument("worker", required=False, type=NAME)
@click.option("-a", "--all", "everything", is_flag=True, help="Drain every pool. For admins only.")
@click.option("--reason", default="", help="Users see it in why their jobs wait.")
@click.option("--at", type=TIME, metavar="TIME", help=f"When to start, such as {EXAMPLES}. Default: now.")
@click.option("--evict/--no-evict", default=True, help="Evict running jobs (the default), or let them finish.")
@click.option("--wait", is_flag=True, help="Return only when it is safe to reboot.")
@click.option("--timeout", type=DURATION, help="Stop waiting after this long, such as 90s or 4h, and exit with 101.")
@yes_option
@output_option
def drain(
    name: str | None,
    worker: str | None,
    everything: bool,
    wait: bool,
    timeout: float | None,
    yes: bool,
    as_json: bool,
    **terms: Any,
) -> None:
    """Stop giving new jobs to a worker, a pool or everything.

    Evicted jobs get SIGTERM and the grace period, and then start again on another worker. Before TIME, a job does not
    start there if its time limit would cross it. A new drain replaces the earlier one of the same worker or pool.
    """
    subject = _subject(name, worker, everything)
    if timeout is not None and not wait:
        raise click.UsageError("--timeout goes with --wait.")
    at: datetime | None = terms["at"]
    when = f" at {local_time(at.isoformat())}" if at else ""
    client = connect()
    drains = _distinct_drains([client.pool(name)] if name else client.pools())
    earlier = next((one for one in drains if (one["pool"], one["worker"]) == (name, worker)), None)
    if earlier:
        _, state, start, jobs, _, reason = _drain_row(earlier)
        notice(f"This replaces a drain: {state} from {start}; running jobs: {jobs}; reason: {reason or 'none'}.")
    if earlier or (not worker and terms["evict"]):
        confirm(f"Drain {subject}{when}{', and evict its running jobs' * terms['evict']}?", yes)
    reply: Pool | DrainStatus
    if not name:
        reply = client.drain_all(**terms)
    else:
        reply = client.drain_worker(name, worker, **terms) if worker else client.drain_pool(name, **terms)
    undo = f"`skyweb pool undrain {' '.join(filter(None, (name, worker))) or '--all'}`"
    state = f"will be drained{when}. {undo} cancels that" if at else f"is draining. {undo} puts it back"
    notice(f"{_capitalized(subject)} {state}.")
    status = _wait(client, name, worker, timeout, undo) if wait else None
    if as_json:
        print_json((client.pool(name) if name else status) if status else reply)
    if status and not status["safe"]:
        sys.exit(exit_codes.UNFINISHED)


@click.command()
@click.argument("name", required=False, type=NAME)
@click.argument("worker", required=False, type=NAME)
@click.option("-a", "--all", "everything", is_flag=True, help="Lift the drain of every pool. For admins only.")
@ignored_yes_option
@output_option
def undrain(name: str | None, worker: str | None, everything: bool, as_json: bool) -> None:
    """Lift a drain, or cancel one that is scheduled.

    Name what was drained: narrower and wider drains stay. This also puts a worker back in service after failed launches
    or a failed health check.
    """
    subject, client = _subject(name, worker, everything), connect()
    if name:
        pool = client.undrain_worker(name, worker) if worker else client.undrain_pool(name)
        reply: object = pool
        left = [one for one in pool.get("drains", ()) if not (worker and one["worker"])]
    else:
        reply, left = client.undrain_all(), _distinct_drains(client.pools())
    if as_json:
        print_json(reply)
    notice(f"Undrained {subject}. These drains stay:" if left else f"{_capitalized(subject)} is back in service.")
    for one in left:
        reason = one["reason"] and f": {one['reason']}"
        notice(f"  {_subject_of(one)}, from {local_time(one['starts_at'])}{reason}")


def print_drains(pools: Iterable[Pool]) -> None:
    """Prints the table of `pool status` that lists the pools' drains, if they have any."""
    if drains := _distinct_drains(pools):
        click.echo()
        print_table(["DRAIN OF", "STATE", "FROM", "RUNNING JOBS", "BY", "DETAILS"], map(_drain_row, drains))


def _wait(client: Client, name: str | None, worker: str | None, timeout: float | None, undo: str) -> DrainStatus:
    try:
        status = client.wait_until_drained(name, worker, timeout=timeout)
    except KeyboardInterrupt:
        notice(f"\nNo longer waiting. The drain stays; {undo} lifts it.")
        sys.exit(exit_codes.UNFINISHED)
    notice("It is safe to reboot." if status["safe"] else "It is not safe to reboot yet. The drain stays.")
    return status


def _subject(name: str | None, worker: str | None, everything: bool) -> str:
    if bool(name) == everything:
        raise click.UsageError("Name a pool, or a pool and one of its workers, or pass --all.")
    return f"worker {worker}" if worker else f"pool {name}" if name else "every pool"


def _subject_of(drain: Drain) -> str:
    if drain["worker"]:
        return f"worker {drain['worker']} of {drain['pool']}"
    return f"pool {drain['pool']}" if drain["pool"] else "every pool"


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def _distinct_drains(pools: Iterable[Pool]) -> list[Drain]:
    return list({(one["pool"], one["worker"]): one for pool in pools for one in pool.get("drains", ())}.values())


def _drain_row(drain: Drain) -> list[object]:
    state, jobs = "in force" if drain["in_force"] else "scheduled", "evicted" if drain["evict"] else "finish"
    return [_subject_of(drain), state, local_time(drain["starts_at"]), jobs, drain["actor"], drain["reason"]]
