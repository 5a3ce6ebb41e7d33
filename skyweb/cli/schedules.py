"""`skyweb schedules`: recurring launches."""

import sys
from collections.abc import Callable
from typing import Any

import click

from skyweb.cli.formatting import local_time
from skyweb.cli.launch import LaunchCommand, file_or_command, task_from
from skyweb.cli.options import ListingGroup, confirm, connect, ignored_yes_option, output_option, yes_option
from skyweb.cli.output import Reply, notice, print_fields, print_json, print_list, print_table, report
from skyweb.cli.overrides import override_options
from skyweb.client import Overrides

CRON_HELP = "Minute, hour, day, month and day of week: '30 2 * * MON-FRI'."
id_argument = click.argument("number", type=click.IntRange(1, 10**18), metavar="ID")


@click.group(cls=ListingGroup)
def schedules() -> None:
    """Manage schedules, which launch a task file at recurring times."""


def schedule_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--workspace", help="The workspace that its jobs belong to."),
        click.option("--num-jobs", type=click.IntRange(min=1), help="Launch an array of this many jobs each time."),
        click.option("-p", "--pool", help="The pool to run in."),
        click.option(
            "--missed",
            type=click.Choice(["once", "skip"]),
            help="After downtime, launch one missed run or none. A new schedule launches one.",
        ),
        click.option(
            "--overlap",
            type=click.Choice(["skip", "allow", "replace"]),
            help="What to do if the previous run has not ended. A new schedule skips.",
        ),
        click.option("--time-zone", help="The time zone of --cron, such as Europe/Berlin. A new schedule has UTC."),
    ):
        command = option(command)
    return command


@schedules.command(cls=LaunchCommand)
@click.argument("words", nargs=-1, required=True, metavar="FILE|COMMAND...")
@click.option("--cron", required=True, help=CRON_HELP)
@schedule_options
@override_options
@output_option
@ignored_yes_option
def create(words: tuple[str, ...], overrides: Overrides, as_json: bool, **choices: Any) -> None:
    """Create a schedule for a task file or a command.

    The workdir is uploaded now, and every run uses that copy.
    """
    task = task_from(words, overrides)
    reply = connect().create_schedule(task, overrides, command_line=["skyweb", *sys.argv[1:]], **choices)
    report(reply, as_json, f"Made schedule {reply['schedule_id']}. It first runs at {local_time(reply['next_at'])}.")


@schedules.command(cls=LaunchCommand)
@id_argument
@click.argument("words", nargs=-1, metavar="[FILE|COMMAND...]")
@click.option("--cron", help=CRON_HELP)
@schedule_options
@click.option("--unset", multiple=True, metavar="NAME", help="Remove a setting: gpus, pool, envs.LR or secrets.KEY.")
@override_options
@output_option
@ignored_yes_option
def update(number: int, words: tuple[str, ...], overrides: Overrides, as_json: bool, **choices: Any) -> None:
    """Change a schedule. It keeps its runs, and all that you do not give.

    A new file's local paths are uploaded now, and so is a new --workdir. Earlier options still override the file.
    """
    if not (words or overrides != Overrides() or any(one not in (None, ()) for one in choices.values())):
        raise click.UsageError("Give a file, a command or an option to change, such as --cron.")
    task = file_or_command(words, click.get_current_context().meta["has_dashes"]) if words else None
    reply = connect().update_schedule(number, task, overrides, command_line=["skyweb", *sys.argv[1:]], **choices)
    when = f"It next runs at {local_time(reply['next_at'])}." if reply["next_at"] else "It is paused."
    report(reply, as_json, f"Saved schedule {number} ({reply['name']}). {when}")


@schedules.command("list")
@output_option
def list_schedules(as_json: bool) -> None:
    """List the schedules of your workspaces."""
    reply = connect().read_all("/schedules")
    if_empty = "No schedules yet. Make one with `skyweb schedules create FILE --cron '0 2 * * *'`."
    print_list(reply, as_json, map(_summary, reply["schedules"]), if_empty)
    for one in [] if as_json else reply["schedules"]:
        if one["refusal"]:
            notice(f"The last launch of schedule {one['schedule_id']} ({one['name']}) was refused: {one['refusal']}")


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
    fields = {key.title(): reply[key] for key in ("workspace", "pool", "overlap", "missed", "refusal")}
    flags = reply["overrides"] | {"num_jobs": reply["num_jobs"]}
    settings = [f"{name}={value}" for name, value in flags.items() if value is not None and not isinstance(value, dict)]
    settings += [f"{name}.{key}={value}" for name in ("envs", "sweep") for key, value in flags.get(name, {}).items()]
    fields["Settings"] = ", ".join([*settings, *(f"secrets.{name}" for name in reply["secret_names"])])
    fields["Edited"] = reply["edited_by"] and f"by {reply['edited_by']}, at {local_time(reply['edited_at'])}"
    print_fields(_summary(reply) | fields)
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
    client = connect()
    for loss in client.request("GET", f"/schedules/{number}/losses")["warnings"]:
        notice(loss)
    confirm(f"Delete schedule {number}?", yes)
    client.delete_schedule(number)
    notice(f"Deleted schedule {number}.")


def _summary(schedule: Reply) -> dict[str, object]:
    last = schedule["last_run"]
    return {
        "ID": schedule["schedule_id"],
        **{key.replace("_", " ").capitalize(): schedule[key] for key in ("name", "user", "cron", "time_zone")},
        "Next run": local_time(schedule["next_at"]) or "paused",
        "Last run": last and f"{last['outcome']} {last['target'] or ''}",
    }
