"""Retries ended jobs. A retry is a new job that, unless it starts from nothing, continues its original's work."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from django.db.models import QuerySet
from django.db.models.functions import Coalesce

from jobs.access import MAX_TARGETS, Target, among, latest_tries, parse_target, require_job_owner, select_jobs
from jobs.actions import tries
from jobs.actions.id_ranges import id_filter
from jobs.actions.retry_changes import changes_between
from jobs.actions.retry_copy import Edits, apply_policy, copy_for_retry
from jobs.actions.retry_start import continuations, describe_start, summarize_starts
from jobs.actions.shown import Shown
from jobs.actions.submit import Continuation, Submitted, create_jobs, earlier_submission, fingerprint_of
from jobs.listing.failures import failed_on
from jobs.models import Allocation, Event, Job, Snapshot, Submission
from jobs.outputs import awaiting
from jobs.outputs.carry import carry_over
from jobs.outputs.selection import snapshot_of
from jobs.states import FAILURES, UNFINISHED, Status
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import Conflict, Refused
from skyweb.base.wording import listed
from skyweb.protocol import LIVE
from users.access import Caller


@dataclass(frozen=True)
class Retry:
    """The options of a retry."""

    fresh: bool = False
    resume: bool = False  # Go on from the saved output even though variables or code have changed.
    snapshot: int | None = None
    with_dependents: bool = False
    edits: Edits = field(default_factory=Edits)
    worker: str | None = None  # Retry only the jobs whose latest try failed on the worker of this name.


@dataclass
class _Batch:
    """The jobs of one submission that are to be retried. Their retries share one new submission."""

    original: Submission
    copy: Submission
    ranks: dict[int, int]  # By job id.
    succeeded: set[int]
    continued: dict[int, Continuation]  # By job id. The other jobs start from nothing.
    snapshot: Snapshot | None


def retry(
    caller: Caller, targets: Sequence[Target] | Shown, idempotency_key: str = "", options: Retry | None = None
) -> Submitted:
    """Retries the latest try of each job. An array id selects the array's failed and cancelled members."""
    caller.require_member("retry jobs")
    options = options or Retry()
    if options.fresh and (options.resume or options.snapshot is not None):
        raise Refused("--fresh starts from nothing, so it cannot be combined with --resume or --from.")
    selected = targets.to_retry(caller) if isinstance(targets, Shown) else select_jobs(caller, targets)
    require_job_owner(caller, selected, "retry")
    named = targets.ticked or () if isinstance(targets, Shown) else targets
    fingerprint = fingerprint_of(["retry", *named, to_json(options)])
    if made := _made_earlier(selected, idempotency_key, fingerprint):
        return _reply(caller, made, {})
    ended, live = _choose(selected, targets) if options.worker is None else (_failed_on(selected, options.worker), {})
    snapshot = _snapshot(selected, options)
    batches = [_plan(caller, submission_id, job_ids, options, snapshot) for submission_id, job_ids in ended.items()]
    if options.with_dependents:
        dependents = tries.cancelled_dependents(caller, _united(ended, live))
        batches += [_plan(caller, *each, Retry(fresh=options.fresh), None) for each in dependents.items()]
    # A job can depend only on jobs that were launched before its first try, so this order creates those retries first.
    batches.sort(key=_first_submission)
    with writing():
        if made := _made_earlier(selected, idempotency_key, fingerprint):
            return _reply(caller, made, {})
        live = _united(live, *map(_drop_retried, batches))
        batches = [batch for batch in batches if batch.ranks]
        if not batches and (options.fresh or snapshot or options.edits):
            raise Conflict(f"It has already been retried, as {_named(live)}. Cancel that first, or let it end.")
        made_for: Counter[int] = Counter()
        for batch in batches:
            batch.copy.idempotency_key = idempotency_key and f"{idempotency_key}/{made_for[batch.copy.owner_id]}"
            batch.copy.fingerprint = fingerprint
            made_for[batch.copy.owner_id] += 1
            made.append(_create(caller, batch))
    return _reply(caller, made, live)


def _made_earlier(selected: QuerySet[Job], key: str, fingerprint: str) -> list[Submission]:
    """Returns the submissions that an earlier request with this key made. Each owner's are numbered from 0."""
    made = []
    for owner_id in set(selected.values_list("owner", flat=True).distinct()) if key else ():
        found = (earlier_submission(owner_id, f"{key}/{number}", fingerprint) for number in itertools.count())
        made += [one for one in itertools.takewhile(bool, found) if one]
    return sorted(made, key=lambda submission: submission.id)


def _choose(
    selected: QuerySet[Job], targets: Sequence[Target] | Shown
) -> tuple[tries.JobsBySubmission, tries.JobsBySubmission]:
    """Returns the jobs to retry, and the retries that are already under way."""
    if isinstance(targets, Shown):
        if not (job_ids := targets.ids_of(selected)):
            raise Conflict("There is nothing to retry: the jobs that were counted have been retried since.")
        return tries.by_submission(Job.objects.filter(id_filter(job_ids))), {}
    named = Job.objects.filter(id__in=[number for is_array, number in map(parse_target, targets) if not is_array])
    if unfinished := named.filter(status__in=UNFINISHED).order_by("id").first():
        raise Conflict(f"Job {unfinished.id} is still {unfinished.status}. Cancel it or let it end, then retry it.")
    named_ids = set(latest_tries(named).values_list("id", flat=True))
    ended: tries.JobsBySubmission = {}
    live: tries.JobsBySubmission = {}
    # One query reads all of this, so that a retry which another caller makes meanwhile is seen whole or not at all.
    rows = latest_tries(selected).order_by("id").values_list("id", "submission", "status", tries.is_retry())
    for job_id, submission_id, status, is_retry in rows:
        if status in UNFINISHED:
            if is_retry:
                live.setdefault(submission_id, []).append(job_id)
        elif status != Status.SUCCEEDED or job_id in named_ids:
            ended.setdefault(submission_id, []).append(job_id)
    if not (ended or live):
        raise Conflict("There is nothing to retry: no member has failed or been cancelled.")
    return ended, live


def _failed_on(selected: QuerySet[Job], worker: str) -> tries.JobsBySubmission:
    failed = latest_tries(selected).filter(among("status", FAILURES))
    if found := tries.by_submission(failed.filter(failed_on(worker))):
        return found
    others = sorted(set(failed.exclude(failed_on=None).values_list("failed_on__name", flat=True)))
    raise Conflict(
        f"There is nothing to retry: none of these jobs failed on worker {worker!r} in its latest try."
        + f" Some failed on {listed(others, 5)}." * bool(others)
    )


def _snapshot(selected: QuerySet[Job], options: Retry) -> Snapshot | None:
    if options.snapshot is None:
        return None
    job, *others = selected[:2]
    if others:
        raise Refused("--from names a snapshot of one job, so give only that job's id.")
    return snapshot_of(job, options.snapshot)


def _plan(caller: Caller, submission_id: int, job_ids: list[int], options: Retry, snapshot: Snapshot | None) -> _Batch:
    original = Submission.objects.select_related("owner", "workspace").get(id=submission_id)
    rows = original.jobs.filter(id__range=(job_ids[0], job_ids[-1])).values_list("id", "rank", "status")
    found = {job_id: (rank, status) for job_id, rank, status in rows}
    succeeded = {job_id for job_id in job_ids if found[job_id][1] == Status.SUCCEEDED}
    if options.resume and succeeded and not snapshot:
        raise Refused(
            f"Job {min(succeeded)} succeeded, so there is nothing to resume. To go on from its output, use --from with"
            f" a snapshot that `skyweb jobs snapshots {min(succeeded)}` lists."
        )
    continued: dict[int, Continuation] = {}
    source = original  # The submission whose settings produced the output.
    if snapshot:
        source, maker = snapshot.task.job.submission, snapshot.task.job_id
        continued = {job_ids[0]: continuations(source, [maker], snapshot.task.stage)[maker]}
    elif not options.fresh and (unsuccessful := [job_id for job_id in job_ids if job_id not in succeeded]):
        continued = continuations(original, unsuccessful)

    copy = copy_for_retry(caller, original, job_ids, options.edits)
    # The policy's changes are not the user's. The stored spec has its earlier ones, which a new file must get before
    # the two are compared.
    if is_new_file := options.edits.yaml is not None:
        apply_policy(copy)
    if continued and (options.edits or source != original):
        _require_choice(source, copy, next(iter(continued)), options)
    if not is_new_file:
        apply_policy(copy)
    return _Batch(original, copy, {job_id: found[job_id][0] for job_id in job_ids}, succeeded, continued, snapshot)


def _require_choice(source: Submission, copy: Submission, job_id: int, options: Retry) -> None:
    if (source.spec.kind, len(source.spec.tasks)) != (copy.spec.kind, len(copy.spec.tasks)):
        raise Conflict(f"The file has other tasks than job {job_id} had, so it cannot continue that job. Pass --fresh.")
    if not options.resume and (changes := changes_between(source, copy)):
        raise Conflict(
            f"This changes {listed(changes)}, so the saved work of job {job_id} may give a wrong result."
            " Use --resume to go on from it anyway, or --fresh to start from nothing."
        )


def _first_submission(batch: _Batch) -> int:
    every_try = tries.all_tries(Job.objects.filter(id=next(iter(batch.ranks))))
    return min(every_try.values_list("submission", flat=True))


def _drop_retried(batch: _Batch) -> tries.JobsBySubmission:
    """Takes out the jobs that another caller has retried since the batch was planned, and returns their retries."""
    retried = batch.original.jobs.filter(id__range=(min(batch.ranks), max(batch.ranks)), latest_try__isnull=False)
    retries: tries.JobsBySubmission = {}
    for job_id, retry_id, submission_id in retried.values_list("id", "latest_try", "latest_try__submission"):
        if batch.ranks.pop(job_id, None) is not None:
            batch.continued.pop(job_id, None)
            retries.setdefault(submission_id, []).append(retry_id)
    return retries


def _create(caller: Caller, batch: _Batch) -> Submission:
    copy, ranks = batch.copy, batch.ranks
    copy.is_array = len(ranks) > 1
    awaited = _awaited(next(iter(ranks)), copy)
    _warn_of_overlap(batch)
    members: dict[int, int | None] = {rank: job_id for job_id, rank in ranks.items()}
    continued = {ranks[job_id]: continuation for job_id, continuation in batch.continued.items()}
    new_ids = dict(zip(ranks, create_jobs(caller, copy, members, awaited, continued).job_ids, strict=True))
    tries.record_tries(copy.jobs.all())
    snapshots = _carry_outputs(batch, new_ids)
    waiting = {} if batch.snapshot else awaiting.begin({one: new_ids[one] for one in batch.continued}, copy.created_at)
    messages = {
        new_id: describe_start(
            copy,
            old_id,
            old_id in batch.succeeded,
            batch.continued.get(old_id),
            snapshots.get(new_id),
            waiting.get(new_id, ""),
        )
        for old_id, new_id in new_ids.items()
    }
    event = {"at": copy.created_at, "status": Status.PENDING, "actor": caller.user.username}
    bulk.insert([Event(job_id=job_id, message=message, **event) for job_id, message in messages.items()])
    return copy


def _warn_of_overlap(batch: _Batch) -> None:
    """Like a recovery, a retry waits for an attempt on a lost worker only if it is exclusive."""
    if not batch.continued or any(task.recovery.exclusive for task in batch.copy.spec.tasks):
        return
    nodes = Allocation.objects.filter(observed__in=LIVE, purpose=Allocation.Purpose.NODE)
    rows = nodes.values_list(Coalesce("job__latest_try", "job"), "job", "worker__name")
    if running := sorted({(job_id, worker) for latest, job_id, worker in rows if latest in batch.continued}):
        warning = (
            f"Job {listed([job_id for job_id, _ in running], 5)} may still be running on lost worker"
            f" {listed(sorted({worker for _, worker in running}), 5)}, with the same task id."
            " `skyweb jobs retry --exclusive` would wait for that to end."
        )
        batch.copy.warnings = [*batch.copy.warnings, warning]


def _carry_outputs(batch: _Batch, new_ids: dict[int, int]) -> dict[int, Snapshot]:
    """Gives the retries their originals' outputs, and returns the snapshot that each starts from, by its id."""
    if batch.snapshot:
        return carry_over({batch.snapshot.task.job_id: next(iter(new_ids.values()))}, batch.snapshot)
    pairs = [(job_id, new_ids[job_id]) for job_id in batch.continued]
    snapshots: dict[int, Snapshot] = {}
    for start in range(0, len(pairs), MAX_TARGETS):  # A query can name only so many ids.
        snapshots |= carry_over(dict(pairs[start : start + MAX_TARGETS]))
    return snapshots


def _awaited(job_id: int, copy: Submission) -> list[int]:
    """Returns the ids of the jobs that the retry must wait for, and warns on `copy` of those that have failed."""
    found = tries.dependencies_of(job_id)
    # Had the dependency's retry failed a moment later, it would have cancelled this one. So this one must not run.
    if found.failed_again and not tries.all_tries(Job.objects.filter(id=job_id)).exclude(started_at=None).exists():
        raise Conflict(
            f"Job {job_id} depends on job {listed(found.failed_again)}, which was retried and did not succeed."
            " Retry them together."
        )
    if found.failed:
        warning = f"The retry of job {job_id} does not wait for job {listed(found.failed)}, which did not succeed."
        copy.warnings = [*copy.warnings, warning]
    return found.awaited


def _reply(caller: Caller, made: list[Submission], live: tries.JobsBySubmission) -> Submitted:
    new = tries.by_submission(Job.objects.filter(submission__in=made))
    notes = [note for submission in made for note in summarize_starts(submission)]
    warnings = [warning for submission in made for warning in _new_warnings(submission)]
    return Submitted(
        job_ids=_ids(new or live),
        array=made[0].array_id if len(made) == 1 else None,
        warnings=list(dict.fromkeys(warnings)),
        notes=notes + [f"Already retried, as {_named(live)}."] * bool(live),
        already_retried=_ids(live),
        cancelled_dependents=tries.as_targets(tries.cancelled_dependents(caller, _united(new, live))),
    )


def _new_warnings(copy: Submission) -> list[str]:
    """Returns the warnings that the original did not have, since the user saw those at the launch."""
    retried = copy.jobs.order_by("rank").values("retry_of__submission")[:1]
    original = Submission.objects.only("warnings").filter(id__in=retried).first()
    return list((Counter(copy.warning_texts) - Counter(original.warning_texts if original else ())).keys())


def _united(*groups: tries.JobsBySubmission) -> tries.JobsBySubmission:
    united: tries.JobsBySubmission = {}
    for submission_id, job_ids in itertools.chain.from_iterable(group.items() for group in groups):
        united.setdefault(submission_id, []).extend(job_ids)
    return united


def _ids(jobs: tries.JobsBySubmission) -> list[int]:
    return sorted(itertools.chain.from_iterable(jobs.values()))


def _named(jobs: tries.JobsBySubmission) -> str:
    return f"job {listed(_ids(jobs), 5)}"
