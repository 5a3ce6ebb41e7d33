"""Commands about the queue: priority, hold, why a job waits, limits and preemption."""

import click

from skyweb.cli import formatting
from skyweb.cli.options import (
    ListingGroup,
    connect,
    job_argument,
    name_argument,
    number_or_none,
    output_option,
    targets_argument,
)
from skyweb.cli.output import Reply, notice, print_fields, print_json, print_list, print_table, report
from skyweb.client import Target

LIMITS = ("weight", "max_gpus", "max_jobs", "max_priority")


@click.command()
@targets_argument
@click.option("--to", "level", type=int, required=True, help="From -1000 to 1000. Higher starts first.")
@output_option
def priority(targets: tuple[Target, ...], level: int, as_json: bool) -> None:
    """Change the priority of waiting jobs or arrays."""
    _change("priority", targets, f"Set the priority to {level} for", as_json, priority=level)


@click.command()
@targets_argument
@output_option
def hold(targets: tuple[Target, ...], as_json: bool) -> None:
    """Keep waiting jobs or arrays from starting."""
    _change("hold", targets, "Holding", as_json)


@click.command()
@targets_argument
@output_option
def release(targets: tuple[Target, ...], as_json: bool) -> None:
    """Let held jobs or arrays start."""
    _change("release", targets, "Released", as_json)


@click.command()
@job_argument
@output_option
def why(job_id: int, as_json: bool) -> None:
    """Show why a job waits: its place in the queue, and what each worker lacks."""
    reply = connect().request("GET", f"/jobs/{job_id}/why")
    if as_json:
        print_json(reply)
        return
    place = reply["place"] or ("further back than 1,000" if reply["queued"] else None)
    print_fields({"Status": reply["status"], "Reason": reply["reason"] or "It does not wait.", "Place": place})
    if workers := reply["workers"]:
        click.echo()
        rows = ([one["name"], one["held_for"], "; ".join(one["missing"]) or "it has room"] for one in workers)
        print_table(["WORKER", "KEPT FOR", "DETAILS"], rows)
    if unshown := reply["worker_count"] - len(workers):
        notice(f"{formatting.counted(unshown, 'more worker')} not shown.")


@click.group(cls=ListingGroup)
def limits() -> None:
    """Weights, caps and the highest priority, for users and workspaces."""


@limits.command("list")
@output_option
def list_limits(as_json: bool) -> None:
    """List the limits that bear on you; for an admin, all."""
    reply = connect().request("GET", "/limits")
    print_list(
        reply, as_json, map(_row, reply["limits"]), "No limits are set. An admin sets them with `skyweb limits set`."
    )


@limits.command("set")
@click.option("--user", help="With neither this nor --workspace: each user who has no such value of their own.")
@click.option("--workspace", help="For all its jobs together.")
@click.option("--weight", metavar="N", help="Twice the weight gets twice the share.")
@click.option("--max-gpus", metavar="N", help="GPUs held at once, in all pools.")
@click.option("--max-jobs", metavar="N", help="Jobs running at once.")
@click.option("--max-priority", metavar="N", help="The highest priority that a member may give.")
@output_option
def set_limits(user: str | None, workspace: str | None, as_json: bool, **given: str | None) -> None:
    """Set limits. `none` takes one away, and those that are left out stay."""
    values = {
        key: number_or_none(text, f"--{key.replace('_', '-')}") for key, text in given.items() if text is not None
    }
    if not values:
        raise click.UsageError("Give at least one of --weight, --max-gpus, --max-jobs and --max-priority.")
    reply = connect().request("PATCH", "/limits", {"user": user, "workspace": workspace, **values})
    report(reply, as_json, f"Saved the limits for {reply['for']}.")


@click.command()
@name_argument
@click.argument("enabled", type=bool, metavar="on|off")
@output_option
def preemption(name: str, enabled: bool, as_json: bool) -> None:
    """Let higher priorities evict the pool's preemptible jobs."""
    reply = connect().request("PUT", f"/pools/{name}/preemption", {"enabled": enabled})
    report(reply, as_json, f"Preemption is {'on' if enabled else 'off'} in pool {reply['name']}.")


def _change(route: str, targets: tuple[Target, ...], done: str, as_json: bool, **more: int) -> None:
    reply = connect().request("POST", f"/jobs/{route}", {"job_ids": targets, **more})
    jobs = f"{formatting.counted(len(reply['job_ids']), 'job')}: {formatting.id_ranges(reply['job_ids'])}"
    others = f" {reply['not_waiting']} had already started or ended." * bool(reply["not_waiting"])
    report(reply, as_json, f"{done} {jobs}.{others}")


def _row(limit: Reply) -> Reply:
    amounts = {key.replace("_", " "): None if limit[key] is None else f"{limit[key]:.10g}" for key in LIMITS}
    return {"for": limit["for"], **amounts}
