"""`skyweb jobs retry`."""

import sys
from typing import Any

import click

from skyweb.cli.formatting import counted, id_ranges
from skyweb.cli.launch import follow_job
from skyweb.cli.options import NAME, connect, output_option, targets_argument
from skyweb.cli.output import notice, print_json
from skyweb.cli.overrides import override_options
from skyweb.client import Client, Submitted, Target

MAX_NOTES = 10


@click.command()
@targets_argument
@click.option("--fresh", is_flag=True, help="Start from nothing, with a new task id.")
@click.option("--resume", is_flag=True, help="Go on from the saved output even though variables or code change.")
@click.option("--from", "snapshot", type=click.IntRange(min=0), metavar="SNAPSHOT", help="Go back to this snapshot.")
@click.option("--with-dependents", is_flag=True, help="Also retry the jobs that were cancelled because of these.")
@click.option("--worker", type=NAME, help="Retry only the jobs that failed on this worker.")
@click.option("--file", metavar="FILE", help="Run this task file, without the first launch's flags.")
@click.option("-p", "--pool", help="The pool to run in. With '', any pool that fits.")
@override_options
@click.option("--follow/--detach-run", " /-d", help="Follow the new job's log, or print its id (the default).")
@output_option
@click.option("-y", "--yes", "never_ask", is_flag=True, help="Do not ask whether to retry cancelled dependents.")
def retry(targets: tuple[Target, ...], follow: bool, as_json: bool, never_ask: bool, **options: Any) -> None:
    """Continue a failed or cancelled job, or an array's.

    The new job goes on from the stage that failed and from its saved output, with the same SKYPILOT_TASK_ID. A job
    that succeeded starts from nothing. Options override the task file, as at a launch.
    """
    client = connect()
    reply = client.retry(*targets, command_line=["skyweb", *sys.argv[1:]], **options)
    ids = reply["job_ids"]
    _report(client, reply)
    if as_json:
        print_json(reply)
    elif not (follow and len(ids) == 1):
        click.echo("\n".join(map(str, ids)))
    may_ask = not (never_ask or as_json) and sys.stdin.isatty() and sys.stderr.isatty()
    _offer_dependents(client, reply.get("cancelled_dependents", []), may_ask, options["fresh"])
    if follow and len(ids) == 1:
        follow_job(client, ids[0], as_json)


def _report(client: Client, reply: Submitted) -> None:
    ids, notes = reply["job_ids"], reply.get("notes", [])
    for note in notes if len(notes) <= MAX_NOTES else [*notes[: MAX_NOTES - 1], "...", notes[-1]]:
        notice(note)
    if len(ids) == 1:
        notice(f"Follow it with `skyweb jobs logs {ids[0]}`.")
    elif array := reply["array"] and client.job(ids[0])["array"]:
        notice(f"Retrying {counted(len(ids), 'job')} of array {array}: {id_ranges(ids)}.")
        notice(f"See them with `skyweb jobs queue --array {array}`; `jobs wait` and `jobs cancel` take {array} too.")


def _offer_dependents(client: Client, dependents: list[Target], may_ask: bool, fresh: bool) -> None:
    if not dependents:
        return
    names = " ".join(map(str, dependents))
    if may_ask and click.confirm(f"Cancelled because of this: {names}. Retry those too?", default=True, err=True):
        _report(client, client.retry(*dependents, fresh=fresh))
    else:
        notice(f"Cancelled because of this: {names}. To bring those back, run `skyweb jobs retry {names}`.")
