"""Makes the submission of a retry: a copy of the original's, with the user's edits and the present stored secrets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jobs.actions.ownership import require_same_secret_owners, require_same_volume_owners
from jobs.actions.rerun import flags_of
from jobs.actions.retry_flags import apply_flags, given_flags
from jobs.actions.retry_start import stopped_stages
from jobs.actions.submit import array_size, runnable_spec, stored_overrides, without_secrets
from jobs.models import Submission
from jobs.notifications import outbox
from pools.access import get_pool_to_launch_in
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.wording import listed
from skyweb.spec import Problem, parse
from skyweb.spec.values import Overrides, Parsed
from users import policy
from users.access import Caller, owned_uploads
from users.secrets.references import seal_secrets
from users.secrets.unredact import given_secrets, restore_secrets

COPIED_FIELDS = (
    *("owner", "workspace", "yaml", "spec_json", "overrides_json", "sealed_secrets", "uploads"),
    *("command", "git_commit", "warnings", "named_pool", "pool_id", "sweep_order", "num_jobs"),
)


@dataclass(frozen=True)
class Edits:
    """What a retry changes. The fields are those of a Launch."""

    overrides: Overrides = field(default_factory=Overrides)
    pool: str | None = None  # An empty name drops the pool that the launch named.
    yaml: str | None = None  # A new task file. It replaces the original's file and flags, except `--secret`.
    file_name: str = "task.yaml"
    uploads: dict[str, str] = field(default_factory=dict)
    command: str = ""
    git_commit: str = ""
    secret_files: Sequence[str] = ()

    def __bool__(self) -> bool:
        return (self.overrides, self.pool, self.yaml, self.uploads) != (Overrides(), None, None, {})


def copy_for_retry(caller: Caller, original: Submission, job_ids: list[int], edits: Edits) -> Submission:
    """Returns the unsaved submission. The admin policy has not seen it: pass it to `apply_policy`."""
    _require_may_edit(caller, original, edits)
    # Secrets and pools are looked up as the owner, even when an admin retries the job.
    owner = caller if edits and caller.user == original.owner else Caller(original.owner)
    copy = Submission(**{name: getattr(original, name) for name in COPIED_FIELDS})
    copy.secret_files = sorted({*original.secret_files, *edits.secret_files})
    parsed = Parsed(original.spec, original.yaml, given_secrets(original.spec, original.sealed_secrets))
    if edits.yaml is not None:
        parsed = _parse_new_file(original, edits)
        copy.overrides_json, copy.uploads = stored_overrides(edits.overrides, parsed), {}
        copy.set_warnings(parsed.warnings)
    elif edits.overrides != Overrides():
        parsed, overrides = apply_flags(original, parsed, edits.overrides, stopped_stages(original, job_ids))
        copy.overrides_json = stored_overrides(overrides, parsed)
        copy.set_warnings([*original.get_warnings(), *parsed.warnings])
    if edits.yaml is not None or edits.uploads:
        copy.git_commit = edits.git_commit
    if edits:
        copy.command = without_secrets(edits.command or copy.command, parsed)
        _check(original, parsed)
        outbox.require_allowed(parsed.spec.notify, copy.workspace)
        copy.yaml, copy.uploads = parsed.shown_yaml, owned_uploads(owner, parsed.spec, copy.uploads | edits.uploads)
        copy.set_spec(parsed.spec)
    if edits.pool is not None:
        copy.set_pool(get_pool_to_launch_in(owner, edits.pool) if edits.pool else None)
    copy.sealed_secrets = seal_secrets(owner, copy.workspace, parsed)
    require_same_secret_owners(original, copy)
    require_same_volume_owners(original, copy)
    return copy


def apply_policy(copy: Submission) -> None:
    """Applies the present admin policy, which may have changed since the launch. Call it outside `writing()`."""
    where = copy.workspace.name, copy.named_pool or None
    spec, changes = policy.review(Caller(copy.owner), "retry", copy.spec, *where, copy.num_jobs)
    if changes:
        copy.set_spec(spec)
        copy.warnings = [*copy.warnings, *changes]


def _require_may_edit(caller: Caller, original: Submission, edits: Edits) -> None:
    if edits and original.sealed_secrets:
        # Edited code could print the secrets, and any code in a job can read the job's token.
        caller.require_own_credentials("change a job that has secrets")
    if edits.uploads and caller.user != original.owner:
        raise Forbidden(f"Only {original.owner} may upload new files for their job. Launch the files as your own.")


def _parse_new_file(original: Submission, edits: Edits) -> Parsed:
    assert edits.yaml is not None
    text, secrets = restore_secrets(edits.yaml, original.yaml, original.spec, original.sealed_secrets, edits.file_name)
    parsed = parse(text, edits.file_name, replace(edits.overrides, secrets=secrets | edits.overrides.secrets))
    given = given_flags(edits.overrides)
    dropped = [
        flag
        for flag, (name, key, _) in flags_of(original).items()
        if name not in given or (key is not None and key not in given[name])
    ]
    if dropped:
        warning = Problem(f"A new file does not get the flags of the earlier launch: {listed(dropped)}.")
        return replace(parsed, warnings=(*parsed.warnings, warning))
    return parsed


def _check(original: Submission, parsed: Parsed) -> None:
    spec = runnable_spec(parsed)
    if spec.array.sweep != original.spec.array.sweep:
        raise Refused("A retry cannot change the sweep, because each job keeps its rank. Launch the file again.")
    if spec.workspace not in (None, original.spec.workspace, original.workspace.name):
        raise Refused(f"A retry stays in workspace {original.workspace}. To move the job, launch the file again.")
    array_size(spec, original.num_jobs)
