"""What must hold in every history. Where possible, the checks use what the machines did, not the database."""

from collections import Counter, defaultdict

from django.conf import settings

from jobs.listing import counts as listing_counts
from jobs.listing.filters import Filters
from jobs.listing.search import Selection
from jobs.logs import files as log_files
from jobs.models import Allocation, Attempt, Job
from jobs.planner.recovery import TASK_ERRORS
from jobs.states import UNFINISHED, EndReason, Status
from skyweb.protocol import LIVE, Cause, Phase
from tests.simulation.workload import CPUS

WAITING = (Status.PENDING, Status.STARTING, Status.RECOVERING)
NO_REASON = "Waiting for the scheduler"


class Invariants:
    def __init__(self, history):
        self.history = history
        self.acknowledged = {}  # Job id -> its submission's spec, its dependencies, and its array's jobs.
        self.cancelled = set()
        self.final = {}
        self.originals = {}  # A retry's id -> that of the job that it continues.
        self.processes = {}  # By allocation.
        self.by_task = defaultdict(list)
        self.overdue_at, self.drained_at = {}, {}  # By worker name: when it was last overdue, or drained.
        self.last_attempt_id = 0
        self.preempts, self.caps = False, {}  # Caps by username. The key None is the workspace.

    # As things happen

    def on_silence(self, machine, seconds):
        if seconds > settings.WORKER_LOST_AFTER:
            self.overdue_at[str(machine)] = self.history.clock

    def on_start(self, process):
        assert process.assignment.id not in self.processes, f"allocation {process.assignment.id} started twice"
        self.processes[process.assignment.id] = process
        if "private" not in process.machine.hello.abilities:
            together = [process, *(one for one in process.machine.records.values() if one.alive)]
            owners = {one.assignment.owner for one in together} - {""}
            assert len(owners) < 2, f"{process.machine} runs the jobs of two users"
        if not process.task:
            return
        self.by_task[process.task].append(process)
        self._check_room(process)
        job_id, stage = process.task
        spec, after, _ = self.acknowledged[job_id]
        if spec.tasks[stage].recovery.exclusive:
            running = {other.attempt for other in self.by_task[process.task] if other.alive}
            assert len(running) == 1, f"attempts {running} of exclusive job {job_id} overlap"
        assert all(map(self._has_succeeded, after)), f"job {job_id} started before {after}"
        if spec.kind == "pipeline" and stage:
            assert self._did_succeed(job_id, stage - 1), f"job {job_id} began stage {stage} too soon"

    def on_run(self, process):
        if process.task:
            gang = [other for other in self.by_task[process.task] if other.attempt == process.attempt]
            ready = sum(other.seen.phase >= Phase.READY for other in gang)
            assert ready == int(process.assignment.env["SKYPILOT_NUM_NODES"]), f"part of gang {process.task} ran alone"

    def after_pass(self, at_rest):
        statuses = dict(Job.objects.values_list("id", "status"))
        assert statuses.keys() == self.acknowledged.keys(), "the jobs are not the acknowledged ones"
        for job_id, status in statuses.items():
            assert self.final.get(job_id, status) == status, f"job {job_id} changed its final status to {status}"
            if status not in UNFINISHED and job_id not in self.final:
                self.final[job_id] = status
                self._check_end(job_id, status)
                listing_counts.advance(2)
            spec, _, array = self.acknowledged[job_id]
            under_way = sum(statuses[one] in (Status.STARTING, Status.RUNNING, Status.RECOVERING) for one in array)
            assert under_way <= (spec.array.max_parallel or under_way), f"the array of job {job_id} passed its limit"
        fresh = Attempt.objects.filter(id__gt=self.last_attempt_id).order_by("id")
        found = fresh.values_list("id", "task_id", "number", "task__job__held", "task__job__owner__username")
        for self.last_attempt_id, task_id, number, held, owner in found:
            assert not held, f"task {task_id} started while it was held"
            self._check_caps(owner, self.last_attempt_id)
            if number > 1:
                self._check_cause(Attempt.objects.select_related("task").get(task_id=task_id, number=number - 1))
        if at_rest and set(statuses.values()) & set(WAITING):
            self._check_reasons()

    def at_the_end(self):
        jobs = list(Job.objects.values_list("status", "pool__name"))
        for pool in {pool for _, pool in jobs}:
            counts = Selection(self.history.admin, Filters(pool=pool)).counts
            assert counts == Counter(status for status, own in jobs if own == pool), "the tallies differ from a recount"
        for allocation in Allocation.objects.select_related("worker"):
            process = self.processes.get(allocation.id)
            if process and not process.alive and process.log is not None and allocation.worker.state != "gone":
                assert log_files.read(allocation.id, 0) == process.log, f"the log of {allocation} is not whole"

    @property
    def all_ended(self):
        if len(self.final) < len(self.acknowledged) or any(one.alive for one in self.processes.values()):
            return False
        return not Allocation.objects.filter(observed__in=LIVE).exists()

    # The checks

    def _check_room(self, new):
        together = [new, *(one for one in new.machine.records.values() if one.alive and one.task)]
        shares = Counter()
        for process in together:
            shares.update(dict.fromkeys(process.assignment.gpus, float(process.assignment.env["GPU_SHARE"])))
        assert all(share <= 1 for share in shares.values()), f"a GPU of {new.machine} was given twice"
        assert sum(int(one.assignment.env["CPUS"]) for one in together) <= CPUS, f"{new.machine} is overfilled"

    def _check_caps(self, owner, new):
        """Checks the caps when attempt `new` starts. Only an attempt that returns from a lost worker may exceed one."""
        for user in {owner, None} & self.caps.keys():
            live = Allocation.objects.filter(observed__in=LIVE, purpose="node", attempt__ended_at=None)
            nodes = list(live.filter(job__owner__username=user) if user else live)
            others = {node.job_id for node in nodes if node.attempt_id != new}
            jobs, gpus = {node.job_id for node in nodes}, sum(len(node.gpus) * node.gpu_fraction for node in nodes)
            if jobs != others:
                assert len(jobs) <= self.caps[user].get("max_jobs", len(jobs)), f"jobs {jobs} exceed a cap"
            if any(node.gpus for node in nodes if node.attempt_id == new):
                assert gpus <= self.caps[user].get("max_gpus", gpus), f"{gpus} GPUs exceed a cap"

    def _check_end(self, job_id, status):
        assert status != Status.FAILED_CONTROLLER, f"job {job_id} ended FAILED_CONTROLLER"
        assert job_id not in self.cancelled or status == Status.CANCELLED, f"cancelled job {job_id} ended {status}"
        for stage, task in enumerate(self.acknowledged[job_id][0].tasks):
            if status == Status.SUCCEEDED and task.primary:
                assert self._did_succeed(job_id, stage), f"job {job_id} is SUCCEEDED, but stage {stage} did not"
        if status != Status.SUCCEEDED:
            assert Job.objects.get(id=job_id).failure_reason, f"job {job_id} ended {status} without a reason"
            final_attempts = {"task__job_id": job_id, "end_reason__in": [EndReason.WORKER_LOST, *TASK_ERRORS]}
            for attempt in Attempt.objects.filter(**final_attempts).select_related("task"):
                self._check_cause(attempt, rerun=False)

    def _has_succeeded(self, job_id):
        retries = [one for one, original in self.originals.items() if original == job_id]
        return self.final.get(job_id) == Status.SUCCEEDED or any(map(self._has_succeeded, retries))

    def _did_succeed(self, job_id, stage):
        if job_id in self.originals and self._did_succeed(self.originals[job_id], stage):
            return True
        nodes = self.acknowledged[job_id][0].tasks[stage].num_nodes
        return nodes in Counter(one.attempt for one in self.by_task[job_id, stage] if one.succeeded).values()

    def _check_cause(self, attempt, rerun=True):
        """Checks that the attempt's recorded end reason really happened."""
        nodes = list(attempt.nodes.select_related("worker"))
        ends = [self.processes[node.id].seen for node in nodes if node.id in self.processes]
        causes, since = {end.cause for end in ends}, attempt.created_at.timestamp()

        def happened(times):
            return any(times.get(node.worker.name, 0) >= since for node in nodes)

        task = self.acknowledged[attempt.task.job_id][0].tasks[attempt.task.stage]
        has_failed = Cause.UNSAVED in causes or any(end.cause == Cause.EXITED and end.exit_code for end in ends)
        true_causes = {
            EndReason.WORKER_LOST: Cause.VANISHED in causes or happened(self.overdue_at),
            EndReason.EVICTED: happened(self.drained_at) or (self.preempts and task.preemptible),
            EndReason.LAUNCH_FAILED: Cause.LAUNCH_FAILED in causes,
            **dict.fromkeys(TASK_ERRORS, has_failed),
        }
        what = f"{attempt} of {attempt.task}"
        assert true_causes.get(attempt.end_reason), f"{what} ended for no cause: {attempt.end_reason!r}"
        if rerun:
            assert not all(node.end("").succeeded for node in nodes), f"{what} is known to have succeeded, yet reran"
            assert attempt.task.errors <= task.recovery.max_restarts_on_errors, (
                f"{what} was restarted beyond its budget"
            )

    def _check_reasons(self):
        needed = ("status", "held", "admitted", "wait_reason", "queued_as__wait_reason", "submission__gate_reason")
        for job in Job.objects.filter(status__in=WAITING).select_related("queued_as", "submission").only(*needed):
            assert not job.pending_reason.startswith(NO_REASON), f"{job} is {job.status} without a reason"
