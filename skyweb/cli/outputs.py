"""`skyweb jobs outputs` and `skyweb jobs download`."""

from pathlib import Path

import click

from skyweb.cli import formatting
from skyweb.cli.options import confirm, connect, job_argument, output_option, yes_option
from skyweb.cli.output import Reply, notice, print_list, report
from skyweb.sizes import size_text

task_option = click.option("--task", help="Only this task's output, by name or by number from 0.")


@click.command()
@job_argument
@task_option
@click.option("--delete", is_flag=True, help="Delete an ended job's whole output from the server.")
@yes_option
@output_option
def outputs(job_id: int, task: str | None, delete: bool, yes: bool, as_json: bool) -> None:
    """List or delete the files that a job saved in $SKYWEB_OUTPUT."""
    if delete:
        if task is not None:
            raise click.UsageError("--delete takes the output of all the job's tasks. Leave out --task.")
        confirm(f"Delete the output of job {job_id} for good?", yes)
        reply = connect().request("DELETE", f"/jobs/{job_id}/outputs")
        report(reply, as_json, f"Deleted the output of job {job_id}, which took {size_text(reply['freed'])}.")
        return
    reply = connect().request("GET", f"/jobs/{job_id}/outputs", task=task)
    if reply["error"]:
        notice(f"Warning: the latest save failed: {reply['error']}.")
    if_empty = f"Job {job_id} has saved no files. A job saves what it writes in $SKYWEB_OUTPUT."
    print_list(reply, as_json, map(_row, reply["files"]), if_empty)


@click.command()
@job_argument
@click.argument("folder", type=click.Path(file_okay=False, readable=False, path_type=Path), metavar="DIR")
@task_option
@output_option
def download(job_id: int, folder: Path, task: str | None, as_json: bool) -> None:
    """Download a job's saved $SKYWEB_OUTPUT into DIR.

    Files in DIR that have the same names are replaced.
    """
    reply = connect().download(job_id, folder, task=task)
    files = formatting.counted(len(reply["files"]), "file")
    report(reply, as_json, f"Downloaded {files} ({size_text(reply['size'])}) to {folder}.")


def _row(file: Reply) -> Reply:
    size = "link" if file["link"] else size_text(file["size"])
    return {"file": file["path"], "size": size, "modified": formatting.age(file["modified_at"])}
