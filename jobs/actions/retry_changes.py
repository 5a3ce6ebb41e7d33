"""Finds the edits that make a saved output unsafe to go on from: those to a job's variables, code and data."""

from dataclasses import fields, replace
from typing import Any

from jobs.models import Submission
from jobs.storage.uploads import same_files
from skyweb.spec.containers import image_of
from skyweb.spec.values import TaskSpec
from users.secrets.unredact import given_secrets

# These fields of a task decide where and when it runs, but not what it computes. Any other field counts as a change.
HARMLESS = {
    *("name", "resources", "ordered", "recovery", "labels", "time_limit", "preemptible", "event_callback"),
    *("api_server_access", "host_names", "primary", "termination_delay", "provider_config", "no_cache"),
}
# The task file's key for each field that has another name.
KEYS = {
    "git": "workdir",
    "local_mounts": "file_mounts",
    "buckets": "file_mounts",
    "secret_files": "managed_secrets",
    "run_options": "config.docker.run_options",
}


def changes_between(original: Submission, copy: Submission) -> list[str]:
    """Names what differs, such as `envs.LR` or `workdir`. The two must have the same number of tasks."""
    # A digest changes when a file is only touched. So an upload with the same files counts as the original's.
    same = {
        digest: old
        for path, digest in copy.uploads.items()
        for old in _earlier_uploads(original, copy, path)
        if same_files({path: old}, {path: digest})
    }
    uploads = {path: same.get(digest, digest) for path, digest in copy.uploads.items()}
    changed = [
        KEYS.get(name, name)
        for before, after in zip(_inputs(original, original.uploads), _inputs(copy, uploads), strict=True)
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    return list(dict.fromkeys(changed))


def _earlier_uploads(original: Submission, copy: Submission, path: str) -> set[str]:
    """Returns the original's uploads that the one at `path` replaces. A workdir may have had another path."""
    pairs = zip(original.spec.tasks, copy.spec.tasks, strict=True)
    paths = {path, *(before.workdir for before, after in pairs if after.workdir == path)}
    return {digest for one, digest in original.uploads.items() if one in paths}


def _inputs(submission: Submission, uploads: dict[str, str]) -> list[dict[str, Any]]:
    secrets = given_secrets(submission.spec, submission.sealed_secrets)
    return [_inputs_of(*pair, uploads) for pair in zip(submission.spec.tasks, secrets, strict=True)]


def _inputs_of(task: TaskSpec, given: dict[str, str], uploads: dict[str, str]) -> dict[str, Any]:
    """Returns the values that decide what a task computes. An upload counts by its content, and not by its path."""
    values = {one.name: getattr(task, one.name) for one in fields(task) if one.name not in HARMLESS}
    values |= {f"envs.{name}": value for name, value in values.pop("envs").items()}
    # A stored secret counts by its name, so that mending its value is not a change.
    values |= {f"secrets.{name}": (stored, given.get(name)) for name, stored in values.pop("secrets").items()}
    return values | {
        "workdir": task.workdir and uploads[task.workdir],
        "git": task.git and (task.git.url, task.git.commit or task.git.ref),
        "local_mounts": {mount.destination: uploads[mount.source] for mount in task.local_mounts},
        "buckets": {
            one.destination: replace(one, sources=tuple(uploads[source] for source in one.sources))
            for one in task.buckets
        },
        "image_id": {image_of(resources) for resources in task.resources},
    }
