"""`skyweb jobs outputs`, `skyweb jobs snapshots` and `skyweb jobs download`."""

from pathlib import Path

import click

from skyweb.cli import arrays, formatting
from skyweb.cli.options import TARGET, confirm, connect, job_argument, output_option, yes_option
from skyweb.cli.output import Reply, print_list, report
from skyweb.client import Target
from skyweb.sizes import size_text

NOTHING_SAVED = "Job {} has saved no files. A job saves what it writes in $SKYWEB_OUTPUT."

task_option = click.option("--task", help="Only this task's output, by name or by number from 0.")
from_option = click.option(
    "--from", "snapshot", type=click.IntRange(min=0), metavar="SNAPSHOT", help="An id from `skyweb jobs snapshots`."
)


@click.command()
@job_argument
@task_option
@from_option
@click.option("--delete", is_flag=True, help="Delete an ended job's whole output, also what is still on a worker.")
@yes_option
@output_option
def outputs(job_id: int, task: str | None, snapshot: int | None, delete: bool, yes: bool, as_json: bool) -> None:
    """List or delete the files that a job saved in $SKYWEB_OUTPUT."""
    if delete:
        if task is not None or snapshot is not None:
            raise click.UsageError("--delete takes all of the job's output. Leave out --task and --from.")
        confirm(f"Delete the output of job {job_id} for good?", yes)
        reply = connect().request("DELETE", f"/jobs/{job_id}/outputs")
        report(reply, as_json, f"Deleted the output of job {job_id}, which took {size_text(reply['freed'])}.")
        return
    listing = connect().outputs(job_id, task=task, snapshot=snapshot)
    print_list(listing, as_json, map(_row, listing["files"]), NOTHING_SAVED.format(job_id))


@click.command()
@job_argument
@task_option
@output_option
def snapshots(job_id: int, task: str | None, as_json: bool) -> None:
    """List the saves of a job's $SKYWEB_OUTPUT that are kept.

    `jobs download`, `jobs outputs` and `jobs retry` take one's id with --from.
    """
    found = connect().snapshots(job_id, task=task)
    print_list({"snapshots": found}, as_json, map(_snapshot_row, found), NOTHING_SAVED.format(job_id))


@click.command()
@click.argument("target", type=TARGET, metavar="ID")
@click.argument("folder", type=click.Path(file_okay=False, readable=False, path_type=Path), metavar="DIR")
@task_option
@from_option
@output_option
def download(target: Target, folder: Path, task: str | None, snapshot: int | None, as_json: bool) -> None:
    """Download a job's saved $SKYWEB_OUTPUT into DIR.

    With an array's id, such as A7, each member gets a folder that is named by its rank. If some have saved nothing, the
    others are downloaded, and the exit code is 1.

    Files in DIR that have the same names are replaced. Only what DIR lacks is fetched, so a second run goes on after
    a break.
    """
    client = connect()
    reply = client.download(target, folder, task=task, snapshot=snapshot)
    if isinstance(target, str):
        arrays.warn_of_versions(client.array(target))
    files = formatting.counted(len(reply["files"]), "file")
    report(reply, as_json, f"Downloaded {files} ({size_text(reply['size'])}) to {folder}.")


def _row(file: Reply) -> Reply:
    size = "link" if file["link"] else size_text(file["size"])
    return {"file": file["path"], "size": size, "modified": formatting.age(file["modified_at"])}


def _snapshot_row(snapshot: Reply) -> Reply:
    attempt, earlier_try = snapshot["attempt"], snapshot["carried_from"]
    return {
        "id": snapshot["snapshot_id"],
        "task": snapshot["task"],
        "attempt": f"{attempt} of job {earlier_try}" if earlier_try else attempt,
        "kind": snapshot["kind"],
        "saved": formatting.age(snapshot["saved_at"]),
        "files": f"{snapshot['files']:,}",
        "size": size_text(snapshot["size"]),
        "retry": "starts here" if snapshot["retry_starts_here"] else None,
    }
