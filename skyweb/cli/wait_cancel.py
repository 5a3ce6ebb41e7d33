"""`skyweb jobs wait`."""

import sys

import click

from skyweb.cli import exit_codes, formatting
from skyweb.cli.options import DURATION, connect, output_option, targets_argument
from skyweb.cli.output import notice, print_json
from skyweb.client import Target


@click.command()
@targets_argument
@click.option("--timeout", type=DURATION, help="Stop waiting after this long, such as 90s or 4h, and exit with 101.")
@output_option
def wait(targets: tuple[Target, ...], timeout: float | None, as_json: bool) -> None:
    """Wait until jobs or arrays have ended.

    An ID is a job's, such as 12, or an array's, such as A12. The exit code is 0 if all the jobs succeeded, 103 if any
    was cancelled, and otherwise 100.
    """
    client = connect()
    try:
        reply = client.wait(*targets, timeout=timeout)
    except KeyboardInterrupt:
        notice(f"\nNo longer waiting. The jobs go on; `skyweb jobs cancel {' '.join(map(str, targets))}` stops them.")
        sys.exit(exit_codes.UNFINISHED)
    counts = formatting.status_counts(reply["status_counts"])
    if as_json:
        print_json(reply)
    if not reply["done"]:
        notice(f"Timed out: {counts or 'the server did not answer'}.")
        sys.exit(exit_codes.UNFINISHED)
    code = max((exit_codes.code_for(status) for status, count in reply["status_counts"].items() if count), default=0)
    if len(targets) == 1 and isinstance(targets[0], int):
        job = client.job(targets[0])
        notice(formatting.outcome(job["job_id"], job["status"], job["failure_reason"]))
    else:
        notice(f"All have ended: {counts}.")
    sys.exit(code)
