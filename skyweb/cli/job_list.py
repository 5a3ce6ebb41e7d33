"""`skyweb jobs queue`, `show` and `events`."""

from collections.abc import Sequence
from typing import Any

import click

from skyweb.cli import formatting
from skyweb.cli.arrays import print_array
from skyweb.cli.job_filters import filter_options
from skyweb.cli.options import TARGET, connect, ignored_refresh_option, job_argument, output_option
from skyweb.cli.output import Reply, notice, print_fields, print_json, print_table, strip_controls
from skyweb.client import Target
from skyweb.startup_times import LABELS, format_seconds, parts_of


@click.command()
@filter_options
@click.option("-s", "--skip-finished", is_flag=True, help="Only jobs that have not ended.")
@click.option("--error-key", metavar="KEY", help="With --array, only the jobs in this group of `jobs show A12`.")
@click.option("--failed-on", metavar="WORKER", help="With --array, only the jobs that failed on this worker.")
@click.option("-l", "--limit", type=click.IntRange(min=1), default=50, show_default=True, help="How many jobs to list.")
@click.option("-a", "--all", "unlimited", is_flag=True, help="List all matching jobs, ignoring --limit.")
@click.option("-v", "--verbose", is_flag=True, help="Show more columns, and do not shorten values.")
@ignored_refresh_option
@output_option
def queue(all_users: bool, limit: int, unlimited: bool, verbose: bool, as_json: bool, **filters: Any) -> None:
    """List your jobs, newest first. An array is shown as one row."""
    if all_users and filters["user"]:
        raise click.UsageError("Give --user or --all-users, not both.")
    if (filters["error_key"] or filters["failed_on"]) and not filters["array"]:
        raise click.UsageError("--error-key and --failed-on select among an array's jobs, so give --array too.")
    client = connect()
    if not (all_users or filters["user"] or filters["array"]):
        filters["user"] = client.request("GET", "/me")["username"]
    reply = client.jobs(limit=None if unlimited else limit, group_arrays=not (as_json or filters["array"]), **filters)
    if as_json:
        print_json(reply)
    elif not reply["jobs"]:
        has_others = reply["total_no_filter"] > 0
        notice("No jobs match." if has_others else "No jobs yet. Start one with `skyweb jobs launch FILE`.")
    else:
        _print_jobs(reply["jobs"], verbose, all_users)
        if reply["next"]:
            notice(f"These are the newest {len(reply['jobs']):,}. --all lists the rest.")


@click.command()
@click.argument("target", type=TARGET, metavar="ID")
@click.option("-v", "--verbose", is_flag=True, help="Also print the task file.")
@output_option
def show(target: Target, verbose: bool, as_json: bool) -> None:
    """Describe a job and its attempts, or an array's progress and failures."""
    client = connect()
    reply: Reply = client.array(target) if isinstance(target, str) else client.job(target)
    if as_json:
        print_json(reply)
        return
    if isinstance(target, str):
        print_array(reply)
    else:
        _print_summary(reply)
        _print_tasks(reply["tasks"])
        _print_startup(reply["tasks"])
    if verbose:
        job = client.job(client.jobs(array=target, limit=1)["jobs"][0]["job_id"]) if isinstance(target, str) else reply
        click.echo("\n" + strip_controls(job["yaml"]).rstrip())


@click.command()
@job_argument
@output_option
def events(job_id: int, as_json: bool) -> None:
    """Show what happened to a job, and who did it."""
    print_events(connect().events(job_id), as_json)


def print_events(history: Sequence[Reply], as_json: bool) -> None:
    if as_json:
        print_json({"events": history})
        return
    rows = ([formatting.local_time(e["at"]), e["status"], e["task"], e["actor"], e["message"]] for e in history)
    print_table(["TIME", "STATUS", "TASK", "BY", "EVENT"], rows)


def _print_jobs(jobs: Sequence[Reply], verbose: bool, all_users: bool) -> None:
    lists_members = any(job["array"] and not job["array_counts"] for job in jobs)
    is_wanted = {
        "RANK": lists_members,
        "SWEEP": lists_members and any(job["sweep"] for job in jobs),
        "RETRY OF": lists_members and any(job["retry_of"] for job in jobs),
        "USER": verbose or all_users,
        "WORKSPACE": verbose,
        "POOL": verbose or len({job["pool"] for job in jobs}) > 1,
        "PRIORITY": verbose,
        "RECOVERIES": verbose or any(job["recovery_count"] for job in jobs),
    }
    rows = [_job_row(job, verbose) for job in jobs]
    headings = [heading for heading in rows[0] if is_wanted.get(heading, True)]
    may_shorten = () if verbose else ("NAME", "RESOURCES")
    print_table(headings, ([row[heading] for heading in headings] for row in rows), may_shorten)


def _job_row(job: Reply, verbose: bool) -> dict[str, object]:
    row = {
        "ID": job["job_id"],
        "NAME": job["name"],
        "RANK": job["rank"],
        "SWEEP": formatting.assignments(job["sweep"]),
        "RETRY OF": job["retry_of"],
        **{key.upper(): job[key] for key in ("user", "workspace", "pool", "priority", "resources")},
        "SUBMITTED": (formatting.local_time if verbose else formatting.age)(job["submitted_at"]),
        "DURATION": _duration(job),
        "RECOVERIES": job["recovery_count"],
        "STATUS": job["status"],
        "DETAILS": _details(job),
    }
    whole_array = {"ID": job["array"], "RANK": None, "DURATION": None, "RECOVERIES": None}
    return row | whole_array if job["array_counts"] else row


def _details(job: Reply) -> str:
    reason, counts = formatting.failure(job) or job["pending_reason"] or "", job["array_counts"]
    if not counts:
        return f"Its GPUs went idle {formatting.age(job['idle_since'])}." if job["idle_since"] else reason
    summary = f"{formatting.counted(sum(counts.values()), 'job')}: {formatting.status_counts(counts)}"
    if job["progress"]["done"] < job["progress"]["total"]:
        summary = formatting.progress(job["progress"])
    if job["idle_since"]:
        return f"{summary}. Some have idle GPUs."
    return f"{summary}. {reason}" if reason else summary


def _duration(job_or_task: Reply) -> str | None:
    return job_or_task["start_at"] and formatting.duration(job_or_task["job_duration"])


def _print_summary(job: Reply) -> None:
    print_fields(
        {
            "Job": job["job_id"],
            "Name": job["name"],
            "Status": job["status"],
            "Reason": job["failure_reason"] or job["pending_reason"],
            "Error line": job["error_line"],
            "Save failed": job.get("output_error"),
            "Output": job.get("output_progress"),
            "Not saved yet": " ".join(map(_unsaved_text, job.get("unsaved", ()))),
            "GPUs idle since": formatting.local_time(job["idle_since"]),
            "Exit code": job["exit_code"],
            "Array": job["array"] and f"{job['array']}, rank {job['rank']}",
            "Sweep": formatting.assignments(job["sweep"]),
            "Retry of": job["retry_of"],
            "Continues": job.get("origin"),
            "Latest try": job.get("latest_try"),
            "After": formatting.id_ranges(job["after"]),
            **{key.title(): job[key] for key in ("user", "workspace", "pool", "priority", "resources")},
            "Labels": formatting.assignments(job["labels"]),
            "Submitted": formatting.local_time(job["submitted_at"]),
            "Started": formatting.local_time(job["start_at"]),
            "Ended": formatting.local_time(job["end_at"]),
            "Duration": _duration(job),
            "Cost": formatting.dollars(job.get("cost")),
            "Recoveries": job["recovery_count"],
            "Command": job["command"],
            "Git commit": job["git_commit"] + " (with uncommitted changes)" * job["git_commit"].endswith("-dirty"),
        }
    )


def _unsaved_text(one: Reply) -> str:
    until = formatting.local_time(one["machine_kept_until"] or one["kept_until"])
    cost = f", for up to {formatting.dollars(one['max_cost'])}" if one["max_cost"] else ""
    return f"{one['path'] or 'Its output'} on worker {one['worker']}, kept until {until}{cost}."


def _print_tasks(tasks: Sequence[Reply]) -> None:
    stages, nodes, ports = [], [], []
    for task in tasks:
        number, name = task["task_id"], task["name"]
        details = f"Ran in job {task['ran_in']}." if task.get("ran_in") else formatting.failure(task)
        stages.append([number, name, task["resources"], _duration(task), task["status"], details])
        for attempt in task["attempts"]:
            start, end = formatting.local_time(attempt["start_at"]), attempt["end_reason"]
            for node in attempt["nodes"]:
                place = [node["node"], node["worker"], node["pool_version"], ",".join(map(str, node["gpus"]))]
                nodes.append([number, attempt["attempt"], *place, start, node["exit_code"], end])
                ports += [[number, node["node"], *pair] for pair in node.get("ports", {}).items()]
    if len(stages) > 1:
        click.echo()
        print_table(["TASK", "NAME", "RESOURCES", "DURATION", "STATUS", "DETAILS"], stages)
    if nodes:
        click.echo()
        print_table(["TASK", "ATTEMPT", "NODE", "WORKER", "VERSION", "GPUS", "STARTED", "EXIT", "END"], nodes)
    if ports:
        click.echo()
        print_table(["TASK", "NODE", "PORT", "ADDRESS"], ports)


def _print_startup(tasks: Sequence[Reply]) -> None:
    """Prints where each node's time went before `run`, without the columns that took no time."""
    found = [
        ([task["task_id"], attempt["attempt"], node["node"]], parts_of(startup), startup["environments"])
        for task in tasks
        for attempt in task["attempts"]
        for node in attempt["nodes"]
        if (startup := node.get("startup")) and (parts_of(startup) or startup["environments"])
    ]
    if not found:
        return
    labels = [label for label in LABELS.values() if any(label in parts for _, parts, _ in found)]
    rows = (
        [*place, *(parts.get(label) and format_seconds(parts[label]) for label in labels), environments]
        for place, parts, environments in found
    )
    click.echo("\nBefore run:")
    print_table(["TASK", "ATTEMPT", "NODE", *map(str.upper, labels), "DETAILS"], rows)
