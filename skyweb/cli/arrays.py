"""Prints an array: its progress, its failures, and the pool versions that it ran on."""

import shlex

import click

from skyweb.cli import formatting
from skyweb.cli.output import Reply, notice, print_fields, strip_controls

MAX_SHOWN = 5  # The groups of each kind that `wait` prints. `show` prints all that the server sends.


def print_array(array: Reply) -> None:
    versions = _versions(array)
    print_fields(
        {
            "Array": array["array"],
            "Part of": array["part_of"],
            "Name": array["name"],
            "Status": array["status"],
            "Reason": array["pending_reason"],
            "Progress": formatting.progress(array["progress"]),
            "Jobs": formatting.status_counts(array["status_counts"]),
            "Ran on": f"Several versions: {versions}" if array["mixed_versions"] else versions,
            "User": array["user"],
            "Workspace": array["workspace"],
            "Submitted": formatting.local_time(array["submitted_at"]),
        }
    )
    print_failures(array)


def warn_of_versions(array: Reply) -> None:
    if array["mixed_versions"]:
        notice(f"Warning: {array['array']} ran on several versions, so its results may differ: {_versions(array)}.")


def print_failures(array: Reply, err: bool = False) -> None:
    """Prints the groups of failures, and the commands that list and retry them. On stderr it prints fewer groups."""
    name, failures = array["array"], array["failures"]
    errors, workers = (failures[kind][: MAX_SHOWN if err else None] for kind in ("by_error", "by_worker"))
    if not errors:
        return
    digits = len(f"{array['progress']['failed']:,}") + 2
    lines = ["", f"Failures of {name}, by error:"]
    for group in errors:
        lines.append(f"{group['count']:{digits},}  {group['message']}{' (and similar)' * group['varies']}")
        listing = f"skyweb jobs queue --array {name} --error-key {group['error_key']}"
        lines.append(
            f"{'':{digits}}    {listing if group['count'] > 1 else 'skyweb jobs logs ' + str(group['job_id'])}"
        )
    lines += _more(failures["errors"] - len(errors), "error")
    lines += ["By worker:"] * bool(workers)
    for group in workers:
        lines.append(f"{group['count']:{digits},}  {group['worker']}{' (gone)' * group['gone']}")
        lines += [f"{'':{digits}}    {group['verdict']}"] * bool(group["verdict"])
    lines += _more(failures["workers"] - len(workers), "worker")
    lines.append("")
    if workers and (workers[0]["verdict"] or len(workers) > 1):
        worker = shlex.quote(workers[0]["worker"])
        lines.append(f"List those of one worker:  skyweb jobs queue --array {name} --failed-on {worker}")
        lines.append(f"Retry only those:          skyweb jobs retry {name} --worker {worker}")
    lines.append(f"Retry the unsuccessful:    skyweb jobs retry {name}")
    click.echo(strip_controls("\n".join(lines)), err=err)


def _versions(array: Reply) -> str:
    return ", ".join(
        f"{use['pool']} version {use['version']} ({formatting.counted(use['jobs'], 'job')})"
        for use in array["pool_versions"]
    )


def _more(groups: int, noun: str) -> list[str]:
    return [f"  and {formatting.counted(groups, f'more {noun}')}"] * bool(groups)
