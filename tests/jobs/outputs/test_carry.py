"""What a retry and the job that it continues share, and what each keeps when the other's output is deleted."""

from django.db import connection
from django.test.utils import CaptureQueriesContext

from jobs.actions.retry import Retry, retry
from jobs.models import Job, Output, Snapshot
from jobs.outputs import carry
from tests.support.outputs import PIPELINE, Node, bytes_on_disk, is_on_disk, save, saved, start


def retried(world, job, **options):
    [new] = retry(world.admin, [job], "", Retry(**options)).job_ids
    world.settle()
    return new


def test_deleting_either_tries_output_leaves_the_others_whole(world, agent, user):
    first = world.submit()
    save(first, {"step": "older"})
    save(first, {"step": "shared"})
    agent.end(exit_code=1)
    second = retried(world, first)
    assert Node(agent).assignment.restore_output and Snapshot.objects.filter(task__job=second).count() == 1
    agent.end(exit_code=1)
    third = retried(world, second)
    agent.end()
    user.delete(f"/api/v1/jobs/{third}/outputs")
    assert saved(first) == saved(second) == {"step": "shared"} and saved(third) == {}
    user.delete(f"/api/v1/jobs/{first}/outputs")
    assert saved(second) == {"step": "shared"} and not is_on_disk("older")
    assert sum(Output.objects.values_list("size", flat=True)) == bytes_on_disk()
    user.delete(f"/api/v1/jobs/{second}/outputs")
    assert not bytes_on_disk()


def test_a_retry_gets_the_newest_logs_unless_it_names_a_snapshot(world, agent):
    job = world.submit()
    whole = save(job, {"step": "1", "train.log": "a"})
    cut = save(job, {"step": "cut", "train.log": "ab"}, "unfinished")
    starts = []
    for options in ({}, {"snapshot": whole.id}, {"snapshot": cut.id}):
        agent.end(exit_code=1)
        starts.append(start(job := retried(world, job, **options)))
    assert [tuple(one.values()) for one in starts] == [("1", "ab"), ("1", "a"), ("cut", "ab")]


def test_a_skipped_stage_keeps_its_output_for_the_next(world, agent):
    job = world.submit(PIPELINE)
    save(job, {"data": "early"}, "requested")
    save(job, {"data": "made"}, "final")
    agent.end()
    agent.end(exit_code=1)
    new = retried(world, job)
    assert start(new, 1) == saved(new) == {"data": "made"}


def test_carrying_takes_the_same_queries_for_any_number_of_jobs(world, agent):
    def queries(pairs):
        with CaptureQueriesContext(connection) as made:
            resumed = carry.carry_over(pairs)
        return len(made), set(resumed)

    jobs = world.submit(num_jobs=400)
    for job in jobs[:3]:
        save(job, {"step": "1"})
    Job.objects.filter(id__in=jobs[200:]).update(origin=jobs[0])
    few, many = queries({jobs[0]: jobs[200]}), queries(dict(zip(jobs[1:200], jobs[201:], strict=True)))
    assert few[0] == many[0] and many[1] == set(jobs[201:203])
