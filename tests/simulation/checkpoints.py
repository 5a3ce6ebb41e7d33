"""Histories in which every job writes checkpoints, with full disks, evictions during a write, limits and retries."""

import math
import os
import tempfile
from collections import Counter, defaultdict
from datetime import timedelta
from pathlib import Path

from django.conf import settings
from django.test import override_settings

from jobs.actions.retry import retry
from jobs.models import Job, Snapshot
from jobs.outputs import unsaved
from jobs.states import Status
from skyweb.protocol import SnapshotKind
from tests.simulation.history import History
from tests.simulation.invariants import Invariants
from tests.simulation.savers import SavingMachine, made_up
from tests.simulation.trainer import LAYOUTS, Trainer, checkpoints_in
from tests.support import outputs

STEP = 0.5  # Seconds between two writes of a job, and between two chances for an agent to save.


class CheckpointInvariants(Invariants):
    """Compares what the server and the later attempts have with what the jobs wrote."""

    def __init__(self, history):
        super().__init__(history)
        self.states = defaultdict(list)  # By first try and stage: each whole state that was written, with its step.
        self.saved_step = Counter()  # By job and stage: the newest step that the server has had.
        self.trainers = defaultdict(dict)  # By job and stage, and then by attempt.
        self.awaited = {}  # A retry -> the job whose unsaved output it must wait for.
        self.checked = set()

    def on_whole(self, task, trainer, step):
        self.states[self._first_try(task[0]), task[1]].append((step, checkpoints_in(self._merged(trainer))))

    def on_restore(self, output):
        job_id, stage = task = output.process.task
        what = f"attempt {output.process.attempt} of job {job_id}, stage {stage}, was given"
        output.step = self._step_of(task, output.folder.data, what)
        saved = max(self.saved_step[task], self.saved_step[self.awaited.get(job_id), stage])
        assert output.step >= saved, f"{what} step {output.step}, but step {saved} was saved"

    def on_save(self, output):
        job_id, stage = task = output.process.task
        whole = Snapshot.objects.filter(task__job=job_id, task__stage=stage).exclude(kind=SnapshotKind.UNFINISHED.value)
        if (snapshot := whole.order_by("id").last()) and (task, snapshot.digest) not in self.checked:
            self.checked.add((task, snapshot.digest))
            files = outputs.contents(snapshot.lineage, snapshot.digest)
            step = self._step_of(task, files, f"a {snapshot.kind} snapshot of job {job_id}, stage {stage}, has")
            self.saved_step[task] = max(step, self.saved_step[task])

    def on_last_save(self, output):
        job_id, stage = output.process.task
        if output.folder.data and not output.process.assignment.in_gang:
            newest = Snapshot.objects.filter(task__job=job_id, task__stage=stage).order_by("id").last()
            is_saved = newest and outputs.contents(newest.lineage, newest.digest) == output.folder.data
            assert is_saved, f"what job {job_id} ended with is not saved"

    def on_retry(self, original, new):
        spec = self.acknowledged[original][0]
        self.acknowledged[new], self.originals[new] = (spec, [], [new]), original
        self.saved_step.update({(new, stage): self.saved_step[original, stage] for stage in range(len(spec.tasks))})
        if unsaved.kept(job=original).exists():
            self.awaited[new] = original

    @property
    def all_ended(self):
        machines = [machine for machine in self.history.machines if machine.down_until < math.inf]
        return super().all_ended and not any(one.unsaved for machine in machines for one in machine.outputs.values())

    def _check_end(self, job_id, status):
        super()._check_end(job_id, status)
        for stage, task in enumerate(self.acknowledged[job_id][0].tasks if status == Status.SUCCEEDED else ()):
            ended = [one for one in self.trainers[job_id, stage].values() if all(one.nodes.values())]
            written = [self._merged(one) for one in ended if all(node.process.succeeded for node in one.nodes.values())]
            if task.primary and written:
                saved = outputs.saved(job_id, str(stage))
                assert saved in written, f"job {job_id} is SUCCEEDED, but the output of stage {stage} is not saved"

    def _merged(self, trainer):
        """A node also has the other nodes' files from an earlier attempt, which it does not update."""
        merged = {}
        for rank, node in trainer.nodes.items():
            own, stage = (f"/{rank}/", f"rank{rank}."), node.process.task[1]
            data = node.folder.data.items()
            merged |= {name: text for name, text in data if f"task{stage}/" not in name or any(map(name.count, own))}
        return merged

    def _step_of(self, task, files, what):
        """Returns the step of the state that the files are. A pipeline's stage begins with the stage before's."""
        (job_id, stage), files = task, checkpoints_in(files)
        first, is_pipeline = self._first_try(job_id), self.acknowledged[job_id][0].kind == "pipeline"
        starts = [{}]
        if stage and is_pipeline:
            tries = [one for one in self.acknowledged if self._first_try(one) == first]
            before = [one for each in tries for one in self.trainers[each, stage - 1].values()]
            ended = [one for one in before if all(node and node.process.succeeded for node in one.nodes.values())]
            starts = [checkpoints_in(self._merged(one)) for one in ended]
        steps = [step for step, state in self.states[first, stage] if state == files] + [0] * (files in starts)
        found = {name: (len(text), text[1:40].strip()) for name, text in sorted(files.items())}
        assert steps, f"{what} files that were never a whole checkpoint: {found}"
        return steps[0]

    def _first_try(self, job_id):
        return self._first_try(self.originals[job_id]) if job_id in self.originals else job_id


class CheckpointHistory(History):
    machine_kind, invariants_kind = SavingMachine, CheckpointInvariants

    def run(self):
        self.full_until = self.limited_until = 0
        self.trainers, self.layouts = [], defaultdict(lambda: self.random.choice(LAYOUTS))
        # The server syncs each save, which is slow on a disk.
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
            self.folder = Path(folder)
            with override_settings(HOME=self.folder, OUTPUT_DIR=self.folder / "outputs", OUTPUT_INTERVAL=4):
                settings.OUTPUT_DIR.mkdir()
                with made_up(self):
                    super().run()

    @property
    def free_bytes(self):
        return 0 if self.clock < self.full_until else 1 << 40

    def pass_time(self, seconds):
        self.now += timedelta(seconds=seconds)

    def join_trainer(self, output):
        process, invariants = output.process, self.invariants
        attempts, env = invariants.trainers[process.task], process.assignment.env
        if process.attempt not in attempts:
            layout, nodes = self.layouts[env["SKYPILOT_TASK_ID"]], int(env["SKYPILOT_NUM_NODES"])

            def on_whole(step):
                invariants.on_whole(process.task, attempts[process.attempt], step)

            attempts[process.attempt] = Trainer(self.random, layout, process.task[1], nodes, output.step, on_whole)
            self.trainers.append(attempts[process.attempt])
        output.trainer = attempts[process.attempt]
        output.trainer.nodes[int(process.assignment.run_env["SKYPILOT_NODE_RANK"])] = output

    def _settle(self):
        for _ in range(2):
            self.retry_job()
        super()._settle()

    def _tick(self, steps, seconds):
        for _ in range(math.ceil(seconds / STEP)):
            settings.MAX_OUTPUT_BYTES = 1 if self.clock < self.limited_until else None
            self.pass_time(STEP / 2)
            for trainer in self.trainers:
                trainer.advance()
            self.pass_time(STEP / 2)
            for machine in self.machines:
                machine.save()
        super()._tick(steps, 0)

    def _faults(self):
        own = {self.evict_writer: 4, self.fill_server: 2, self.fill_worker: 2, self.lower_limit: 1, self.retry_job: 4}
        return {fault: weight / 2 for fault, weight in super()._faults().items()} | own | {self.undrain: 2}

    def evict_writer(self):
        writers = [
            machine for machine in self.machines if any(one.folder.open_names for one in machine.outputs.values())
        ]
        if writers:
            self.drain(self.random.choice(writers))
            self._tick(self._steps() * 2, 0)
            self.undrain()

    def fill_server(self):
        self.full_until = self.clock + self._outage("the server's disk is full", (5, 15, 30))
        if self.random.random() < 0.3:
            self.cancel_job()

    def fill_worker(self):
        machine = self._any_machine()
        machine.full_until = self.clock + self._outage(f"the disk of {machine} is full", (2, 8))

    def lower_limit(self):
        self.limited_until = self.clock + self._outage("every output is over the limit", (10, 25))

    def retry_job(self):
        """Retries a job that is in no array and has no dependency."""
        known, final = self.invariants.acknowledged, self.invariants.final
        failed = [one for one, status in final.items() if status != Status.SUCCEEDED and known[one][1:] == ([], [one])]
        if candidates := list(Job.objects.filter(id__in=failed, latest_try=None).order_by("id")):
            weights = [
                1 + 20 * any(one.step for one in self.invariants.trainers[job.id, 0].values()) for job in candidates
            ]
            original = self.random.choices(candidates, weights)[0].id
            [new] = retry(self.admin, [original]).job_ids
            self._log(f"job {original} is retried as job {new}")
            self.invariants.on_retry(original, new)
