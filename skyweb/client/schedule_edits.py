"""Builds the body of the request that edits a schedule."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from skyweb.client import replies
from skyweb.client.errors import ClientError
from skyweb.client.submission import flags_body
from skyweb.client.task_file import TaskFile
from skyweb.spec import REDACTED, Overrides


def edit_body(
    schedule: replies.Schedule,
    given: dict[str, Any],
    task: TaskFile | str | Path | None,
    overrides: Overrides | None,
    unset: Iterable[str],
    command_line: Sequence[str],
    prepare: Callable[[TaskFile | str | Path, Overrides], dict[str, Any]],
) -> dict[str, Any]:
    """`prepare` checks a file and uploads its local paths. It is called only for a new file or a new workdir."""
    overrides = overrides or Overrides()
    body = given | flags_body(overrides, command_line)
    if not body["command"]:
        del body["command"]
    for name in [unset] if isinstance(unset, str) else unset:
        _remove(body, schedule, name)
    if task is None and not overrides.workdir:
        return body
    if task is None and REDACTED in schedule["yaml"] and not schedule["secret_files"]:
        raise ClientError(
            f"The task file of schedule {schedule['schedule_id']} held a secret's value, and may be in the workdir."
            " Give the file too, so that the upload leaves it out."
        )
    # The file may need the variables that the schedule keeps. The values of its secrets stay on the server.
    kept = {name: schedule["overrides"].get(name, {}) | getattr(overrides, name) for name in ("envs", "sweep")}
    secrets = dict.fromkeys(schedule["secret_names"], "-") | overrides.secrets
    flags = replace(overrides, secrets=secrets, **kept)
    prepared = prepare(TaskFile("run: 'true'", "--workdir") if task is None else task, flags)
    # `file_name` is left out, because it could rename the schedule.
    wanted = ["uploads", "git_commit", "secret_files", *["yaml", "command"] * (task is not None)]
    return body | {name: prepared[name] for name in wanted if name in prepared}


def _remove(body: dict[str, Any], schedule: replies.Schedule, name: str) -> None:
    flag, _, key = name.partition(".")
    flag = flag.replace("-", "_")
    given = {"pool": schedule["pool"], "num_jobs": schedule["num_jobs"], "secrets": schedule["secret_names"] or None}
    removable = []
    for field, value in (schedule["overrides"] | given).items():
        removable += [field] * (value is not None)
        removable += [f"{field}.{one}" for one in value] if isinstance(value, dict | list) else []
    if (f"{flag}.{key}" if key else flag) not in removable:
        raise ClientError(f"The schedule has no {name} to unset. It has: {', '.join(removable) or 'nothing'}.")
    if (key in (body.get(flag) or ())) if key else body.get(flag) is not None:
        raise ClientError(f"{name} is both set and unset. Choose one.")
    body[flag] = (body.get(flag) or {}) | {key: None} if key else None
