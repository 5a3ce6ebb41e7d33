"""Restoring a server while its workers run. The reconciler and journal are real, and a rollback is the restore."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest
from django.db import transaction

from jobs.actions.cancel import cancel
from jobs.actions.rerun import rerun
from jobs.actions.retry import Retry, retry
from jobs.actions.submit import Launch
from jobs.agents.admission import admit_agents
from jobs.agents.assignments import task_ids_of
from jobs.agents.desired_state import pending_messages
from jobs.agents.listening import record_listening
from jobs.agents.reports import PendingReports, record_reports
from jobs.listing.counts import array_counts
from jobs.models import Allocation, Job, Output
from jobs.queue.actions import set_held
from jobs.restore import adoption, catch_up
from jobs.schedules import launcher
from jobs.schedules.actions import Timing, create_schedule
from pools.actions import create_pool
from pools.apply import apply_pool, rollback
from pools.models import ForeignMachine, Pool, Worker
from pools.provisioning import queries as provisioning_queries
from pools.workers.join import issue_join_token
from skyweb import protocol
from skyweb.agent.connection import journal
from skyweb.agent.connection.reconciler import Reconciler
from skyweb.base.errors import Conflict
from skyweb.ops.backup import id_gap
from skyweb.protocol import Cause, Desired, Hello, Observation, Phase, Refusal, Report, SnapshotKind, Want
from tests.pools.conftest import sky  # noqa: F401 (a fixture)
from tests.pools.provisioning.test_provisioner import Inline
from tests.support.counting import queries
from tests.support.outputs import save, start
from users.tokens.issue import new_secret

PIPELINE = "name: p\n---\nname: one\nrun: a\n---\nname: two\nrun: b\n---\nname: three\nrun: c"
GROUP = "name: g\nexecution: parallel\n---\nname: one\nrun: a\n---\nname: two\nrun: b"
GANG = "run: work\nnum_nodes: 2"


class Agent:
    """An agent, and its reconciler's Runner. `starts` and `stops` list job ids, and 0 for a pool's setup."""

    def __init__(self, world, folder, name, pool="default", cpus=1, worker=None):
        pool = worker.pool if worker else Pool.objects.get(name=pool)
        join_token = issue_join_token(pool, worker=worker)[1]
        self.hello = Hello(new_secret(), name, cpus, 16, join_token=join_token)
        self.world, self.jobs, self.seen, self.starts, self.stops, self.outputs = world, {}, {}, [], [], set()
        self.journal = journal.JournalFile(
            folder / name, lambda: self.reconciler.observations(), self.outputs.__contains__
        )
        self.reconciler = Reconciler(self, self.journal.record_end)
        world.agents.append(self)
        self.connect()

    def connect(self, edit=lambda page: page):
        [admission] = admit_agents([replace(self.hello, receipt=self.journal.worker_receipt())], self.world.now)
        if isinstance(admission, Refusal):
            return admission
        self.connection, worker = admission
        self.worker_id = worker.id
        self.journal.save_worker_receipt(self.connection.receipt)
        self.reconciler.reset_connection()
        self.world.settle()  # The scheduler does not wait for the journal.
        for page in self.journal.pages() if worker.unreported else ():
            page = protocol.decode(protocol.encode(replace(edit(page), clock=self.world.now.timestamp())))
            adoption.apply_journal_page(self.connection, page, self.world.now)
        return self.world.settle()

    def listen(self):
        updates = pending_messages([self.connection])
        for _, message in updates:
            assert isinstance(message, Desired), message
            self.journal.record_desired(message := protocol.decode(protocol.encode(message)))
            self.reconciler.apply_desired(message)
            self.journal.rotate_if_full()
        return self.report() or bool(updates)

    def report(self):
        observations = self.connection and self.reconciler.take_observations()
        if self.connection:
            reports = PendingReports(self.world.now)
            reports.add(Report(self.world.now.timestamp(), observations), self.world.now)
            record_reports({self.connection: reports}, self.world.now)
        return bool(observations)

    def end(self, job, exit_code=0, output=False):
        [key] = [key for key, seen in self.seen.items() if self.jobs[key] == job and seen.phase != Phase.ENDED]
        self.outputs.update([key] * output)
        self._move(key, Phase.ENDED, cause=Cause.EXITED, exit_code=exit_code, ended_at=self.world.now.timestamp())
        self.world.settle()

    def start(self, assignment, want, hosts):
        self.jobs[assignment.id] = int(assignment.env.get("SKYPILOT_MANAGED_JOB_ID", 0))
        self.starts.append(self.jobs[assignment.id])
        self.seen[assignment.id] = Observation(assignment.id, Phase.SETUP, self.world.now.timestamp())
        self.update_want(assignment.id, want, hosts)

    def update_want(self, allocation, want, hosts):
        if want == Want.STOP:
            self.stops.append(self.jobs[allocation])
            self._move(allocation, Phase.ENDED, cause=Cause.STOPPED, ended_at=self.world.now.timestamp())
        else:
            self._move(allocation, Phase.RUNNING if want == Want.RUN else Phase.READY)

    def forget(self, allocation):
        self.seen.pop(allocation, None)

    def _move(self, allocation, phase, **facts):
        self.seen[allocation] = replace(self.seen[allocation], phase=phase, **facts)
        self.reconciler.observe(self.seen[allocation], 0)


@pytest.fixture
def join(world, tmp_path):
    return lambda name, **more: Agent(world, tmp_path, name, **more)


@contextmanager
def forgotten(world):
    """A backup is taken on entry, and restored on exit. No agent has connected yet."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
    for agent in world.agents:
        agent.connection = None
    Worker.objects.update(connected=False)
    id_gap.skip_unknown(world.now.timestamp())
    catch_up.begin(world.now)
    record_listening(world.now, fresh=True)
    world.settle()


def wait(world, seconds=20):
    world.wait(seconds)
    while catch_up.finish(world.now):
        world.settle()
    world.settle()


@pytest.mark.parametrize("order", [1, -1])
def test_no_job_is_killed_or_repeated(world, join, order):
    first, second = join("first"), join("second")
    a = world.submit()
    b = world.submit(after=[a])
    with forgotten(world):
        c = world.submit("name: late\nrun: work")
        first.end(a)
    for agent in [first, second][::order]:
        agent.connect()
        wait(world)
    later = world.submit()
    assert world.status(a, b, c, later) == ["SUCCEEDED", "RUNNING", "RUNNING", "PENDING"]
    second.end(c, exit_code=3)
    first.end(b)
    assert (world.status(b), world.job(c)["name"], world.job(c)["exit_code"]) == ("SUCCEEDED", "late", 3)
    assert (first.starts, second.starts, first.stops + second.stops) == ([a, b], [c, later], [])


def test_a_waiting_job_says_why_and_runs_once_a_silent_worker_is_lost_but_a_new_job_runs_at_once(world, join):
    silent, heard = join("silent"), join("heard")
    _, brief, waiting = world.submit(num_jobs=3)
    with forgotten(world):
        heard.connection = None
        heard.end(brief)
    heard.connect()
    wait(world, 100)
    assert world.job(waiting)["pending_reason"] == catch_up.WAITING
    heard.end(new := world.submit())
    wait(world, 30)
    assert heard.starts == [brief, new, silent.starts[0]]
    assert "restored" not in world.job(waiting)["pending_reason"]
    heard.end(silent.starts[0])
    assert world.status(waiting) == "RUNNING"


@pytest.mark.parametrize("is_known", [True, False])
def test_an_array_goes_on_with_the_members_that_have_not_run(world, join, is_known):
    def launch():
        return world.submit("run: work\nconfig: {skyweb: {max_parallel: 2}}", num_jobs=5)

    agent = join("box", cpus=4)
    members = is_known and launch()
    with forgotten(world):
        members = members or launch()
        agent.end(members[0])
        agent.end(members[1], exit_code=1)
    agent.connect()
    wait(world)
    assert world.status(*members) == ["SUCCEEDED", "FAILED", "RUNNING", "RUNNING", "PENDING"]
    for member in members[2:]:
        agent.end(member)
    assert (agent.starts, agent.stops) == (members, [])


@pytest.mark.slow
def test_an_array_of_very_short_jobs_in_lanes_runs_each_once(world, join):
    def work(rounds):
        for agent in agents * rounds:
            for key in [key for key, seen in agent.seen.items() if seen.phase == Phase.RUNNING]:
                agent.end(agent.jobs[key])

    agents = [join("a"), join("b")]
    members = world.submit(num_jobs=100)
    work(1)
    assert Allocation.objects.exclude(lane=None).exists()
    with forgotten(world):
        for _ in range(2):
            agents[0].reconciler.hand_back_overdue()
        work(15)
    for agent in agents[::-1]:
        agent.connect()
    wait(world)
    work(40)
    assert sorted(agents[0].starts + agents[1].starts) == members
    assert set(world.status(*members)) == {"SUCCEEDED"}


@pytest.mark.parametrize("is_known", [True, False])
def test_a_pipeline_goes_on_from_its_stage_though_the_worker_of_the_one_before_is_gone(world, join, is_known):
    gone, stays = join("gone"), join("stays")
    job = is_known and world.submit(PIPELINE)
    with forgotten(world):
        job = job or world.submit(PIPELINE)
        Worker.objects.filter(name="gone").update(drained_at=world.now)
        gone.end(job)
    stays.connect()
    wait(world, 130)
    stays.end(job)
    stays.end(job)
    assert (world.status(job), stays.starts, stays.stops) == ("SUCCEEDED", [job, job], [])


def test_a_job_whose_dependent_has_started_is_not_run_again_though_its_worker_is_gone(world, join):
    gone, stays = join("gone"), join("stays")
    a = world.submit()
    b = world.submit(after=[a])
    with forgotten(world):
        Worker.objects.filter(name="gone").update(drained_at=world.now)
        gone.end(a)
    stays.connect()
    wait(world, 130)
    stays.end(b)
    assert (world.status(a, b), stays.starts) == (["SUCCEEDED", "SUCCEEDED"], [b])


@pytest.mark.parametrize("file", [GANG, GROUP])
def test_a_job_on_several_workers_is_judged_only_by_all_of_them(world, join, file):
    early, late = join("early"), join("late")
    with forgotten(world):
        job = world.submit(file)
        early.end(job)
    early.connect()
    wait(world, 50)
    assert Job.objects.get(id=job).ended_at is None
    late.connect()
    wait(world)
    assert world.status(job) == "RUNNING"
    late.end(job)
    assert (world.status(job), early.starts + late.starts, late.stops) == ("SUCCEEDED", [job, job], [])


def test_a_gang_that_has_lost_a_worker_starts_again(world, join):
    stays, _, spare = join("stays"), join("gone"), join("spare")
    with forgotten(world):
        job = world.submit(GANG)
    stays.connect()
    spare.connect()
    wait(world, 130)
    assert (world.status(job), stays.stops, stays.starts, spare.starts) == ("RUNNING", [job], [job, job], [job])


@pytest.mark.parametrize("order", [1, -1])
def test_the_latest_attempt_stands(world, join, order):
    first, second = join("first"), join("second")
    job = world.submit("run: work\nresources: {job_recovery: {max_restarts_on_errors: 1}}")
    with forgotten(world):
        first.end(job, exit_code=1)
        world.wait(5)
    for agent in [first, second][::order]:
        agent.connect()
    wait(world)
    second.end(job)
    assert (world.status(job), world.job(job)["recovery_count"]) == ("SUCCEEDED", 1)
    assert (first.starts, second.starts) == ([job], [job])


def test_a_running_job_that_was_cancelled_stays_cancelled_and_a_retry_stays_one(world, join):
    agent = join("box")
    job = world.submit()
    with forgotten(world):
        cancel(world.admin, [job])
        world.settle()
        retry(world.admin, [job])
        world.settle()
    agent.connect()
    wait(world)
    again = Job.objects.get(retry_of=job).id
    assert (world.status(job, again), agent.starts) == (["CANCELLED", "RUNNING"], [job, again])
    assert (world.job(again)["origin"], retry(world.admin, [job]).already_retried) == (job, [again])


def test_a_retry_from_after_the_backup_would_recover_from_its_originals_snapshot(world, join):
    agent = join("box")
    save(job := world.submit(PIPELINE), {"first": "done"}, SnapshotKind.FINAL)
    agent.end(job)
    save(job, files := {"first": "done", "second": "step 5"})
    agent.end(job, exit_code=1)
    with forgotten(world):
        retry(world.admin, [job])
        world.settle()
    agent.connect()
    wait(world)
    again = Job.objects.get(retry_of=job).id
    assert (world.status(again), start(again, stage=1)) == ("RUNNING", files)


@pytest.mark.parametrize("fresh", [False, True])
def test_a_retry_is_linked_past_a_try_that_never_ran(world, join, fresh):
    agent = join("box")
    save(job := world.submit(), files := {"step": "5"})
    agent.end(job, exit_code=1)
    with forgotten(world):
        cancel(world.admin, retry(world.admin, [job]).job_ids)
        world.settle()
        [again] = retry(world.admin, [job], options=Retry(fresh=fresh)).job_ids
        world.settle()
    agent.connect()
    wait(world)
    assert (retry(world.admin, [job]).already_retried, world.job(again)["retry_of"]) == ([again], job)
    assert world.job(again)["origin"] is None if fresh else start(again) == files


def test_a_retry_that_is_repeated_before_its_worker_reports_runs_only_once(world, join):
    agent = join("box", cpus=2)
    agent.end(job := world.submit(), exit_code=1)
    with forgotten(world):
        [first] = retry(world.admin, [job]).job_ids
        world.settle()
    [second] = retry(world.admin, [job]).job_ids
    agent.connect()
    wait(world)
    assert (world.status(first, second), agent.stops) == (["CANCELLED", "RUNNING"], [first])
    assert world.job(first)["latest_try"] == second


def test_an_edited_rerun_does_not_become_a_try(world, join):
    agent = join("box")
    agent.end(job := world.submit(), exit_code=1)
    with forgotten(world):
        [edited] = rerun(world.admin, Job.objects.get(id=job), Launch("run: b")).job_ids
        world.settle()
    agent.connect()
    wait(world)
    assert (world.job(edited)["retry_of"], world.job(job)["latest_try"]) == (job, None)


@pytest.mark.parametrize("in_backup", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_a_retried_array_heals_whichever_worker_reports_first(world, join, order, in_backup):
    first, second = join("first"), join("second")
    members = world.submit(num_jobs=2) if in_backup else None
    with forgotten(world):
        failed, done = members or world.submit(num_jobs=2)
        second.end(done)
        Worker.objects.filter(id=first.worker_id).update(drained_at=world.now)
        first.end(failed, exit_code=1)
        [again] = retry(world.admin, [failed]).job_ids
        world.settle()
    for agent in [first, second][::order]:
        agent.connect()
        wait(world)
    assert (world.status(failed, again), first.starts, second.starts) == (
        ["FAILED", "RUNNING"],
        [failed],
        [done, again],
    )
    array = Job.objects.get(id=failed).array_number
    assert array_counts([array]) == {array: {"SUCCEEDED": 1, "RUNNING": 1}}
    assert cancel(world.admin, [f"A{array}"]).job_ids == [again]


@pytest.mark.parametrize("in_backup", [True, False])
def test_a_retry_keeps_its_task_id_and_runs_alone_if_its_originals_worker_never_reports(world, join, in_backup):
    silent = join("silent")
    job = world.submit() if in_backup else None
    heard = join("heard", cpus=2)
    with forgotten(world):
        Worker.objects.filter(id=heard.worker_id).update(drained_at=world.now)
        job = job or world.submit()
        task_ids = task_ids_of(Job.objects.get(id=job))
        Worker.objects.update(drained_at=None)
        Worker.objects.filter(id=silent.worker_id).update(drained_at=world.now)
        silent.end(job, exit_code=1)
        [again] = retry(world.admin, [job]).job_ids
        world.settle()
    heard.connect()
    wait(world, 130)
    assert heard.starts == [again]
    if in_backup:
        assert (world.status(job), world.job(job)["latest_try"]) == ("CANCELLED", again)
    heard.end(again, exit_code=1)
    [third] = retry(world.admin, [again]).job_ids
    world.settle()
    assert [task_ids_of(Job.objects.get(id=one)) for one in (again, third)] == [task_ids] * 2
    assert (world.status(third), world.job(third)["origin"]) == ("RUNNING", job)


def test_a_retry_does_not_skip_a_stage_whose_last_save_is_lost(world, join):
    agent = join("box")
    save(job := world.submit(PIPELINE), {"first": "half done"})
    with forgotten(world):
        agent.end(job, output=True)
        agent.end(job, exit_code=1)
    agent.connect()
    wait(world)
    with pytest.raises(Conflict, match="lacks the last save of a task that succeeded"):
        retry(world.admin, [job])


def test_a_lost_output_is_shown_and_nothing_starts_from_it_unasked(world, join):
    agent = join("box", cpus=2)
    pipeline, plain = world.submit(PIPELINE), world.submit()
    dependent = world.submit(after=[plain])
    with forgotten(world):
        Worker.objects.update(drained_at=world.now)
        agent.end(pipeline, output=True)
        agent.end(plain, output=True)
    agent.connect()
    wait(world)
    assert (world.status(plain), Output.objects.get(task__job=plain).error) == ("SUCCEEDED", adoption.LOST_OUTPUT)
    assert all(world.job(job)["pending_reason"].startswith("On hold") for job in (pipeline, dependent))
    assert agent.starts == [pipeline, plain]


def test_a_worker_a_pool_and_a_user_from_after_the_backup_keep_their_job(world, join):
    with forgotten(world):
        owner = world.user("newcomer")
        create_pool(owner, "lab")
        apply_pool(owner, "lab", "pool: {workers: 1}\nsetup: prepare")
        agent = join("rig", pool="lab")
        job = world.submit(caller=owner, pool="lab")
    agent.connect()
    wait(world)
    agent.end(job)
    assert (world.status(job), agent.starts, agent.stops) == ("SUCCEEDED", [0, job], [])
    assert Worker.objects.get(pool__name="lab").status == "READY"
    assert not Job.objects.get(id=job).owner.is_active


@pytest.mark.parametrize("was_asked_for", [True, False])
def test_a_job_goes_on_on_the_machine_that_was_rented_for_it_after_the_backup(world, join, sky, was_asked_for):  # noqa: F811
    sky.add("aws/main", price=1)
    provisioning_queries.name_prefix()
    sky.joins = False
    job = was_asked_for and sky.submit("infra: aws")
    with forgotten(world):
        job = job or sky.submit("infra: aws")
        agent = join("rented", worker=Worker.objects.get())
    sky.provisioner = Inline(world)
    sky.run()
    assert ForeignMachine.objects.count() == 1
    agent.connect()
    wait(world, 200)
    sky.run()
    assert (world.status(job), len(sky.machines), ForeignMachine.objects.count()) == ("RUNNING", 1, 0)
    agent.end(job)
    agent.connection = None
    sky.run()
    assert (world.status(job), agent.starts, sky.machines) == ("SUCCEEDED", [job], {})


@pytest.mark.parametrize("had_started", [True, False])
def test_a_job_whose_rented_machine_has_been_given_up_runs_again_only_when_released(world, sky, had_started):  # noqa: F811
    sky.add("aws/main", price=1)
    provisioning_queries.name_prefix()
    job = sky.submit("infra: aws") if had_started else world.submit("run: work\nresources: {infra: aws}")
    with forgotten(world):
        sky.run()
        sky.finish()
    sky.provisioner = Inline(world)
    sky.run(40)
    wait(world, 110)
    sky.run(1)
    assert world.job(job)["pending_reason"].startswith("On hold") and not sky.machines
    set_held(world.admin, [job], False)
    sky.run(1)
    assert world.status(job) == "RUNNING"


def test_a_worker_that_the_backup_shows_as_idle_is_not_removed_before_it_reports(world, join):
    apply_pool(world.admin, "p", "pool: {min_workers: 0, max_workers: 1, downscale_delay_seconds: 30}")
    first = world.submit(pool="p")
    agent = join("p-1", worker=Worker.objects.get())
    agent.end(first)
    with forgotten(world):
        job = world.submit(pool="p")
    wait(world, 60)
    agent.connect()
    wait(world, 60)
    assert (world.status(job), Worker.objects.get().state, agent.stops) == ("RUNNING", "ready", [])


def test_a_worker_can_claim_only_what_it_was_given(world, join):
    def claim(page):
        stolen = next(honest.journal.pages())
        [entry] = stolen.entries
        entry.observation = Observation(entry.id, Phase.ENDED, cause=Cause.EXITED, exit_code=0)
        entry.forgotten = True
        damaged = replace(entry, id=entry.id + 1, receipt=entry.receipt[:-9])
        return replace(stolen, entries=[entry, damaged, replace(entry, id=1 << 70)])

    honest, other = join("honest"), join("other")
    with forgotten(world):
        job = world.submit()
        newcomer = join("newcomer")
    other.connect(claim)
    assert not Job.objects.exists() and Worker.objects.get(name="other").status == "READY"
    newcomer.hello.token = new_secret()
    assert isinstance(newcomer.connect(), Refusal)
    honest.connect()
    assert world.status(job) == "RUNNING"


def test_a_worker_cannot_make_a_whole_pipeline_succeed_by_the_reason_for_a_cancel(world, join):
    agent = join("box")
    with forgotten(world):
        job = world.submit(PIPELINE)
    agent.connect(lambda page: replace(page, entries=[replace(one, cancelled="succeeded") for one in page.entries]))
    wait(world)
    assert world.status(job) == "RUNNING"


def test_receipts_count_only_for_a_week_after_a_restore(world, join):
    known = join("known")
    with forgotten(world):
        world.submit()
        unknown = join("unknown")
    wait(world, 130)
    world.now += timedelta(days=8)
    assert isinstance(unknown.connect(), Refusal)
    known.connect()
    assert not Job.objects.exists()


def test_a_worker_that_was_brought_back_and_removed_stays_out(world, join):
    with forgotten(world):
        agent = join("box")
    agent.connect()
    Worker.objects.update(removal_requested_at=world.now)
    agent.connection = None
    world.settle()
    assert agent.connect().removed


def test_a_worker_is_asked_to_wait_with_its_output_until_it_has_reported(world, join, client):
    def status():
        path = f"/api/v1/agent/outputs/{next(iter(agent.seen))}"
        return client.get(path, headers={"Authorization": f"Bearer {agent.hello.token}"}).status_code

    with forgotten(world):
        agent = join("box")
        world.submit()
    assert status() == 503
    agent.connect()
    assert status() == 200


def test_a_schedule_does_not_make_up_a_run_that_may_have_been_launched(world):
    schedule = create_schedule(world.admin, Launch("run: work"), Timing("@hourly"))[0]
    world.now = schedule.next_at + timedelta(seconds=1)
    with forgotten(world):
        launcher.launch_due(world.now)
    launcher.launch_due(world.now)
    assert not Job.objects.exists()
    launcher.launch_due(world.now + timedelta(hours=1))
    assert Job.objects.count() == 1


def test_a_full_journal_keeps_what_is_running_and_the_latest_ends(world, join, monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "MAX_FILE_BYTES", 10_000)
    monkeypatch.setattr(journal, "MAX_PAGE_ENTRIES", 2)
    agent = join("box", cpus=2)
    with forgotten(world):
        long = world.submit()
        for _ in range(20):
            agent.end(last := world.submit())
    assert sum(file.stat().st_size for file in tmp_path.glob("box/*")) < 30_000
    with (tmp_path / "box/current").open("ab") as file:
        file.write(b'\nE 1 0 {"id":\nR 5\xff')  # Partial lines, as a full disk leaves them.
    agent.connect()
    assert (world.status(long, last), agent.stops) == (["RUNNING", "SUCCEEDED"], [])


def test_receipts_cost_the_common_job_no_query(world, join):
    agent = join("box", cpus=2)
    world.submit()
    connection, agent.connection = agent.connection, None
    world.submit()
    with queries(7):
        [(_, desired)] = pending_messages([connection])
    assert len(desired.receipts) == len(desired.submissions) == 1


def test_an_adopted_attempt_keeps_its_startup_times_and_is_no_recovery_after_outdated_environments(world, join):
    first = join("first")
    with forgotten(world):
        job = world.submit("setup: build\nrun: work")
        first._move(max(first.seen), Phase.ENDED, cause=Cause.OUTDATED, ended_at=world.now.timestamp())
        world.settle()
        first._move(max(first.seen), Phase.ENDED, cause=Cause.EXITED, exit_code=0, startup=protocol.Startup(setup=7))
        world.settle()
    first.connect(lambda page: replace(page, entries=[max(page.entries, key=lambda entry: entry.id)]))
    wait(world)
    [attempt] = world.job(job)["tasks"][0]["attempts"]
    assert (attempt["attempt"], attempt["nodes"][0]["startup"]["setup"]) == (2, 7)
    assert (world.status(job), world.job(job)["recovery_count"]) == ("SUCCEEDED", 0)


@pytest.mark.parametrize("applied_before_the_backup", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_a_rollback_from_after_the_backup_stays(world, join, applied_before_the_backup, order):
    def apply(setup):
        file = f"pool: {{workers: 1}}\nsetup: {setup}\nconfig: {{skyweb: {{health_check: check {setup}}}}}"
        apply_pool(world.admin, "lab", file)
        world.settle()

    def update():
        apply("bad")
        agents[1].connection = None  # Its receipt says that version 2 is current.

    pool = create_pool(world.admin, "lab")
    apply("good")
    agents = [join(name, pool="lab") for name in "ab"]
    world.submit(pool="lab", num_jobs=2)  # Busy workers run no other setup, so they get no receipt of one.
    if applied_before_the_backup:
        update()
    with forgotten(world):
        if not applied_before_the_backup:
            update()
        rollback(world.admin, pool)
        world.settle()
    for agent in agents[::order]:
        agent.connect()
    pool.refresh_from_db()
    assert (pool.version.number, pool.health_check, pool.highest_version) == (1, "check good", 2)
    assert list(pool.versions.order_by("number").values_list("fate", flat=True)) == ["", "abandoned"]
