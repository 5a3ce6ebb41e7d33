"""Launches an edited copy of a job, reusing the original's uploads and secrets, which the rerun form cannot show."""

from dataclasses import replace
from typing import Any

from jobs.access import members_of
from jobs.actions.ownership import require_same_volume_owners
from jobs.actions.submit import Launch, Submitted, create_jobs, draft, earlier_result, fingerprint_of
from jobs.actions.tries import dependencies_of
from jobs.models import Job, Submission
from skyweb.base.database import writing
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Forbidden, Refused
from skyweb.spec import REDACTED
from skyweb.spec.overrides import flag_name
from skyweb.spec.values import DIRTY, UNVERIFIED
from users.access import Caller
from users.secrets.unredact import restore_secrets


def rerun(caller: Caller, job: Job, launch: Launch, idempotency_key: str = "", whole_array: bool = False) -> Submitted:
    """Launches an edited copy of `job`. The new job belongs to the owner of `job`, and links to it by `retry_of`."""
    submission, members, after = draft_rerun(caller, job, launch, whole_array)
    fingerprint = fingerprint_of(["rerun", job.id, whole_array, to_json(launch)])
    submission.idempotency_key, submission.fingerprint = idempotency_key, fingerprint
    with writing():
        earlier = earlier_result(job.owner, idempotency_key, fingerprint)
        return earlier or create_jobs(caller, submission, members, after)


def draft_rerun(
    caller: Caller, job: Job, launch: Launch, whole_array: bool = False
) -> tuple[Submission, dict[int, int | None], list[int]]:
    """Validates an edited copy of `job`. Returns the unsaved submission, and `members` and `after` for `create_jobs`.

    Without `whole_array`, a member of an array is rerun alone, and keeps the sweep values that were not edited.
    """
    require_may_rerun(caller, job)
    original = job.submission
    text, secrets = restore_secrets(
        launch.yaml, original.yaml, original.spec, original.sealed_secrets, launch.file_name
    )
    completed = replace(
        launch,
        yaml=text,
        overrides=replace(launch.overrides, secrets=secrets | launch.overrides.secrets),
        uploads=original.uploads,
        secret_files=original.secret_files,
        after=(),
    )
    submission, _ = draft(caller if job.owner == caller.user else Caller(job.owner), completed)
    submission.git_commit = _commit_after_edit(original, submission)
    if submission.spec.array.sweep == original.spec.array.sweep:
        submission.sweep_order = original.sweep_order  # Each rank keeps its sweep values.
    if launch.pool and launch.pool == original.named_pool:
        submission.pool = original.pool
    if submission.workspace_id == original.workspace_id:
        require_same_volume_owners(original, submission)
    if original.num_jobs > 1 and not whole_array:
        submission.is_array = False
        members: dict[int, int | None] = {_rank_after_edit(job, submission): job.id}
    else:
        members = _originals_by_rank(job, submission)
    if original.sealed_secrets and any(REDACTED in task.setup + task.run for task in submission.spec.tasks):
        warning = f"A script has {REDACTED} where the original had a secret's value. Use the secret's variable there."
        submission.warnings = [*submission.warnings, warning]
    return submission, members, dependencies_of(job.id).awaited


def _rank_after_edit(job: Job, edited: Submission) -> int:
    """Returns the rank that has the member's sweep values. It differs from the member's if the sweep was edited."""
    before, after = job.submission.spec.array.sweep, edited.spec.array.sweep
    if after == before:
        if 1 < edited.num_jobs <= job.rank:
            raise Refused(f"An array of {edited.num_jobs} has no rank {job.rank}. Choose the whole array instead.")
        return job.rank if edited.num_jobs > 1 else 0
    values, rank = job.submission.sweep_values(job.rank), 0
    for name in edited.sweep_order:
        choices, value = after[name], values.get(name)
        if value in choices:
            position = choices.index(value)
        elif len(choices) == 1:
            position = 0
        elif value is not None and _is_edited_in_place(before[name], choices, value):
            position = before[name].index(value)
        else:
            raise Refused(
                f"The sweep has several values of {name}, and none is that of job {job.id}."
                f" Give {name} one value, or choose the whole array."
            )
        rank = rank * len(choices) + position
    return rank


def _is_edited_in_place(before: tuple[str, ...], after: tuple[str, ...], value: str) -> bool:
    return len(before) == len(after) and after[before.index(value)] not in before


def _originals_by_rank(job: Job, edited: Submission) -> dict[int, int | None]:
    """Links each new member to the latest try of the member that had its sweep values or, with no sweep, its rank."""
    original, ranks = job.submission, range(edited.num_jobs)
    if original.num_jobs == 1:
        return dict.fromkeys(ranks, job.id)
    latest = dict(Job.objects.filter(members_of([job.array_number])).values_list("rank", "id"))
    before, after = original.spec.array.sweep, edited.spec.array.sweep
    if before == after:
        return {rank: latest.get(rank) for rank in ranks}

    def values(submission: Submission, rank: int) -> tuple[str | None, ...]:
        # A variable that is no longer swept has its one value in `envs`.
        given = {**submission.spec.tasks[0].envs, **submission.sweep_values(rank)}
        return tuple(map(given.get, before))

    by_values = {values(original, rank): job_id for rank, job_id in latest.items()} if before else {}
    return {rank: by_values.get(values(edited, rank)) for rank in ranks}


def _commit_after_edit(original: Submission, edited: Submission) -> str:
    """Returns the git commit to record for the edited copy.

    If the job has a workdir, the commit describes the workdir, which has not changed. Otherwise the commit describes
    the task file, so it gets the DIRTY suffix if the file was edited.
    """
    if not original.git_commit or any(task.git for one in (original, edited) for task in one.spec.tasks):
        return ""  # For a git workdir, the worker reports the commit that it fetches.
    if any(task.workdir for task in edited.spec.tasks) or edited.yaml.rstrip() == original.yaml.rstrip():
        return original.git_commit
    return original.git_commit.removesuffix(DIRTY).removesuffix(UNVERIFIED)[:64] + DIRTY


def require_may_rerun(caller: Caller, job: Job) -> None:
    if not caller.may_change(job.owner_id):
        raise Forbidden(f"Only its owner or an admin may edit and rerun job {job.id}.")


def flags_of(submission: Submission) -> dict[str, tuple[str, str | None, Any]]:
    """Returns the submission's overrides, keyed by command-line flag, such as `--env A=1`.

    Each value is (field of `Overrides`, key if that field is a dict, value), such as ("envs", "A", "1").
    """
    secret_names = {name for task in submission.spec.tasks for name in task.secrets}
    flags: dict[str, tuple[str, str | None, Any]] = {}
    for field, value in submission.overrides_json.items():
        flag = flag_name(field)
        if isinstance(value, dict):
            flags |= {f"{flag} {key}={one}": (field, key, one) for key, one in value.items() if key not in secret_names}
        elif (field, value) == ("no_cache", False):
            flags["--cache"] = (field, None, value)
        else:
            flags[flag if value is True else f"{flag} {value}"] = (field, None, value)
    return flags
