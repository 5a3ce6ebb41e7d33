"""`skyweb jobs logs`."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from skyweb.cli import exit_codes
from skyweb.cli.job_list import print_events
from skyweb.cli.log_printer import follow_until_end, show_log
from skyweb.cli.options import JOB_ID, connect, ignored_refresh_option, output_option
from skyweb.cli.output import notice, print_json, strip_controls
from skyweb.client import Client, LogChunk
from skyweb.client.replies import LogMatch


@click.command()
@click.argument("job_id", type=JOB_ID, required=False, metavar="[ID]")
@click.argument("stage", required=False, metavar="[TASK]")
@click.option("-n", "--name", help="Show your latest job with this name.")
@click.option("--follow/--no-follow", default=True, help="Keep printing until the job ends (the default).")
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Start from the last N lines; 0 means all.")
@click.option("--task", help="Only this task, by name or by number from 0.")
@click.option("--attempt", type=click.IntRange(min=1), help="Only this attempt, counted from 1.")
@click.option("--node", type=click.IntRange(min=0), help="Only the node with this rank.")
@click.option("--search", metavar="TEXT", help="Print the lines of the newest selected log that show TEXT.")
@click.option("-s", "--sync-down", is_flag=True, help="Save the log as one file for each task, attempt and node.")
@click.option(
    "--dir", "folder", type=click.Path(path_type=Path), help="The folder for --sync-down. Default: ~/sky_logs/job-ID."
)
@click.option("--controller", is_flag=True, help="Show the job's events instead.")
@ignored_refresh_option
@output_option
def logs(job_id: int | None, name: str | None, follow: bool, controller: bool, as_json: bool, **selection: Any) -> None:
    """Show a job's log.

    Without an ID, your latest job is shown. TASK is the same as --task.
    """
    stage, sync_down, folder, text = map(selection.pop, ("stage", "sync_down", "folder", "search"))
    if (job_id is not None and name is not None) or (stage and selection["task"]):
        raise click.UsageError("Give an ID or --name, and a TASK or --task, not both.")
    if folder and not sync_down:
        raise click.UsageError("--dir goes with --sync-down.")
    if text is not None and (controller or sync_down or selection["tail"] is not None):
        raise click.UsageError("--search reads a whole log. Leave out --controller, --sync-down and --tail.")
    if as_json and not controller and text is None:
        raise click.UsageError("A log has no JSON form. -o json goes with --controller, --search or `jobs show`.")
    if controller and (sync_down or stage or any(value is not None for value in selection.values())):
        raise click.UsageError("--controller shows all events; it takes no option that selects or saves a log.")
    selection |= {"task": stage or selection["task"], "tail": selection["tail"] or None}
    client = connect()
    job_id = _latest_job(client, name) if job_id is None else job_id
    if controller:
        print_events(client.events(job_id), as_json)
    elif text is not None:
        del selection["tail"]
        _print_matches(client.search_log(job_id, text, **selection), as_json)
    elif sync_down:
        _save(client, job_id, folder or Path.home() / "sky_logs" / f"job-{job_id}", selection)
    elif follow:
        sys.exit(follow_until_end(client, job_id, **selection))
    else:
        show_log(client, job_id, follow=False, **selection)


def _latest_job(client: Client, name: str | None) -> int:
    found = client.jobs(limit=1, name=name, user=client.request("GET", "/me")["username"])["jobs"]
    if not found:
        notice(f"Error: You have no job named {name!r}." if name else "Error: You have no jobs yet.")
        sys.exit(exit_codes.NOT_FOUND)
    notice(f"Showing job {found[0]['job_id']} ({found[0]['name']}).")
    return found[0]["job_id"]


def _print_matches(matches: Iterable[LogMatch], as_json: bool) -> None:
    if as_json:
        print_json({"matches": list(matches)})
        return
    match = None
    for match in matches:
        click.echo(strip_controls(match["text"].expandtabs()))
    if not match:
        notice("No line matches.")


def _save(client: Client, job_id: int, folder: Path, selection: dict[str, Any]) -> None:
    client.job(job_id)  # Fetch the job first, so that an unknown id exits with NOT_FOUND.
    saved: set[Path] = set()
    for chunk in client.logs(job_id, **selection):
        if not isinstance(chunk, LogChunk):
            continue
        task_name = re.sub(r"[^A-Za-z0-9_-]+", "_", chunk.task_name)[:80]
        path = folder / f"{chunk.task}-{task_name}.attempt-{chunk.attempt}.node-{chunk.node}.log"
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if path in saved else "wb") as file:
            file.write(chunk.data)
        if path not in saved:
            saved.add(path)
            click.echo(path)
    if not saved:
        notice(f"Job {job_id} has no output to save.")
