"""The hot paths make the same few queries, whatever the number of jobs and workers."""

import pytest

from jobs.actions.submit import Launch, submit
from jobs.agents.desired_state import pending_messages
from jobs.agents.reports import PendingReports, record_reports
from jobs.models import Job
from jobs.scheduler import loop as scheduler_loop
from skyweb.base.db import sql
from skyweb.protocol import Cause, Observation, Phase, Report
from tests.support.counting import queries


@pytest.mark.parametrize(("workers", "jobs", "in_pass"), [(1, 20, 30), (1, 2000, 30), (10, 2000, 33)])
def test_a_round_of_jobs(world, workers, jobs, in_pass):
    """The queue is read in one more query each time that the starts quadruple."""
    agents = [world.join(f"w{number}", cpus=8) for number in range(workers)]
    world.submit(num_jobs=jobs)
    world.wait(5)
    news = {agent.connection: PendingReports(world.now) for agent in agents}
    for agent in agents:
        ends = [Observation(key, Phase.ENDED, cause=Cause.EXITED, exit_code=0) for key in agent.seen]
        news[agent.connection].add(Report(world.now.timestamp(), ends), world.now)
    with queries(5):
        record_reports(news, world.now)
    with queries(in_pass):
        scheduler_loop.run_pass(world.now)
    with queries(7):
        pending_messages(list(news))
    assert (
        Job.objects.filter(status="STARTING").count() == Job.objects.filter(status="SUCCEEDED").count() == 8 * workers
    )
    with queries(12):
        submit(world.admin, Launch("run: work", num_jobs=jobs), "a key")


def test_a_pass_with_nothing_to_do(world):
    world.join("a")
    with queries(8):
        scheduler_loop.run_pass(world.now)


def test_one_query_takes_more_ids_than_sqlite_takes_parameters(world):
    """A pass over 500 long pipelines names that many tasks."""
    job_id = world.submit()
    assert list(sql.by_id(Job, range(job_id, job_id + 260_000))) == [job_id]
