"""`skyweb jobs wait` and `skyweb jobs cancel`."""

import sys
from typing import Any

import click

from skyweb.cli import exit_codes, formatting
from skyweb.cli.options import DURATION, TARGET, confirm, connect, output_option, targets_argument, yes_option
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


@click.command()
@click.argument("targets", nargs=-1, type=TARGET, metavar="[ID]...")
@click.option("-n", "--name", help="Cancel the jobs with this name.")
@click.option("-p", "--pool", help="Cancel the jobs in this pool.")
@click.option("-a", "--all", "all_mine", is_flag=True, help="Cancel all your jobs.")
@click.option("-u", "--all-users", is_flag=True, help="Cancel everyone's jobs.")
@yes_option
@output_option
def cancel(targets: tuple[Target, ...], yes: bool, as_json: bool, **choice: Any) -> None:
    """Cancel jobs or arrays.

    An ID is a job's, such as 12, or an array's, such as A12. Give IDs, or one of the options that select jobs.
    """
    if sum(map(bool, (targets, *choice.values()))) != 1:
        raise click.UsageError("Give exactly one of IDs, --name, --pool, --all and --all-users.")
    client = connect()
    scopes = {
        "pool": f"the jobs in pool {choice['pool']!r}",
        "all_mine": "all your jobs",
        "all_users": "everyone's jobs",
    }
    for option, scope in scopes.items():
        if choice[option]:
            confirm(f"Cancel {scope}?", yes)
    reply = client.cancel(*targets, **choice)
    if as_json:
        print_json(reply)
    if reply["job_ids"]:
        notice(
            f"Cancelling {formatting.counted(len(reply['job_ids']), 'job')}: {formatting.id_ranges(reply['job_ids'])}."
        )
    if reply["already_ended"]:
        notice(f"{formatting.counted(reply['already_ended'], 'job')} had already ended.")
    if retries := " ".join(map(str, reply.get("running_retries", []))):
        notice(f"A retry has not ended. To cancel it too, run `skyweb jobs cancel {retries}`.")
    if not (reply["job_ids"] or reply["already_ended"]):
        notice("No unfinished job matches, so nothing was cancelled.")
