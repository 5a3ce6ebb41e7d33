"""Checks a task file on the user's machine, and builds the body of the request that submits it."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from skyweb.client import replies
from skyweb.client.errors import ClientError
from skyweb.client.files import git, ignore, selection
from skyweb.client.task_file import TaskFile, local_path, parse_task, read_input
from skyweb.snapshots.chunks import SnapshotError
from skyweb.spec import REDACTED, Overrides, Parsed, Problem, SpecError, decode_text
from skyweb.spec.redaction import MIN_REDACTED_LENGTH
from skyweb.spec.values import DIRTY

MAX_COMMAND_LENGTH = 4000


def check_locally(task: TaskFile, overrides: Overrides | None, as_pool: bool) -> Parsed:
    """Parses the file, and raises SpecError for every problem that can be found before uploading."""
    parsed = parse_task(task, overrides, as_pool=as_pool)
    if parsed.spec.kind == "pool" and not as_pool:
        raise SpecError(Problem("this describes a pool; use `skyweb pool apply -p NAME FILE`", task.name, field="pool"))
    if problems := [*parsed.unsupported, *path_problems(parsed, task.name)]:
        raise SpecError(*problems)
    return parsed


def path_problems(parsed: Parsed, file: str) -> list[Problem]:
    """A problem for each workdir or mount source that is missing on this machine, or is not a required folder."""
    problems = []
    for task in parsed.spec.tasks:
        folders = {task.workdir, *(source for bucket in task.buckets if not bucket.listed for source in bucket.sources)}
        for written in task.local_paths:
            path = local_path(written)
            if not (path.is_dir() or (path.is_file() and written not in folders)):
                wanted = "folder" if written in folders else "file or folder"
                field = "workdir" if written == task.workdir else "file_mounts"
                hint = "" if path.is_absolute() else f" A relative path starts from {Path.cwd()}."
                problems.append(Problem(f"There is no {wanted} {written!r}.{hint}", file, field=field))
    return list(dict.fromkeys(problems))


def request_body(
    task: TaskFile, overrides: Overrides | None, parsed: Parsed, command_line: Sequence[str]
) -> dict[str, Any]:
    secrets = [value for values in parsed.secret_values for value in values.values()]
    body = flags_body(overrides, command_line, secrets) | {
        "yaml": decode_text(task.source, task.name),
        "file_name": task.name,
        "git_commit": _git_commit(task, parsed),
    }
    return {name: value for name, value in body.items() if value is not None}


def flags_body(overrides: Overrides | None, command_line: Sequence[str], secrets: Iterable[str] = ()) -> dict[str, Any]:
    overrides = overrides or Overrides()
    command = without_secrets(command_line, [*secrets, *overrides.secrets.values()])
    body = dataclasses.asdict(overrides) | {"command": command}
    return {name: value for name, value in body.items() if value is not None and value != {}}


def file_with_secrets(task: TaskFile, parsed: Parsed) -> Path | None:
    """The task file's path if the file contains a secret's value, so that uploads can leave it out."""
    if parsed.shown_yaml.count(REDACTED) <= decode_text(task.source, task.name).count(REDACTED):
        return None
    file = local_path(task.name)
    return file if file.is_file() and read_input(file) == task.source else None


def secret_file_names(files: Iterable[Path], workdirs: Iterable[str | None]) -> list[str]:
    """Names each file by its place in a workdir, if it has one, so that a retry finds it in another checkout too."""
    roots = [local_path(workdir).resolve() for workdir in workdirs if workdir]
    names: set[Path] = set()
    for file in map(Path.resolve, files):
        names.update([file.relative_to(root) for root in roots if file.is_relative_to(root)] or [file])
    return sorted(os.fsencode(name).decode(errors="replace") for name in names)


def secret_files_of(jobs: Iterable[replies.Job], has_new_file: bool) -> list[str]:
    """Returns the names of the files with secrets that the jobs' launches left out."""
    names = []
    for job in jobs:
        if REDACTED in job["yaml"] and not (job["secret_files"] or has_new_file):
            raise ClientError(
                f"The task file of job {job['job_id']} held a secret's value, and may be in the workdir."
                " Pass it with --file, so that the upload leaves it out."
            )
        names += job["secret_files"]
    return names


def without_secrets(command_line: Sequence[str], secrets: Iterable[str]) -> str:
    """Joins the command line into one string, with secret values replaced by `***`.

    A secret shorter than MIN_REDACTED_LENGTH is masked only after `--secret`, since it would match unrelated text.
    """
    to_redact = sorted((secret for secret in secrets if len(secret) >= MIN_REDACTED_LENGTH), key=len, reverse=True)
    words = []
    for previous, word in zip(["", *command_line], command_line, strict=False):
        if flag := re.match("[^=]*=" if previous == "--secret" else "--secret=[^=]*=", word):
            word = flag[0] + "***"
        for secret in to_redact:
            word = word.replace(secret, "***")
        words.append(word)
    return shlex.join(words).encode(errors="replace").decode()[:MAX_COMMAND_LENGTH]


def _git_commit(task: TaskFile, parsed: Parsed) -> str | None:
    """The git commit of the workdir, or of the task file if there is no workdir.

    DIRTY is appended if any file that is sent from that checkout differs from the commit.
    """
    if any(stage.git for stage in parsed.spec.tasks):
        return None  # The worker records the commit that it fetches.
    workdirs = [local_path(stage.workdir).resolve() for stage in parsed.spec.tasks if stage.workdir]
    file = local_path(task.name)
    if not (code := workdirs or [file.resolve()] * file.is_file()) or not (commit := git.commit(_folder(code[0]))):
        return None
    top = git.checkout_root(_folder(code[0]))
    sent = {local_path(written).resolve() for stage in parsed.spec.tasks for written in stage.local_paths}
    in_checkout = {path for path in {*code, *sent} if top and path.is_relative_to(top)}
    return commit + DIRTY * (not top or any(map(_differs_from_commit, in_checkout)))


def _differs_from_commit(path: Path) -> bool:
    """Whether the files uploaded from `path` differ from git's HEAD. Untracked files count, and ignored do not."""
    folder = _folder(path)
    if (changed := git.changed(folder)) is None:
        return True
    if path != folder:
        return path.name in changed | git.changed_unwatched(folder) or path.name not in git.tracked(folder)
    try:
        if ignore.keeps_any_tracked(path, changed) or ignore.keeps_any_tracked(path, git.changed_unwatched(path)):
            return True
        return selection.has_other_files(path, git.tracked(path))
    except (OSError, SnapshotError):  # The upload will hit the same error, and report it.
        return True


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent
