"""`skyweb schedules`: recurring launches."""

import sys
from typing import Any

import click

from skyweb.cli.formatting import local_time
from skyweb.cli.launch import LaunchCommand, task_from
from skyweb.cli.options import ListingGroup, confirm, connect, ignored_yes_option, output_option, yes_option
from skyweb.cli.output import Reply, notice, print_fields, print_json, print_list, print_table, report
from skyweb.cli.overrides import override_options
from skyweb.client import Overrides

id_argument = click.argument("number", type=click.IntRange(1, 10**18), metavar="ID")


@click.group(cls=ListingGroup)
def schedules() -> None:
    """Manage schedules, which launch a task file at recurring times."""


@schedules.command(cls=LaunchCommand)
@click.argument("words", nargs=-1, required=True, metavar="FILE|COMMAND...")
@click.option("--cron", required=True, help="Minute, hour, day, month and day of week: '30 2 * * MON-FRI'.")
@click.option("--time-zone", default="UTC", show_default=True, help="The time zone of --cron, such as Europe/Berlin.")
@click.option(
    "--overlap",
    type=click.Choice(["skip", "allow", "replace"]),
    help="What to do if the previous run has not ended. Default: skip.",
)
@click.option(
    "--missed",
    type=click.Choice(["once", "skip"]),
    help="After downtime, launch one missed run or none. Default: once.",
)
@click.option("-p", "--pool", help="The pool to run in.")
@click.option("--num-jobs", type=click.IntRange(min=1), help="Launch an array of this many jobs each time.")
@click.option("--workspace", help="The workspace that its jobs belong to.")
@override_options
@output_option
@ignored_yes_option
def create(words: tuple[str, ...], overrides: Overrides, as_json: bool, **choices: Any) -> None:
    """Create a schedule for a task file or a command.

    The workdir is uploaded now, and every run uses that copy.
    """
    task = task_from(words, overrides)
    client = connect()
    body = client.prepare(task, overrides, command_line=["skyweb", *sys.argv[1:]])
    reply = client.request("POST", "/schedules", body | {name: one for name, one in choices.items() if one is not None})
    report(reply, as_json, f"Made schedule {reply['schedule_id']}. It first runs at {local_time(reply['next_at'])}.")


@schedules.command("list")
@output_option
def list_schedules(as_json: bool) -> None:
    """List the schedules of your workspaces."""
    reply = connect().read_all("/schedules")
    if_empty = "No schedules yet. Make one with `skyweb schedules create FILE --cron '0 2 * * *'`."
    print_list(reply, as_json, map(_summary, reply["schedules"]), if_empty)


@schedules.command()
@id_argument
@output_option
def show(number: int, as_json: bool) -> None:
    """Show a schedule and its latest runs.

    The list includes runs that were missed, skipped or refused.
    """
    reply = connect().request("GET", f"/schedules/{number}")
    if as_json:
        print_json(reply)
        return
    print_fields(_summary(reply) | {key.title(): reply[key] for key in ("workspace", "overlap", "missed")})
    if runs := [[local_time(run["due_at"]), run["outcome"], run["target"], run["message"]] for run in reply["runs"]]:
        click.echo()
        print_table(["DUE", "OUTCOME", "JOB", "DETAILS"], runs)


@schedules.command()
@id_argument
@output_option
def pause(number: int, as_json: bool) -> None:
    """Pause a schedule. Jobs that it has launched keep running."""
    report(connect().request("PATCH", f"/schedules/{number}", {"paused": True}), as_json, f"Paused schedule {number}.")


@schedules.command()
@id_argument
@output_option
def resume(number: int, as_json: bool) -> None:
    """Resume a paused schedule, from its next due time."""
    reply = connect().request("PATCH", f"/schedules/{number}", {"paused": False})
    report(reply, as_json, f"Schedule {number} next runs at {local_time(reply['next_at'])}.")


@schedules.command()
@id_argument
@yes_option
def delete(number: int, yes: bool) -> None:
    """Delete a schedule. Jobs that it has launched are kept."""
    confirm(f"Delete schedule {number}?", yes)
    connect().request("DELETE", f"/schedules/{number}")
    notice(f"Deleted schedule {number}.")


def _summary(schedule: Reply) -> dict[str, object]:
    last = schedule["last_run"]
    return {
        "ID": schedule["schedule_id"],
        **{key.replace("_", " ").capitalize(): schedule[key] for key in ("name", "user", "cron", "time_zone")},
        "Next run": local_time(schedule["next_at"]) or "paused",
        "Last run": last and f"{last['outcome']} {last['target'] or ''}",
    }
