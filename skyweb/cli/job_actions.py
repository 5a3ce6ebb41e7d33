"""`skyweb jobs cancel`, `hold`, `release` and `priority`, which act on ids or on all jobs that match filters."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from skyweb.cli import formatting
from skyweb.cli.job_filters import Command, filter_options
from skyweb.cli.options import TARGET, connect, output_option, yes_option
from skyweb.cli.output import Reply, notice, print_json, strip_controls
from skyweb.client import Target

MAX_SHOWN = 10  # Of users, and of ranges of ids.
HOW_TO_CHOOSE = """An ID is a job's, such as 12, or an array's, such as A12. In place of IDs, give filters, all of which
must match. The command then counts the jobs and asks, and acts only on those that it counted."""


def choice_options(command: Command) -> Command:
    for option in (
        output_option,
        yes_option,
        click.option("--dry-run", is_flag=True, help="Show which jobs it would act on, and change nothing."),
        click.option("-a", "--all", "all_mine", is_flag=True, help="All your jobs."),
        filter_options,
        click.argument("targets", nargs=-1, type=TARGET, metavar="[ID]..."),
    ):
        command = option(command)
    return command


@click.command(epilog=HOW_TO_CHOOSE)
@choice_options
def cancel(yes: bool, **options: Any) -> None:
    """Cancel jobs or arrays.

    With no other filter, an admin's --pool means everyone's jobs, and so does --name if no job of the admin's has it.
    """
    # Scripts give these flags alone without -y, so --name never asks, and the others ask only on a terminal.
    match [key for key, value in options.items() if value and key not in ("as_json", "dry_run")]:
        case ["name"]:
            yes = True
        case ["pool" | "all_mine" | "all_users"]:
            yes = yes or not (sys.stdin.isatty() and sys.stderr.isatty())
    reply = _act(connect().cancel, "cancel", "Cancelling", yes=yes, **options)
    if reply["already_ended"]:
        notice(f"{formatting.counted(reply['already_ended'], 'job')} had already ended.")
    if retries := " ".join(map(str, reply["running_retries"])):
        notice(f"A retry has not ended. To cancel it too, run `skyweb jobs cancel {retries}`.")
    if not (reply["job_ids"] or reply["already_ended"]):
        notice("No unfinished job matches, so nothing was cancelled.")


@click.command(epilog=HOW_TO_CHOOSE)
@choice_options
def hold(**options: Any) -> None:
    """Keep waiting jobs or arrays from starting, until `release`."""
    _act(connect().hold, "hold", "Holding", **options)


@click.command(epilog=HOW_TO_CHOOSE)
@choice_options
def release(**options: Any) -> None:
    """Let held jobs or arrays start."""
    _act(connect().release, "release", "Released", **options)


@click.command(epilog=HOW_TO_CHOOSE)
@click.option("--to", "level", type=int, required=True, help="From -1000 to 1000. Higher priorities start first.")
@choice_options
def priority(level: int, **options: Any) -> None:
    """Change the priority of waiting jobs or arrays."""
    verb = f"set the priority to {level} for"
    _act(partial(connect().set_priority, priority=level), verb, verb.capitalize(), **options)


def _act(
    call: Callable[..., Any],
    verb: str,
    done: str,
    targets: tuple[Target, ...],
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **flags: Any,
) -> Reply:
    choice = {name: value for name, value in flags.items() if value}
    if bool(targets) == bool(choice):
        raise click.UsageError("Give either IDs, or --all, --all-users or filters such as --label.")
    if len(choice.keys() & {"user", "all_mine", "all_users"}) > 1:
        raise click.UsageError("Give only one of --user, --all and --all-users.")
    counted = None
    if not (targets or dry_run or yes):
        counted = call(**choice, dry_run=True)
        choice["counted"] = counted["matched"]["counted"]
        if counted["job_ids"]:
            _mention_others(counted)
            _ask(f"{verb.capitalize()} {_jobs(counted)}?")
    reply: Reply = call(*targets, **choice, **({"dry_run": True} if dry_run else {}))
    if as_json:
        print_json(reply)
    if reply["job_ids"]:
        started = f" {reply['not_waiting']:,} had already started or ended." if reply.get("not_waiting") else ""
        ids = _first_few(formatting.id_ranges(reply["job_ids"]).split(", "))
        notice(f"{f'Would {verb}' if dry_run else done} {_jobs(reply)}: {ids}.{started}")
    if not counted:
        _mention_others(reply)
    elif gone := len(counted["job_ids"]) - len(reply["job_ids"]):
        notice(f"{gone:,} of those counted no longer matched.")
    return reply


def _ask(question: str) -> None:
    """Unlike `confirm`, this also needs an answer when there is no terminal."""
    try:
        is_agreed = click.confirm(strip_controls(question), err=True)
    except click.Abort:
        is_agreed = False
    if not is_agreed:
        raise click.ClickException("Nothing was changed. Answer y, or pass -y to skip the question.")


def _jobs(reply: Reply) -> str:
    """Says how many jobs the reply has, and whose they are if filters chose them."""
    jobs = formatting.counted(len(reply["job_ids"]), "job")
    if not reply["matched"]:
        return jobs
    users = reply["matched"]["users"]
    return (
        f"{jobs} of {_first_few([f'{name} ({count:,})' if len(users) > 1 else name for name, count in users.items()])}"
    )


def _mention_others(reply: Reply) -> None:
    if others := reply["matched"] and reply["matched"]["others"]:
        notice(f"This leaves out {formatting.counted(others, 'matching job')} of other users. --all-users adds them.")


def _first_few(words: list[str]) -> str:
    return ", ".join([*words[:MAX_SHOWN], *["..."] * (len(words) > MAX_SHOWN)])
