"""Counts the attempts that a pass has ended for and against their workers."""

from collections import Counter

from django.db.models import Count, Q, QuerySet

from jobs.models import Allocation, Attempt, Job, Suspicion
from jobs.planner import suspicion
from jobs.planner.recovery import TASK_ERRORS
from jobs.scheduler.state import LiveJob, PassState
from jobs.scheduler.suspects import blame
from jobs.scheduler.suspects.records import ArrayTask
from jobs.states import UNFINISHED, EndReason
from pools.models import Worker
from skyweb.protocol import Phase

Evidence = Suspicion.Evidence
NEARBY_JOBS = 500  # How often an array fails is counted over this many jobs before and after one that has just ended.
RECENT_JOBS = 20


def review(pass_state: PassState) -> None:
    """Call it after the jobs have been advanced and saved."""
    suspicions = pass_state.suspicions
    suspicions.load({result.job.row.array_number for result in pass_state.results if result.job.is_member})
    successes = Counter[ArrayTask]()
    before_failure = Counter[int]()  # By a row's id, how many of `successes` came before its latest failure.
    latest: dict[ArrayTask, LiveJob] = {}
    in_order = sorted(pass_state.results, key=lambda result: result.node.ended_at or pass_state.now)
    for job, stage, node, succeeded in in_order:
        worker, task = pass_state.workers.get(node.worker_id or 0), (job.row.array_number, stage)
        if not job.is_member:
            if worker and worker.blame and not succeeded and not _fails_elsewhere(job, worker):
                blame.corroborate(worker, job.row.owner_id, pass_state)
            continue
        latest[task] = job
        row = suspicions.of(task).get(node.worker_id or 0)
        if succeeded:
            successes[task] += 1
            # A success is reported after its output is saved, which may be after later failures.
            if row and not row.blamed_on and (node.ended_at or pass_state.now) >= row.failed_at:
                suspicions.clear(row)
        elif worker:
            row = row or _suspect(task, worker, pass_state)
            suspicion.record_failure(row, _seconds(node), pass_state.now)
            before_failure[row.id] = successes[task]
    for task, job in latest.items():
        for row in suspicions.of(task).values():
            if worker := pass_state.workers.get(row.worker_id):
                _judge(row, successes[task] - before_failure[row.id], worker, job, pass_state)


def _suspect(task: ArrayTask, worker: Worker, pass_state: PassState) -> Suspicion:
    row = Suspicion(array_id=task[0], stage=task[1], worker_id=worker.id, failed_at=pass_state.now)
    # If a replacement on the same hardware fails at once, that confirms what the array found before.
    if blame.replaces_blamed(worker, task, pass_state) and not _has_succeeded(worker):
        row.failures, row.confirmed = suspicion.PAUSE_AFTER, True
    return pass_state.suspicions.add(row)


def _judge(row: Suspicion, new_successes: int, worker: Worker, job: LiveJob, pass_state: PassState) -> None:
    may_decide = new_successes and row.peer_successes < suspicion.NEXT_PROBE_AFTER and not row.probed_at
    row.peer_successes += new_successes
    if row.blamed_on:
        return
    rows = pass_state.suspicions.of((row.array_id, row.stage))
    if row.peer_successes >= suspicion.PEER_SUCCESSES:
        if worker.unhealthy and pass_state.now < row.failed_at + blame.BLAME_LASTS:
            blame.blame(row, Evidence.HEALTH, job, pass_state)
        elif may_decide and row.confirmed and _is_beyond_chance(row, list(rows.values()), job):
            blame.blame(row, Evidence.PEERS, job, pass_state)
    # The array must not be one that fails everywhere: it has to succeed elsewhere, or never have run there.
    if worker.blame and len(rows) == 1 and (row.peer_successes or not _unfinished(job).exists()):
        blame.corroborate(worker, job.row.owner_id, pass_state)


def _is_beyond_chance(row: Suspicion, rows: list[Suspicion], job: LiveJob) -> bool:
    nearby = Job.objects.filter(id__range=(job.row.id - NEARBY_JOBS, job.row.id + NEARBY_JOBS))
    members = [one for one, submission in nearby.values_list("id", "submission") if submission == job.submission.id]
    counts = Attempt.objects.filter(task__job__in=members, task__stage=row.stage).aggregate(
        failed=Count("id", filter=Q(end_reason__in=TASK_ERRORS)),
        succeeded=Count("id", filter=Q(end_reason=EndReason.SUCCEEDED)),
    )
    # The other suspects may be broken too, so their failures say nothing about the array.
    elsewhere = sum(other.failures for other in rows if other is not row and suspicion.is_paused(other))
    return suspicion.is_beyond_chance(row.failures, counts["failed"] - elsewhere, counts["succeeded"])


def _fails_elsewhere(job: LiveJob, worker: Worker) -> bool:
    """Whether any of the owner's latest jobs in the pool has failed on another worker."""
    latest = Job.objects.filter(owner=job.row.owner_id).order_by("-submission", "-id")[:RECENT_JOBS]
    failures = latest.values_list("pool", "failed_on")
    return any(pool == worker.pool_id and other not in (None, worker.id) for pool, other in failures)


def _has_succeeded(worker: Worker) -> bool:
    return worker.allocations.filter(observed=Phase.ENDED, attempt__end_reason=EndReason.SUCCEEDED).exists()


def _unfinished(job: LiveJob) -> QuerySet[Job]:
    return Job.objects.filter(submission=job.submission.id, status__in=UNFINISHED)


def _seconds(node: Allocation) -> float:
    return (node.ended_at - node.started_at).total_seconds() if node.started_at and node.ended_at else 0
