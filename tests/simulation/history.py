"""One seeded history: random submissions and faults, then a period without faults in which every job must end."""

import math
import random
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from django.db import transaction
from django.test import override_settings

from jobs.actions.cancel import cancel
from jobs.actions.submit import submit
from jobs.logs import files as log_files
from jobs.models import Allocation, Event, Job
from jobs.queue.actions import set_held, set_limit, set_priority
from jobs.scheduler import loop as scheduler_loop
from jobs.states import Status
from pools import actions
from pools.maintenance import actions as maintenance
from pools.models import DEFAULT_POOL, Pool, PoolEvent, Worker
from pools.workers.join import issue_join_token
from skyweb.base.errors import Conflict, Refused
from skyweb.protocol import LIVE, Gpu, Hello, Phase
from tests.simulation.invariants import Invariants
from tests.simulation.machines import Machine
from tests.simulation.web import Web
from tests.simulation.workload import CPUS, GPUS, random_launch
from tests.support import worker_writers
from users.access import Caller
from users.models import Role, User

MACHINES = 4
MAX_SETTLE_TICKS = 80
LOST_AFTER = 12
OUTAGES = (0, 5, 25)  # Seconds. Some are shorter than LOST_AFTER, and some longer.
PARTITIONS = (5, 25, 40, 60)


def run_history(seed, kind=None):
    """Runs one history and rolls the database back. A broken invariant raises an AssertionError with the seed."""
    with (
        tempfile.TemporaryDirectory() as folder,
        override_settings(LOG_DIR=Path(folder), WORKER_LOST_AFTER=LOST_AFTER, HEARTBEAT=4),
        transaction.atomic(),
    ):
        history = (kind or History)(seed)
        try:
            with patch("django.utils.timezone.now", lambda: history.now), worker_writers.watching():
                history.run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}\nSKYWEB_TEST_SEED={seed} repeats it.\n{history}") from error
        transaction.set_rollback(True)


class History:
    machine_kind, invariants_kind = Machine, Invariants
    fault_ticks = 20

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.began = self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.injects_faults = True
        self.invariants, self.web = self.invariants_kind(self), Web(self)
        self.admin = Caller(User.objects.create(username="admin", role=Role.ADMIN))
        self.users = [self.admin, Caller(User.objects.create(username="member"))]
        self.machines, self.submissions, self.timeline = [], [], []
        self.scheduler_down_until = 0

    def __str__(self):
        events = [(one.at, f"job {one.job_id} {one.status}: {one.message}") for one in Event.objects.order_by("id")]
        events += [(one.at, one.message) for one in PoolEvent.objects.filter(actor="").order_by("id")]
        lines = sorted(self.timeline + events, key=lambda line: line[0])
        return "\n".join(f"{(at - self.began).total_seconds():8.3f}  {text}" for at, text in lines)

    @property
    def clock(self):
        return self.now.timestamp()

    def run(self):
        self._prepare()
        self._tick(self._steps(), 1)
        faults = self._faults()
        # Each history favours a few kinds of fault, because with all of them few jobs would run for long.
        weights = [weight * self.random.choice([0.3, 1, 2]) for weight in faults.values()]
        for _ in range(self.fault_ticks):
            steps = [step for step in self._steps() if self.random.random() < 0.9]
            if self.random.random() < 0.3:
                self.random.shuffle(steps)
            steps.insert(self.random.randrange(len(steps) + 1), self.random.choices(list(faults), weights)[0])
            self._tick(steps, self.random.uniform(1, 7))
        self._settle()

    def _prepare(self):
        for _ in range(MACHINES):
            self._add_machine()
        self._set_preemption_and_caps()
        for _ in range(3):
            self.launch()

    def _faults(self):
        return {
            self.launch: 3,
            self.repeat_launch: 1,
            self.cancel_job: 2,
            self.reorder: 1,
            self.crash_web: 1.5,
            self.crash_scheduler: 1,
            self.kill_agent: 2,
            self.cut_power: 1,
            self.replace_machine: 0.5,
            self.partition: 3.5,
            self.lose_messages: 2,
            self.repeat_message: 2,
            self.drain: 1,
            self.undrain: 1,
        }

    def _settle(self):
        """Injects no new faults, lets current outages finish, and waits for every job to end."""
        self.injects_faults = False
        self._log("the faults stop")
        self.undrain()
        with suppress(Conflict):
            set_held(self.admin, list(self.invariants.acknowledged), False)
        for _ in range(MAX_SETTLE_TICKS):
            self._tick(self._steps(), 6)
            if self.invariants.all_ended:
                self.invariants.at_the_end()
                return
        waiting = {job.id: job.pending_reason or job.status for job in Job.objects.filter(ended_at=None)}
        raise AssertionError(f"not everything ended once the faults had stopped: {waiting}")

    def _steps(self):
        agents = [machine.tick for machine in self.machines]
        return [*agents, self.web.receive, self.web.record, self._schedule, self.web.update, *agents]

    def _tick(self, steps, seconds):
        self.now += timedelta(seconds=seconds)
        for step in steps:
            self.now += timedelta(milliseconds=1)
            step()

    def _schedule(self):
        if self.clock >= self.scheduler_down_until:
            self.invariants.after_pass(at_rest=not scheduler_loop.run_pass(self.now))

    def _set_preemption_and_caps(self):
        self.invariants.preempts = self.random.random() < 0.5
        actions.set_preemption(self.admin, Pool.objects.get(name=DEFAULT_POOL), self.invariants.preempts)
        for user, workspace in [("member", None), (None, "default")]:
            if self.random.random() < 0.4:
                caps = self.random.choice([{"max_gpus": 2}, {"max_gpus": 4.5}, {"max_jobs": 2}])
                self._log(f"{user or workspace} is capped: {caps}")
                set_limit(self.admin, user, workspace, caps)
                self.invariants.caps[user] = caps

    def _add_machine(self):
        name = f"m{len(self.machines)}"
        secret = issue_join_token(Pool.objects.get(name=DEFAULT_POOL))[1]
        gpus = [Gpu(index, "L4") for index in range(GPUS)]
        hello = Hello(f"the own token of {name}", name, CPUS, 16, gpus, secret, f"{name}.test")
        # In every fourth history, half of the machines cannot keep users apart.
        hello.abilities = [] if self.seed % 4 == 1 and len(self.machines) % 2 else ["private"]
        machine = self.machine_kind(self, hello)
        self.machines.append(machine)
        machine.tick()

    def _any_machine(self):
        """Picks a random machine, favouring those that run jobs."""
        present = [machine for machine in self.machines if machine.down_until < math.inf]
        busyness = [1 + 4 * sum(one.alive for one in machine.records.values()) for machine in present]
        return self.random.choices(present, busyness)[0]

    def _outage(self, what, lengths=OUTAGES):
        seconds = self.random.choice(lengths)
        self._log(f"{what} for {seconds} s")
        return seconds

    def _log(self, text):
        self.timeline.append((self.now, f"* {text}"))

    # What users do

    def launch(self):
        final = self.invariants.final
        unfailed = [one for one in self.invariants.acknowledged if final.get(one, Status.SUCCEEDED) == Status.SUCCEEDED]
        launch, key = random_launch(self.random, unfailed), f"key-{len(self.submissions)}"
        caller = self.random.choice(self.users)
        try:
            job_ids = submit(caller, launch, key).job_ids
        except Refused as refusal:
            assert "can never" in str(refusal)  # While a machine is being replaced, or over a cap.
            if not self.submissions:
                self.launch()
            return
        self.submissions.append((caller, launch, key, job_ids))
        self._log(f"jobs {job_ids} are submitted by {caller.user}, after {launch.after}: {launch.yaml}")
        spec = Job.objects.get(id=job_ids[0]).submission.spec
        self.invariants.acknowledged |= dict.fromkeys(job_ids, (spec, launch.after, job_ids))

    def repeat_launch(self):
        caller, launch, key, job_ids = self.random.choice(self.submissions)
        assert submit(caller, launch, key).job_ids == job_ids, "a repeated submission made other jobs"

    def cancel_job(self):
        job_id = self.random.choice(list(self.invariants.acknowledged))
        self.invariants.cancelled.update(cancel(self.admin, [job_id]).job_ids)

    def reorder(self):
        job_id = self.random.choice(list(self.invariants.acknowledged))
        with suppress(Conflict):
            if self.random.random() < 0.5:
                set_priority(self.admin, [job_id], self.random.choice([-5, 9]))
            else:
                set_held(self.admin, [job_id], self.injects_faults and self.random.random() < 0.7)

    def drain(self, machine=None):
        machine = machine or self._any_machine()
        if worker := Worker.objects.filter(name=str(machine)).first():
            self._log(f"{machine} is drained")
            maintenance.drain(self.admin, worker)
            self.invariants.drained_at[worker.name] = math.inf

    def undrain(self):
        for worker in Worker.objects.filter(removal_requested_at=None).exclude(
            drained_at=None, set_aside_until=None, blame=""
        ):
            self._log(f"{worker} is put back")
            maintenance.undrain(self.admin, worker)
            self.invariants.drained_at[worker.name] = self.clock

    def replace_machine(self):
        machine = self._any_machine()
        if worker := Worker.objects.filter(name=str(machine)).first():
            self._log(f"{machine} dies for good, and is removed")
            machine.lose_power(math.inf)
            actions.remove_worker(self.admin, worker)
            self.invariants.drained_at[worker.name] = math.inf
            self._add_machine()

    # What goes wrong

    def crash_web(self):
        self.web.crash(self._outage("the web server is down"))
        for allocation in Allocation.objects.filter(observed__in=LIVE).order_by("id").values_list("id", flat=True):
            if (size := log_files.size_of(allocation)) and self.random.random() < 0.3:  # The log's tail was unsynced.
                with log_files.path_of(allocation).open("r+b") as file:
                    file.truncate(self.random.randrange(size))

    def crash_scheduler(self):
        with transaction.atomic():
            scheduler_loop.run_pass(self.now)
            transaction.set_rollback(True)
        self.scheduler_down_until = self.clock + self._outage("the scheduler dies in a pass, and is down")

    def kill_agent(self):
        machine = self._any_machine()
        machine.kill_agent(self._outage(f"the agent of {machine} is down"))

    def cut_power(self):
        machine = self._any_machine()
        started = Allocation.objects.filter(observed__gt=Phase.ASSIGNED).values_list("id", flat=True)
        machine.lose_power(self._outage(f"{machine} has no power"), self.random.choice([set(), set(started)]))

    def partition(self):
        machine = self._any_machine()
        machine.cut_off_until = self.clock + self._outage(f"{machine} is cut off", PARTITIONS)

    def lose_messages(self):
        if self.web.sockets:
            socket = self.random.choice(self.web.sockets)
            self._log(f"a connection of {socket.machine} breaks")
            for stream in (socket.to_agent, socket.to_server):
                stream.waiting.clear()
            self.web.disconnect(socket)

    def repeat_message(self):
        for socket in self.web.sockets:
            for stream in (socket.to_agent, socket.to_server):
                if stream.delivered:
                    stream.put(self.random.choice(stream.delivered))
