"""`skyweb pool`: the commands for whole pools. Those for single workers are in workers.py."""

import shlex
import time
from collections import Counter
from functools import partial
from typing import Any

import click

from skyweb import shared_paths
from skyweb.cli import drains, formatting, queue, rollout, workers
from skyweb.cli.options import DURATION, confirm_losses, connect, ignored_yes_option, output_option, yes_option
from skyweb.cli.output import notice, print_json, print_table, shorten, strip_controls
from skyweb.cli.overrides import override_options
from skyweb.client import ApiError, Client, ClientError, Pool, TaskFile, Worker, sandboxes
from skyweb.client.task_file import parse_task, read_text
from skyweb.spec import Overrides

DOWN_POLL_INTERVAL = 0.3


@click.group(commands=[workers.logs, workers.join, workers.token, drains.drain, drains.undrain, workers.remove])
def pool() -> None:
    """Create, inspect and remove pools of workers."""


pool.add_command(queue.preemption)


@pool.command()
@click.argument("file", required=False)
@click.option("-p", "--pool", "--pool-name", "pool_name", required=True, metavar="NAME", help="The pool's name.")
@click.option("--workers", "size", type=click.IntRange(min=0), help="Fix the pool's size at this many workers.")
@click.option(
    "--mode", type=click.Choice(["rolling", "blue_green"]), help="How an update replaces workers. Default: rolling."
)
@click.option("--workspace", help="The workspace that a new pool belongs to.")
@click.option("--health-check", metavar="SCRIPT", help="A script that must pass for a worker to get new jobs.")
@click.option("--health-interval", metavar="DURATION", help="How often the health check runs, such as 30s or 5m.")
@click.option("--real-home/--no-real-home", default=None, help="Run scripts in the job user's real home folder.")
@click.option(
    "--on-demand-base", type=click.IntRange(min=0), metavar="N", help="Keep N of a spot pool's workers on-demand."
)
@click.option(
    "--on-demand-fallback/--no-on-demand-fallback",
    default=None,
    help="Rent on-demand machines while spot ones are unavailable.",
)
@override_options
@click.option(
    "-d", "--detach-run", "--async", is_flag=True, expose_value=False, help="Ignored. Accepted because sky has it."
)
@rollout.wait_options
@output_option
@ignored_yes_option
def apply(
    file: str | None,
    pool_name: str,
    size: int | None,
    overrides: Overrides,
    wait: bool,
    timeout: float | None,
    as_json: bool,
    **choices: Any,
) -> None:
    """Create or update a pool from its file, or resize it.

    To resize, give --workers and no FILE. Without --wait, the command does not wait for workers to start.
    """
    rollout.check_wait_options(wait, timeout)
    if overrides.name:
        raise click.UsageError("A pool is named with -p, not --name.")
    if file:
        task = TaskFile.read(file)
        parse_task(task, overrides, as_pool=True)  # Report a bad file before any problem with the server.
        reply = connect().apply_pool(pool_name, task, overrides, workers=size, **choices)
    elif size is None or any(choices.values()) or overrides != Overrides():
        raise click.UsageError("Give a pool's FILE. To resize the pool, give --workers and nothing else.")
    else:
        reply = connect().resize_pool(pool_name, size)
    noun = "worker" if reply["min_workers"] == reply["max_workers"] == 1 else "workers"
    where = f", for {_size(reply)} {noun} on {reply['infra']}" if reply["infra"] else ""
    notice(f"Pool {pool_name} is at version {reply['version']}{where}. Jobs can be sent now, with --pool {pool_name}.")
    _finish_change(reply, wait, timeout, as_json)


@pool.command()
@click.argument("name")
@click.option("--to", type=click.IntRange(min=1), metavar="VERSION", help="Default: the last version that served.")
@rollout.wait_options
@output_option
@ignored_yes_option
def rollback(name: str, to: int | None, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Go back to an earlier version of a pool.

    Its workers that are still there take all jobs at once. Those of later versions finish their jobs, and take no more.
    """
    rollout.check_wait_options(wait, timeout)
    reply = connect().rollback_pool(name, to=to)
    notice(f"Pool {name} is back at version {reply['version']}.")
    _finish_change(reply, wait, timeout, as_json)


@pool.command()
@click.argument("name")
@click.option("--workspace", help="The workspace that the pool belongs to.")
@output_option
def create(name: str, workspace: str | None, as_json: bool) -> None:
    """Create an empty pool that machines join by hand."""
    client = connect()
    reply = client.create_pool(name, workspace=workspace)
    notice(f"Created pool {reply['name']}.")
    if as_json:
        print_json(reply)
    else:
        workers.print_join_command(client.create_join_token(name))


@pool.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("-a", "--all", is_flag=True, expose_value=False, help="Ignored. Accepted because sky has it.")
@click.option("-v", "--verbose", is_flag=True, help="Also show each worker's address, job user, limits and sandbox.")
@output_option
def status(names: tuple[str, ...], verbose: bool, as_json: bool) -> None:
    """List the pools and their workers.

    With a NAME or --verbose, also list the variables in force.
    """
    client = connect()
    pools = [client.pool(name) for name in names] or client.pools()
    if as_json:
        print_json(pools[0] if len(names) == 1 else {"pools": pools})
        return
    if not pools:
        notice("No pools yet. Make one with `skyweb pool apply -p NAME FILE`.")
        return
    print_table(["POOL", "STATUS", "VERSION", "WORKSPACE", "INFRA", "SIZE", "WORKERS"], map(_pool_row, pools))
    if rows := [_worker_row(each["name"], worker, verbose) for each in pools for worker in each["workers"]]:
        more = ["ADDRESS", "JOB USER", "LIMITS", "SANDBOX"] if verbose else []
        headings = ["POOL", "WORKER", "STATUS", "VERSION", "HOST", "FREE CPUS", "FREE GIB", "FREE GPUS", "USED BY"]
        click.echo()
        print_table([*headings, *more, "DETAILS"], rows)
    for each in pools:
        if (names or verbose) and (variables := _variable_lines(each)):
            click.echo(strip_controls("\n".join(["", f"Variables in force in pool {each['name']}:", *variables])))
        if (progress := each.get("rollout")) and progress["status"] != "DONE":  # An older server leaves it out.
            notice("\n".join(["", *rollout.describe(each)]))
        if gone := [fault for fault in each.get("faults", ()) if fault["gone"]]:  # The others are in the table.
            lines = (f"  {one['worker']}, {formatting.age(one['at'])}: {one['reason']}" for one in gone)
            notice("\n".join(["", f"Workers of pool {each['name']} that were at fault, and are gone:", *lines]))
    drains.print_drains(pools)
    if verbose:
        for line in sandboxes.advice(worker for each in pools for worker in each["workers"]):
            notice(f"\n{line}")


@pool.command()
@click.argument("names", nargs=-1, metavar="NAME...")
@click.option("-a", "--all", "all_mine", is_flag=True, help="Remove all your pools. For an admin, all pools.")
@click.option("-p", "--purge", is_flag=True, help="Do not wait for the pool's machines to be cleaned up.")
@click.option("--force", is_flag=True, help="End the pool's unfinished jobs instead of refusing.")
@workers.discard_option
@yes_option
def down(names: tuple[str, ...], all_mine: bool, purge: bool, force: bool, discard_unsaved: bool, yes: bool) -> None:
    """Remove pools and their workers, and wait until they are gone."""
    if bool(names) == all_mine:
        raise click.UsageError("Name the pools, or pass --all.")
    client = connect()
    chosen = list(dict.fromkeys(names)) or _own_pools(client)
    if not chosen:
        notice("You have no pool to bring down.")
        return
    losses = (partial(client.pool_losses, name) for name in chosen)
    confirm_losses(f"Bring down {', '.join(chosen)}?", yes, losses)
    removing, refusals = [], []
    for name in chosen:
        try:
            client.down_pool(name, force=force, purge=purge, discard_unsaved=discard_unsaved)
            removing.append(name)
        except ApiError as error:
            refusals.append(str(error))
    for name in removing:
        _wait_until_gone(client, name)
    if refusals:
        raise ClientError("\n".join(refusals))


@pool.command()
@click.argument("name")
@click.argument("script", required=False)
@click.option("--file", metavar="FILE", help="Read the script from a file.")
@click.option("--interval", type=DURATION, help="How often the health check runs, such as 30s or 5m.")
@click.option("--remove", is_flag=True, help="Remove the health check.")
@output_option
def health(
    name: str, script: str | None, file: str | None, interval: float | None, remove: bool, as_json: bool
) -> None:
    """Show or set a pool's health check.

    Each worker runs SCRIPT at intervals, and gets no new jobs while the script fails.
    """
    if (script is not None) + bool(file) + remove > 1:
        raise click.UsageError("Give only one of SCRIPT, --file and --remove.")
    script = read_text(file) if file else "" if remove else script
    client = connect()
    reply = client.pool(name)
    if script is not None or interval is not None:
        script = reply["health_check"] if script is None else script
        reply = client.set_health_check(name, script, interval=interval or reply["health_interval"])
    if as_json:
        print_json(reply)
    elif reply["health_check"]:
        notice(f"Each worker of pool {name} runs this every {formatting.duration(reply['health_interval'])}:")
        click.echo(strip_controls(reply["health_check"]))
    else:
        notice(f"Pool {name} has no health check.")


@pool.command()
@click.argument("name")
@click.option("--add", metavar="PATH[:ro]", multiple=True, help="Open a path of the workers. Repeat for several.")
@click.option("--remove", metavar="PATH", multiple=True, help="Close a path again. Repeat for several.")
@output_option
def paths(name: str, add: tuple[str, ...], remove: tuple[str, ...], as_json: bool) -> None:
    """Show or change the paths that are open to a pool's jobs.

    A job's sandbox hides the home of the worker's account, /tmp and most of /run. An admin can open paths there.
    Quote a path that starts with ~/, so that it means the home on the worker.
    """
    try:
        added = shared_paths.checked(add)
        removed = set(map(shared_paths.path_of, shared_paths.checked(remove)))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    client = connect()
    reply = client.pool(name)
    if unknown := removed.difference(map(shared_paths.path_of, reply["shared_paths"])):
        raise ClientError(f"Pool {name} has no shared path {min(unknown)}. `skyweb pool paths {name}` lists them.")
    if add or remove:
        kept = [entry for entry in reply["shared_paths"] if shared_paths.path_of(entry) not in removed]
        reply = client.set_shared_paths(name, shared_paths.merged(kept, added))
    if as_json:
        print_json(reply)
    elif reply["shared_paths"]:
        notice(f"Jobs that start in pool {name} can reach:")
        click.echo(strip_controls("\n".join(reply["shared_paths"])))
        if any(path.startswith("~") for path in reply["shared_paths"]):
            notice("~ is the home of the worker's account. A job has its own ~, so it must use the full path.")
    else:
        notice(f"Pool {name} has no shared paths.")


def _finish_change(reply: Pool, wait: bool, timeout: float | None, as_json: bool) -> None:
    if wait:
        rollout.wait_and_exit(connect(), reply, timeout, as_json)
        return
    if as_json:
        print_json(reply)
    notice(f"Watch it with `skyweb pool status {reply['name']}` and `skyweb pool logs {reply['name']}`.")


def _own_pools(client: Client) -> list[str]:
    me = client.request("GET", "/me")
    pools = [each for each in client.pools() if each["name"] != "default"]
    return [each["name"] for each in pools if me["role"] == "admin" or each["owner"] == me["username"]]


def _wait_until_gone(client: Client, name: str) -> None:
    shown = set()
    while True:
        try:
            remaining = client.pool(name)["workers"]
        except ApiError as error:
            if error.status != 404:
                raise
            notice(f"Pool {name} is down.")
            return
        for message in map(_removal_status, remaining):
            if message not in shown:
                shown.add(message)
                notice(message)
        time.sleep(DOWN_POLL_INTERVAL)


def _removal_status(worker: Worker) -> str:
    if worker["used_by"]:
        return f"Waiting for job {formatting.id_ranges(worker['used_by'])} to stop on worker {worker['name']}."
    if until := worker.get("kept_until"):
        return (
            f"Worker {worker['name']} holds an output that is not saved yet, and is kept for it until"
            f" {formatting.local_time(until)}. --discard-unsaved gives up on it."
        )
    if problem := worker.get("removal_problem"):  # An older server leaves this field out.
        return f"Worker {worker['name']} cannot be removed yet, and --purge gives up on it. {problem}"
    return f"Waiting for worker {worker['name']} to be removed."


def _pool_row(pool: Pool) -> list[object]:
    updating = pool["serving_version"] not in (None, pool["version"])
    version = f"{pool['serving_version']} -> {pool['version']}" if updating else pool["version"]
    counts = formatting.status_counts(Counter(worker["status"] for worker in pool["workers"])) or "0"
    size = pool["infra"] and _size(pool)
    return [pool["name"], pool["status"], version, pool["workspace"], pool["infra"] or "by hand", size, counts]


def _variable_lines(pool: Pool) -> list[str]:
    envs, secret_names = pool.get("envs", {}), pool.get("secret_names") or ()  # An older server leaves them out.
    lines = [f"{name}={shlex.quote(value)}" for name, value in envs.items()]
    return [f"  {line}" for line in (*lines, *(f"{name} is a secret" for name in secret_names))]


def _size(pool: Pool) -> str:
    min_workers, max_workers = pool["min_workers"], pool["max_workers"]
    return str(max_workers) if min_workers == max_workers else f"{min_workers}-{max_workers}"


def _worker_row(pool_name: str, worker: Worker, verbose: bool) -> list[object]:
    models = ", ".join(dict.fromkeys(gpu["name"] for gpu in worker["gpus"]))
    free = [
        _free_of_total(worker["free_cpus"], worker["cpus"]),
        _free_of_total(round(worker["free_memory"], 1), round(worker["memory"], 1)),
        models and f"{_free_of_total(worker['free_gpus'], len(worker['gpus']))} {models}",
    ]
    return [
        pool_name,
        worker["name"],
        worker["status"],
        worker["version"],
        worker["host"],
        *(["", "", ""] if worker["status"] in ("PROVISIONING", "FAILED") else free),
        shorten(formatting.id_ranges(worker["used_by"]), 40),
        *([worker["address"], worker["job_user"], worker["limits"], _sandbox(worker)] if verbose else []),
        worker["detail"],
    ]


def _sandbox(worker: Worker) -> str:
    return "; ".join(filter(None, (worker.get("sandbox"), sandboxes.restrictions(worker))))


def _free_of_total(free: float, total: float) -> str:
    return f"{round(free, 2):g}/{round(total, 2):g}"
