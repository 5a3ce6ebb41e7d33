"""Histories of one warm pool that runs arrays through updates, rollbacks, broken workers and maintenance."""

import json
import math
from collections import Counter
from contextlib import suppress
from datetime import timedelta

from django.conf import settings

from jobs.actions.submit import Launch, submit
from jobs.models import Allocation, Job, Suspicion
from jobs.planner.suspicion import PAUSE_AFTER
from pools import actions
from pools.apply import apply_pool, rollback
from pools.maintenance import actions as maintenance
from pools.maintenance.replies import drain_status
from pools.models import Drain, Pool, Worker
from pools.workers.join import issue_join_token
from skyweb.base.errors import Conflict, Refused
from skyweb.protocol import LIVE, Cause, Hello, Phase
from tests.simulation.history import MACHINES, History
from tests.simulation.invariants import Invariants
from tests.simulation.machines import Machine
from tests.simulation.workload import CPUS

POOL = "lab"
WORKS, HANGS, FAILS = "works", "hangs", "fails"  # The last word of a pool's setup, or the whole of a job's script.
SLOTS = 2  # How many jobs fit on a machine.
MAX_PROBES = 2


class ServiceMachine(Machine):
    """Its jobs fail only if their script always does, or if the machine is broken."""

    is_broken = was_broken = False
    setup = ""  # The script of the latest setup that began here.

    def start(self, assignment, want, hosts):
        if assignment.prepares_home:
            self.setup = assignment.setup
        super().start(assignment, want, hosts)

    def _work(self, process):
        clock, seen, assignment = self.history.clock, process.seen, process.assignment
        if seen.phase == Phase.SETUP and clock >= process.step_ends_at and not assignment.setup.endswith(HANGS):
            seen.phase = Phase.READY
            if assignment.setup.endswith(FAILS):
                self._end(process, Cause.EXITED, 1)
        if seen.phase == Phase.READY and process.want == process.want.RUN:
            self._run(process)
            process.step_ends_at = clock + self.random.uniform(1, 5) * self.history.injects_faults
            if self.is_broken or assignment.run == FAILS:
                self._end(process, Cause.EXITED, 1)
        if seen.phase == Phase.RUNNING and clock >= process.step_ends_at:
            self._end(process, Cause.EXITED, 0)


class ServiceInvariants(Invariants):
    def __init__(self, history):
        super().__init__(history)
        self.oldest_allowed = {}  # By job: the number of the oldest version that it may run on.
        self.abandoned = set()  # The numbers of the versions that a rollback has left.
        self.last_node_id = 0
        self.probes = Counter()  # By array and worker.

    def on_start(self, process):
        super().on_start(process)
        name = str(process.machine)
        assert name not in self.history.said_safe, (
            f"allocation {process.assignment.id} began on {name}, said to be safe"
        )
        if process.task and (node := Allocation.objects.get(id=process.assignment.id)).pool_version:
            recorded = node.pool_version.spec.tasks[0].setup
            is_stale = node.attempt.ended_at is not None  # Its worker was lost, and has been set up anew.
            assert recorded == process.machine.setup or is_stale, f"{node} records another version than it ran on"

    def before_pass(self):
        nodes = Allocation.objects.filter(observed__in=LIVE, purpose="node", attempt__ended_at=None)
        self.running = set(nodes.values_list("job__submission", "worker"))
        rows = Suspicion.objects.values_list("array", "worker", "failures", "blamed_on")
        self.suspects = {(array, worker): (failures, blamed) for array, worker, failures, blamed in rows}

    def after_pass(self, at_rest):
        super().after_pass(at_rest)
        pool = self.history.pool
        nodes = Allocation.objects.filter(id__gt=self.last_node_id, purpose="node").order_by("id")
        for node in nodes.select_related("worker", "pool_version", "job"):
            self.last_node_id = node.id
            self._check_version(node, pool)
            self._check_maintenance(node)
            self._check_suspect(node)
        for worker in Worker.objects.exclude(blame=""):
            assert self.history.machine_of(worker).was_broken, f"worker {worker} is blamed, but never was broken"

    @property
    def all_ended(self):
        if len(self.final) < len(self.acknowledged) or any(one.alive and one.task for one in self.processes.values()):
            return False
        workers = Worker.objects.exclude(state="gone")
        is_rolled_out = [(one.status, one.version_id) for one in workers] == [
            ("READY", self.history.pool.version_id)
        ] * MACHINES
        return is_rolled_out and not Allocation.objects.filter(observed__in=LIVE, purpose="node").exists()

    def _check_version(self, node, pool):
        number = node.pool_version.number
        assert number not in self.abandoned, f"job {node.job_id} was given version {number} after its rollback"
        is_falling_back = pool.version.failures or (pool.version.mode == "blue_green" and pool.infra)
        if number < self.oldest_allowed[node.job_id] and not is_falling_back:
            raise AssertionError(f"job {node.job_id} was given version {number}, which is older than its launch")

    def _check_maintenance(self, node):
        limit = self.acknowledged[node.job_id][0].tasks[0].time_limit
        limit = limit and limit - node.task.ran_for
        for drain in Drain.objects.all():
            if drain.worker_id in (None, node.worker_id):
                left = (drain.starts_at - self.history.now).total_seconds()
                assert left > 0, f"job {node.job_id} was given drained worker {node.worker}"
                assert left > (limit or 0), f"the time limit of job {node.job_id} crosses the {drain}"

    def _check_suspect(self, node):
        array, worker = key = node.job.submission_id, node.worker_id
        failures, blamed = self.suspects.get(key, (0, ""))
        if not Suspicion.objects.filter(array=array, worker=worker).exists():
            return
        assert not blamed, f"job {node.job_id} was given worker {node.worker}, which its array blames"
        peers = [peer for other, peer in self.running if other == array and peer != worker]
        able = Worker.objects.filter(id__in=peers, version=node.pool_version, retiring=False)
        if failures >= PAUSE_AFTER and self.acknowledged[node.job_id][0].tasks[0].run != FAILS:
            if any(one.status == "READY" and not self.history.machine_of(one).was_broken for one in able):
                self.probes[key] += not Drain.objects.exists()
            assert self.probes[key] <= MAX_PROBES, f"worker {node.worker} keeps getting array {array}, which it fails"


class ServiceHistory(History):
    """With an even seed, machines join the pool by hand. With an odd one, the history is the pool's provisioner."""

    machine_kind, invariants_kind = ServiceMachine, ServiceInvariants
    fault_ticks = 30

    def __init__(self, seed):
        super().__init__(seed)
        self.is_provisioned = seed % 2
        self.said_safe = set()  # The names of the drained machines that may be rebooted.
        self.files = []

    @property
    def pool(self):
        return Pool.objects.select_related("version").get(name=POOL)

    def machine_of(self, worker):
        return next(machine for machine in self.machines if str(machine) == worker.name)

    def _prepare(self):
        if not self.is_provisioned:
            actions.create_pool(self.admin, POOL)
            for _ in range(MACHINES):
                self._add_machine()
        self.apply(WORKS)
        while [worker.status for worker in Worker.objects.exclude(state="gone")].count("READY") < MACHINES:
            self._tick(self._steps(), 3)
        self._submit(60, WORKS, {"time_limit": "2m"} if self.seed % 3 == 1 else {})
        if fault := [self.break_machine, self.schedule_drain, None][self.seed % 3]:
            fault()  # Before other faults hold up the array.
            for _ in range(8):
                self._tick(self._steps(), 2)

    def _faults(self):
        own = {self.apply: 6, self.roll_back: 4, self.break_machine: 6, self.schedule_drain: 4, self.undrain: 3}
        left_out = (self.repeat_launch, self.replace_machine)
        faults = {fault: weight / 2 for fault, weight in super()._faults().items() if fault not in left_out}
        return faults | own | {self.launch: 4}

    def _settle(self):
        for machine in self.machines:
            machine.is_broken = False
        if self.pool.version.failures or not self.pool.version.spec.tasks[0].setup.endswith(WORKS):
            self.apply(WORKS)
        super()._settle()

    def _steps(self):
        return [*super()._steps(), self._provision, self._ask_if_safe]

    def _schedule(self):
        self.invariants.before_pass()
        super()._schedule()

    def _add_machine(self, worker=None):
        name = worker.name if worker else f"m{len(self.machines)}"
        secret = issue_join_token(self.pool, worker=worker)[1]
        hello = Hello(f"the own token of {name}", name, CPUS, 16, [], secret, f"{name}.test")
        hello.abilities, hello.separate_user = ["private"], True
        self.machines.append(self.machine_kind(self, hello))
        self.machines[-1].tick()

    def _any_machine(self):
        return super()._any_machine() if any(one.down_until < math.inf for one in self.machines) else self.machines[0]

    def _provision(self):
        known = set(map(str, self.machines))
        for worker in Worker.objects.exclude(infra="").exclude(machine_state="gone").order_by("id"):
            if worker.state == "provisioning" and worker.name not in known:
                self._add_machine(worker)
            elif worker.state in ("stopping", "failed"):
                if worker.name in known:
                    self.machine_of(worker).lose_power(math.inf)
                Worker.objects.filter(id=worker.id).update(machine_state="gone")

    def _ask_if_safe(self):
        for worker in Worker.objects.exclude(state="gone").exclude(drained_at=None).exclude(token_digest=None):
            if drain_status(self.admin, worker)["safe"]:
                self.said_safe.add(worker.name)
                for process in self.machine_of(worker).records.values():
                    is_ready_setup = process.assignment.prepares_home and process.seen.phase == Phase.READY
                    assert not process.alive or is_ready_setup, f"{worker} is said to be safe while it works"

    # What users do

    def launch(self):
        ours = self.random.choice([{}, {}, {"time_limit": "20s"}, {"time_limit": "2m"}])
        size, nodes = self.random.choice([(2, 1), (12, 1), (12, 1), (40, 1), (2, 2)])
        self._submit(size, self.random.choice([WORKS] * 5 + [FAILS]), ours, nodes)

    def _submit(self, size, script, ours, nodes=1):
        task = {
            "num_nodes": nodes,
            "resources": {"cpus": CPUS // SLOTS},
            "envs": {"STAGE": "0", "CPUS": str(CPUS // SLOTS), "GPU_SHARE": "0"},
            "config": {"skyweb": ours},
            "run": script,
        }
        launch = Launch(json.dumps(task), pool=POOL, num_jobs=size)
        caller = self.random.choice(self.users)
        try:
            job_ids = submit(caller, launch).job_ids
        except Refused as refusal:
            assert "can never" in str(refusal)  # Until a worker of a new version has reported its size.
            return
        self.submissions.append((caller, launch, "", job_ids))
        self._log(f"jobs {job_ids[0]} to {job_ids[-1]} are submitted by {caller.user}: {launch.yaml}")
        spec = Job.objects.get(id=job_ids[0]).submission.spec
        self.invariants.acknowledged |= dict.fromkeys(job_ids, (spec, [], job_ids))
        self.invariants.oldest_allowed |= dict.fromkeys(job_ids, self.pool.version.number)

    def apply(self, outcome=None):
        setup = f"file {len(self.files) + 1} {outcome or self.random.choice([WORKS, WORKS, HANGS, FAILS])}"
        self.files.append(json.dumps({"pool": {"workers": MACHINES}, "resources": {"cpus": 1}, "setup": setup}))
        self._apply(self.files[-1])

    def roll_back(self):
        if self.random.random() < 0.3:
            self._apply(self.random.choice(self.files[-3:]))
            return
        before = self.pool.version.number
        with suppress(Refused):
            rollback(self.admin, self.pool)
        self._note_version(before)

    def _apply(self, file):
        before = Pool.objects.filter(name=POOL).values_list("version__number", flat=True).first() or 0
        apply_pool(self.admin, POOL, file, mode=self.random.choice(["rolling"] * 3 + ["blue_green"]))
        self._note_version(before)

    def _note_version(self, before):
        version, invariants = self.pool.version, self.invariants
        self._log(f"the pool goes from version {before} to {version.number}: {version.yaml}, {version.mode}")
        if version.number < before:
            invariants.abandoned.update(range(version.number + 1, before + 1))
            allowed = invariants.oldest_allowed
            allowed |= {job_id: min(number, version.number) for job_id, number in allowed.items()}

    def drain(self, machine=None):
        with suppress(Conflict):  # The worker is gone.
            super().drain(machine)

    def schedule_drain(self):
        workers = list(Worker.objects.exclude(state="gone").order_by("id"))
        scope = self.random.choice([None, self.pool, *workers])
        if (isinstance(scope, Worker) and scope.name in self.said_safe) or (
            self.said_safe and not isinstance(scope, Worker)
        ):
            return  # A later time would replace the drain that is in force.
        at = self.now + timedelta(seconds=self.random.choice([5, 30, 30 + settings.STOP_GRACE + 15]))
        self._log(maintenance.drain(self.admin, scope, self.random.random() < 0.7, "kernel upgrade", at))
        names = [scope.name] if isinstance(scope, Worker) else [f"{POOL}-{number}" for number in range(100)]
        self.invariants.drained_at |= dict.fromkeys([*names, *map(str, workers if len(names) > 1 else [])], math.inf)

    def undrain(self):
        self.said_safe.clear()
        for drain in Drain.objects.order_by("-id"):
            with suppress(Conflict):
                self._log(maintenance.undrain(self.admin, drain.worker or drain.pool))
        drained_at = self.invariants.drained_at
        drained_at |= {name: min(at, self.clock) for name, at in drained_at.items()}
        if not self.injects_faults:
            for worker in Worker.objects.filter(removal_requested_at=None).exclude(state="gone"):
                maintenance.undrain(self.admin, worker)

    # What goes wrong

    def break_machine(self):
        if not any(machine.is_broken and machine.down_until < math.inf for machine in self.machines):
            machine = self._any_machine()
            machine.is_broken = machine.was_broken = True
            self._log(f"{machine} breaks")
