"""What the commands share: common options, argument types, prompts, and creating the client."""

import io
import math
import re
import sys
from collections.abc import Callable, Iterable
from typing import BinaryIO, cast

import click
from click.types import FuncParamType

from skyweb.cli.output import notice, show_progress
from skyweb.client import ApiError, Client, Target

MAX_STDIN_BYTES = 64 * 1024

output_option = click.option(
    "-o",
    "--output",
    "as_json",
    type=click.Choice(["table", "json"], case_sensitive=False),
    default="table",
    callback=lambda context, option, value: value == "json",
    help="The output format. json prints the API's reply.",
)
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
# These two options do nothing. They are accepted so that scripts written for `sky` keep working.
ignored_yes_option = click.option(
    "-y", "--yes", is_flag=True, expose_value=False, help="Ignored. Accepted because sky has it."
)
ignored_refresh_option = click.option(
    "-r", "--refresh", is_flag=True, expose_value=False, help="Ignored. Accepted because sky has it."
)


class ListingGroup(click.Group):
    """A command group that runs its `list` subcommand when none is given."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if lists else args)


def connect() -> Client:
    context = click.get_current_context(silent=True)
    secret_files = context.params.get("secret_file", ()) if context else ()
    return Client(on_notice=notice, on_progress=show_progress, secret_files=secret_files)


def save_reply(path: str, file: BinaryIO, **query: object) -> None:
    """Downloads an API route's raw body, and only then writes it to `file`, so a failure leaves the file unchanged."""
    with connect()._connection.open("GET", path, query=query) as response:
        content = response.read()
    file.write(content)


def confirm(question: str, yes: bool) -> None:
    """Asks for confirmation and aborts on no. Without a terminal, or with `--yes`, it proceeds without asking."""
    if not yes and sys.stdin.isatty() and sys.stderr.isatty():
        click.confirm(question, abort=True, err=True)


def confirm_losses(question: str, yes: bool, ask_server: Iterable[Callable[[], list[str]]]) -> None:
    """Prints what the server says would be lost, and then asks for confirmation."""
    for losses in ask_server:
        try:
            for loss in losses():
                notice(loss)
        except ApiError as error:
            # The change itself gets the same refusal. An older server has no such route, and answers 404.
            if error.status not in (403, 404, 409):
                raise
    confirm(question, yes)


def read_secret(question: str, twice: bool = False) -> str:
    """Prompts without echo on a terminal. Otherwise reads the next line of stdin."""
    if sys.stdin.isatty():
        return click.prompt(question, hide_input=True, confirmation_prompt=twice, err=True)
    if line := _next_stdin_line():
        return line
    raise click.UsageError(f"{question}: nothing came on stdin. Pipe it in, or run this in a terminal.")


def _next_stdin_line() -> str:
    """Returns the next line as soon as it has arrived, even if the pipe stays open, or "" at the end of input."""
    from skyweb.spec.text import decode_text

    # Keep all the input read so far, and decode it from the start each time, because the byte-order mark that gives the
    # encoding is only on the first line.
    state = click.get_current_context().meta
    data, index = state.get("skyweb.stdin", (b"", 0))
    stdin = cast(io.BufferedIOBase, sys.stdin.buffer)
    while data.count(b"\n") <= index and (chunk := stdin.read1(MAX_STDIN_BYTES - len(data))):
        data += chunk
    state["skyweb.stdin"] = data, index + 1
    lines = decode_text(data, "<stdin>").split("\n")
    return lines[index] if index < len(lines) else ""


def name(text: str) -> str:
    """Checks a name that goes into a URL path, where a slash would select a different route."""
    if not text.strip() or "/" in text:
        raise ValueError("a name cannot be empty or hold a /.")
    return text.strip()


def target(text: str) -> Target:
    if not (found := re.fullmatch(r"(A?)([0-9]{1,18})", text.strip().upper())):
        raise ValueError(f"{text!r} is not an id such as 12, or A12 for an array.")
    return found[0] if found[1] else int(found[2])


def job_id(text: str) -> int:
    if isinstance(found := target(text), str):
        raise ValueError(f"{found} is an array. `skyweb jobs queue --array {found}` lists its jobs.")
    return found


def duration(text: object) -> float:
    from skyweb.spec import parse_duration

    return parse_duration(str(text))


def number_or_none(text: str, place: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    try:
        if math.isfinite(number := float(text)):
            return int(number) if number.is_integer() else number
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is neither a number nor `none`.", param_hint=place)


# Click turns each function's ValueError into a usage error, and shows the function's name as the metavar in --help.
NAME, TARGET, JOB_ID, DURATION = map(FuncParamType, (name, target, job_id, duration))
name_argument = click.argument("name", type=NAME)
job_argument = click.argument("job_id", type=JOB_ID, metavar="ID")
targets_argument = click.argument("targets", nargs=-1, required=True, type=TARGET, metavar="ID...")
