"""Retries ended jobs by copying their submissions."""

from collections import defaultdict
from collections.abc import Sequence

from django.conf import settings
from django.db.models import OuterRef, Q, Subquery

from jobs.access import Target, parse_target, require_job_owner, select_jobs
from jobs.actions.members import replace_members
from jobs.actions.ownership import require_same_volume_owners
from jobs.actions.submit import Submitted, create_jobs, earlier_result, fingerprint_of
from jobs.models import Job, Submission
from jobs.states import UNFINISHED, Status
from skyweb.base.database import writing
from skyweb.base.errors import Conflict
from skyweb.spec.values import Spec
from users import policy
from users.access import Caller

COPIED_FIELDS = (
    *("owner", "workspace", "yaml", "spec_json", "overrides_json", "sealed_secrets", "uploads"),
    *("command", "git_commit", "warnings", "named_pool", "pool_id", "sweep_order", "num_jobs"),
)


def retry(caller: Caller, targets: Sequence[Target], idempotency_key: str = "") -> Submitted:
    """Retries ended jobs. Each new job has the same task file, code, secrets, rank and owner as its original.

    An array id selects the array's failed and cancelled jobs.
    """
    caller.require_member("retry jobs")
    fingerprint = fingerprint_of(["retry", *targets])
    reviewed = _apply_policy(caller, targets, idempotency_key, fingerprint)
    with writing():
        jobs = select_jobs(caller, targets)
        require_job_owner(caller, jobs, "retry")
        # An array's id names other jobs after a retry, so a repeated request is found by its key alone.
        keyed = Submission.objects.filter(
            owner__in=jobs.values("owner"), idempotency_key__startswith=f"{idempotency_key}/"
        )
        if idempotency_key and (made := list(keyed.filter(fingerprint=fingerprint).order_by("id"))):
            job_ids = list(Job.objects.filter(submission__in=made).order_by("id").values_list("id", flat=True))
            return Submitted(job_ids, made[0].array_id if len(made) == 1 else None, [])
        named = {number for is_array, number in map(parse_target, targets) if not is_array}
        members: defaultdict[int, dict[int, int | None]] = defaultdict(dict)
        found = jobs.order_by("id").values_list("id", "submission", "rank", "status")
        for job_id, submission_id, rank, status in found:
            if job_id in named and status in UNFINISHED:
                raise Conflict(f"Job {job_id} is still {status}. Cancel it or let it end, then retry it.")
            if job_id in named or status not in (*UNFINISHED, Status.SUCCEEDED):
                members[submission_id][rank] = job_id
        if not members:
            raise Conflict("There is nothing to retry: no member has failed or been cancelled.")
        results = []
        for original in Submission.objects.filter(id__in=members).order_by("id"):
            key = idempotency_key and f"{idempotency_key}/{original.id}"
            if original.id in reviewed:
                spec, changes = reviewed[original.id]
                original.set_spec(spec)
                original.warnings += changes
            results.append(
                earlier_result(original.owner, key, fingerprint)
                or _submit_copy(caller, original, members, key, fingerprint)
            )
    job_ids = [job_id for submitted in results for job_id in submitted.job_ids]
    warnings = sorted({change for _, changes in reviewed.values() for change in changes})
    return Submitted(job_ids, results[0].array if len(results) == 1 else None, warnings)


def _apply_policy(
    caller: Caller, targets: Sequence[Target], key: str, fingerprint: str
) -> dict[int, tuple[Spec, list[str]]]:
    """Applies the current admin policy, which may have changed since the launch.

    Returns the resulting spec and the policy's changes, by submission id.
    """
    if not settings.ADMIN_POLICY:
        return {}
    jobs = select_jobs(caller, targets)
    require_job_owner(caller, jobs, "retry")
    reviewed = {}
    for submission in Submission.objects.filter(id__in=jobs.values("submission")).select_related("owner", "workspace"):
        if not earlier_result(submission.owner, key and f"{key}/{submission.id}", fingerprint):
            where = submission.workspace.name, submission.named_pool or None
            reviewed[submission.id] = policy.review(
                Caller(submission.owner), "retry", submission.spec, *where, submission.num_jobs
            )
    return reviewed


def _submit_copy(
    caller: Caller, original: Submission, members: dict[int, dict[int, int | None]], key: str, fingerprint: str
) -> Submitted:
    copy = Submission(**{name: getattr(original, name) for name in COPIED_FIELDS})
    copy.idempotency_key, copy.fingerprint, copy.is_array = key, fingerprint, len(members[original.id]) > 1
    require_same_volume_owners(original, copy)
    # Keep only unfinished dependencies: by retrying, the user chooses to ignore a dependency that failed.
    awaited = list(original.after.filter(status__in=UNFINISHED).values_list("id", flat=True))
    submitted = create_jobs(caller, copy, members[original.id], awaited)
    _record_latest_tries(copy)
    replace_members(copy.jobs.all())
    return submitted


def _record_latest_tries(copy: Submission) -> None:
    """Points all the earlier tries of the new jobs at them."""
    retried = copy.jobs.values("retry_of")
    for earlier, column in ((Q(latest_try__in=retried), "latest_try"), (Q(id__in=retried), "id")):
        successor = copy.jobs.filter(rank=OuterRef("rank"), retry_of=OuterRef(column))
        Job.objects.filter(earlier).update(latest_try=Subquery(successor.values("id")))
