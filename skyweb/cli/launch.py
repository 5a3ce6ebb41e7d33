"""`skyweb jobs launch`."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from typing import Any, NoReturn

import click

from skyweb.cli.formatting import counted, id_ranges
from skyweb.cli.log_printer import follow_until_end
from skyweb.cli.options import TARGET, connect, ignored_yes_option, output_option
from skyweb.cli.output import Reply, notice, print_json
from skyweb.cli.overrides import override_options
from skyweb.client import Client, TaskFile
from skyweb.client.task_file import local_path, parse_task
from skyweb.spec import Overrides


class LaunchCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["has_dashes"] = "--" in args
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            hint = "If it belongs to the job's command, put `--` before the command."
            raise click.UsageError(f"{error.format_message()} {hint}", ctx) from None


@click.command(cls=LaunchCommand)
@click.argument("words", nargs=-1, required=True, metavar="FILE|COMMAND...")
@click.option(
    "-d", "--detach-run", "--async", "detach", is_flag=True, help="Print the job's id; do not follow its log."
)
@click.option("-p", "--pool", help="The pool to run in.")
@click.option("--num-jobs", type=click.IntRange(min=1), help="Launch an array of this many jobs.")
@click.option("--after", type=TARGET, multiple=True, help="Start once this job or array has succeeded.")
@click.option("--workspace", help="The workspace that the job belongs to.")
@click.option(
    "--dry-run", "--dryrun", is_flag=True, help="Show where the job would run and its price, but do not launch it."
)
@override_options
@output_option
@ignored_yes_option
def launch(words: tuple[str, ...], overrides: Overrides, detach: bool, as_json: bool, **placement: Any) -> None:
    """Submit a task file or a command, and follow its log.

    Put `--` before a command that has options or quoted arguments. Ctrl-C detaches and leaves the job running.
    Options override the task file.
    """
    task = task_from(words, overrides)
    client = connect()
    if placement.pop("dry_run"):
        from skyweb.cli.dry_run import dry_run

        dry_run(client, task, overrides, placement, as_json)
        return
    reply = client.launch(task, overrides, command_line=["skyweb", *sys.argv[1:]], **placement)
    _report(client, reply, follow=not detach, as_json=as_json)


def follow_job(client: Client, job_id: int, as_json: bool) -> NoReturn:
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):  # Keep stdout valid JSON.
        sys.exit(follow_until_end(client, job_id))


def task_from(words: tuple[str, ...], overrides: Overrides) -> TaskFile:
    task = file_or_command(words, click.get_current_context().meta["has_dashes"])
    parse_task(task, overrides)  # Report a bad file before any problem with the server or the login.
    return task


def file_or_command(words: tuple[str, ...], keep_quotes: bool) -> TaskFile:
    first, *rest = words
    if _is_task_file(first):
        if rest:
            raise click.UsageError(f"{first} is a task file, so nothing but options can follow it.")
        return TaskFile.read(first)
    if not " ".join(words).strip(" \t\n-"):
        raise click.UsageError("The command is empty. To pipe a task file in, name /dev/stdin.")
    if not rest and os.path.isdir(local_path(first)) and not shutil.which(first):  # noqa: PTH112
        raise click.UsageError(f"{first} is a folder. Name a task file, or pass --workdir {first} and a command.")
    # The user's shell has removed the quotes, so quote again each word that must stay one argument, such as one with
    # spaces. Leave `$LR`, `&&` and `*` unquoted, so that the job's shell interprets them.
    if keep_quotes:
        rest = [shlex.quote(word) if re.search(r"""^$|[\s'"\\]|(?<!\$)\(""", word) else word for word in rest]
    return TaskFile.for_command(" ".join([first, *rest]))


def _is_task_file(word: str) -> bool:
    path = local_path(word)
    # Path.exists raises an error for a command that is too long to be a file name. os.path.exists returns False.
    exists = os.path.exists(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112
    if not word.strip().lower().endswith((".yaml", ".yml")):
        return exists and not os.access(path, os.X_OK)
    # `python train.py conf.yaml` is a command, while `my tasks/typo.yaml` is a missing file.
    program, *arguments = word.split()
    return exists or not (arguments and (shutil.which(program) or re.search(r"\s-|[=;&|<>\n]|\.(py|sh)\s", word)))


def _report(client: Client, reply: Reply, *, follow: bool, as_json: bool) -> None:
    ids, array = reply["job_ids"], reply["array"]
    if as_json:
        print_json(reply)
    if len(ids) == 1 and follow:
        notice(f"Submitted job {ids[0]}: {client.url}/jobs/{ids[0]}/")
        follow_job(client, ids[0], as_json)
    if len(ids) == 1:
        notice(f"Submitted job {ids[0]}. Follow it with `skyweb jobs logs {ids[0]}`.")
    elif array:
        notice(f"Submitted array {array}: {counted(len(ids), 'job')}, {id_ranges(ids)}.")
        notice(f"See them with `skyweb jobs queue --array {array}`; `jobs wait` and `jobs cancel` take {array} too.")
    else:
        notice(f"Submitted {counted(len(ids), 'job')}: {id_ranges(ids)}.")
    if not as_json:
        click.echo("\n".join(map(str, ids)))
