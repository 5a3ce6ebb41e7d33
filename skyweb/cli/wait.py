"""`skyweb jobs wait`, and its progress bar."""

import math
import os
import sys
import time
from contextlib import suppress

import click

from skyweb.cli import arrays, exit_codes, formatting
from skyweb.cli.options import DURATION, output_option, targets_argument
from skyweb.cli.output import Reply, notice, print_json, strip_controls, width
from skyweb.client import Client, ClientError, Target

BAR_INTERVAL, LINE_INTERVAL = 1, 10  # Seconds between requests, on a terminal and elsewhere.
# Off a terminal, the seconds between lines: if the counts or the reason have changed, and if they have not.
AFTER_CHANGE, AFTER_NO_CHANGE = 30, 600
MAX_BAR_WIDTH, MIN_BAR_WIDTH = 30, 10


@click.command()
@targets_argument
@click.option("--timeout", type=DURATION, help="Stop waiting after this long, such as 90s or 4h, and exit with 101.")
@output_option
def wait(targets: tuple[Target, ...], timeout: float | None, as_json: bool) -> None:
    """Wait until jobs or arrays have ended, and show their progress.

    An ID is a job's, such as 12, or an array's, such as A12. The exit code is 0 if all the jobs succeeded, 103 if any
    was cancelled, and otherwise 100.
    """
    display = Bar() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else Lines()
    client = Client(on_notice=display.say)
    try:
        reply = client.wait(*targets, timeout=timeout, on_update=display.update, interval=display.interval)
    except KeyboardInterrupt:
        notice(f"\nNo longer waiting. The jobs go on; `skyweb jobs cancel {' '.join(map(str, targets))}` stops them.")
        sys.exit(exit_codes.UNFINISHED)
    finally:
        display.clear()
    counts = formatting.status_counts(reply["status_counts"])
    if as_json:
        print_json(reply)
    if not reply["done"]:
        notice(f"Timed out: {counts or 'the server did not answer'}. {reply.get('pending_reason') or ''}".rstrip())
        sys.exit(exit_codes.UNFINISHED)
    codes = {exit_codes.code_for(status) for status, count in reply["status_counts"].items() if count}
    if len(targets) == 1 and isinstance(targets[0], int):
        job = client.job(targets[0])
        notice(formatting.outcome(job["job_id"], job["status"], formatting.failure(job)))
    else:
        notice(f"All have ended: {counts}.")
        _explain(client, [target for target in dict.fromkeys(targets) if isinstance(target, str)])
    sys.exit(max(codes, default=0))


class Lines:
    """Prints a plain line now and then, for a log file."""

    interval = LINE_INTERVAL

    def __init__(self) -> None:
        self._printed_at = -math.inf
        self._printed: object = None

    def update(self, reply: Reply) -> None:
        state = reply["status_counts"], reply["pending_reason"]
        if time.monotonic() - self._printed_at >= (AFTER_NO_CHANGE if state == self._printed else AFTER_CHANGE):
            self._printed_at, self._printed = time.monotonic(), state
            notice(_text(reply))

    def say(self, text: str) -> None:
        self.clear()
        notice(text)

    def clear(self) -> None:
        pass


class Bar(Lines):
    """Redraws one line of the terminal."""

    interval = BAR_INTERVAL

    def update(self, reply: Reply) -> None:
        with suppress(OSError):
            if os.tcgetpgrp(sys.stderr.fileno()) != os.getpgrp():
                return  # The command is in the background, and the line belongs to the shell.
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        # A line that fills the last column wraps on some terminals.
        click.echo(f"\r{bar_line(reply, columns - 1)}\x1b[K", err=True, nl=False)
        self._printed = True

    def clear(self) -> None:
        if self._printed:
            click.echo("\r\x1b[K", err=True, nl=False)
        self._printed = False


def bar_line(reply: Reply, columns: int) -> str:
    """Fits the bar and the text into `columns`. The bar gives way first, and then the end of the text."""
    progress, text = reply["progress"], " ".join(strip_controls(_text(reply)).split())
    # The width depends only on the terminal's, so that the bar does not jump as the text changes.
    size = min(MAX_BAR_WIDTH, max(MIN_BAR_WIDTH, columns - 80))
    if progress["total"] > 1 and columns >= 50 and not (reply["pending_reason"] and size + 3 + width(text) > columns):
        filled = size * progress["done"] // progress["total"]
        failed = min(filled, math.ceil(size * progress["failed"] / progress["total"]))
        text = f"[{'#' * (filled - failed) + 'x' * failed:{size}}] {text}"
    if width(text) <= columns:
        return text
    text = text[:columns]
    while text and width(text) > columns - 3:
        text = text[:-1]
    return f"{text}..."[:columns]


def _text(reply: Reply) -> str:
    progress = reply["progress"]
    summary = formatting.progress(progress) if progress["total"] > 1 else next(iter(reply["status_counts"]))
    return f"{summary}. {reply['pending_reason']}" if reply["pending_reason"] else summary


def _explain(client: Client, names: list[str]) -> None:
    for name in names:
        try:
            array = client.array(name)
        except ClientError as error:  # The exit code must still be that of the jobs.
            notice(f"Could not read the details of {name}: {error}")
        else:
            arrays.warn_of_versions(array)
            arrays.print_failures(array, err=True)
