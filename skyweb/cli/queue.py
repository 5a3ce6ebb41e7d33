"""Commands that control the queue: `jobs why`, `limits` and `pool preemption`."""

import click

from skyweb.cli import formatting
from skyweb.cli.options import (
    ListingGroup,
    connect,
    job_argument,
    name_argument,
    number_or_none,
    output_option,
)
from skyweb.cli.output import Reply, notice, print_fields, print_json, print_list, print_table, report
from skyweb.sizes import size_text

LIMITS = ("weight", "max_gpus", "max_jobs", "max_priority", "max_output_gib")


@click.command()
@job_argument
@output_option
def why(job_id: int, as_json: bool) -> None:
    """Show why a job is waiting.

    This prints the job's place in the queue, and what each worker lacks to run it.
    """
    reply = connect().request("GET", f"/jobs/{job_id}/why")
    if as_json:
        print_json(reply)
        return
    place = reply["place"] or ("further back than 1,000" if reply["queued"] else None)
    print_fields({"Status": reply["status"], "Reason": reply["reason"] or "The job is not waiting.", "Place": place})
    if workers := reply["workers"]:
        click.echo()
        rows = ([one["name"], one["held_for"], "; ".join(one["missing"]) or "it has room"] for one in workers)
        print_table(["WORKER", "RESERVED FOR", "DETAILS"], rows)
    if unshown := reply["worker_count"] - len(workers):
        notice(f"{formatting.counted(unshown, 'more worker')} not shown.")


@click.group(cls=ListingGroup)
def limits() -> None:
    """Manage the fair-share weights and caps of users and workspaces."""


@limits.command("list")
@output_option
def list_limits(as_json: bool) -> None:
    """List the limits that apply to you. Admins see all limits."""
    reply = connect().request("GET", "/limits")
    print_list(
        reply, as_json, map(_row, reply["limits"]), "No limits are set. An admin sets them with `skyweb limits set`."
    )


@limits.command("set")
@click.option("--user", help="Set this user's limits.")
@click.option("--workspace", help="Set limits on all of this workspace's jobs together.")
@click.option("--weight", metavar="N", help="The fair-share weight. Twice the weight gets twice the share.")
@click.option("--max-gpus", metavar="N", help="How many GPUs may be in use at once, across all pools.")
@click.option("--max-jobs", metavar="N", help="How many jobs may run at once.")
@click.option("--max-priority", metavar="N", help="The highest priority that a job may be given.")
@click.option("--max-output-gib", metavar="N", help="How much of the server's disk all outputs together may take.")
@output_option
def set_limits(user: str | None, workspace: str | None, as_json: bool, **given: str | None) -> None:
    """Set the limits of a user or a workspace.

    Without --user or --workspace, this sets the defaults for users who have no value of their own. The value `none`
    removes a limit. Limits that you do not give stay as they are.
    """
    values = {
        key: number_or_none(text, f"--{key.replace('_', '-')}") for key, text in given.items() if text is not None
    }
    if not values:
        raise click.UsageError(
            "Give at least one of --weight, --max-gpus, --max-jobs, --max-priority and --max-output-gib."
        )
    reply = connect().request("PATCH", "/limits", {"user": user, "workspace": workspace, **values})
    report(reply, as_json, f"Saved the limits for {reply['for']}.")


@click.command()
@name_argument
@click.argument("enabled", type=bool, metavar="on|off")
@output_option
def preemption(name: str, enabled: bool, as_json: bool) -> None:
    """Turn preemption on or off for a pool.

    When it is on, a job with a higher priority can evict the pool's preemptible jobs.
    """
    reply = connect().request("PUT", f"/pools/{name}/preemption", {"enabled": enabled})
    report(reply, as_json, f"Preemption is {'on' if enabled else 'off'} in pool {reply['name']}.")


def _row(limit: Reply) -> Reply:
    amounts = {key.replace("_", " "): None if limit[key] is None else f"{limit[key]:.10g}" for key in LIMITS}
    used, whose = limit["output_bytes"], "" if limit["user"] or limit["workspace"] else " (yours)"
    return {"for": limit["for"], **amounts, "outputs now": None if used is None else size_text(used) + whose}
