"""PostgreSQL reorders the keys of stored JSON, shortest first. A rank must have the same values on any database."""

from importlib import import_module

from django.apps import apps

from jobs.actions.rerun import rerun
from jobs.actions.retry import retry
from jobs.actions.submit import Launch
from jobs.models import Job, Submission
from skyweb.spec import Overrides

SWEEP = {"SEED": "1,2", "LR": "a,b"}
SORTED = dict(reversed(SWEEP.items()))


def move_to_postgresql():
    submission = Submission.objects.get()
    sweep = submission.spec_json["array"]["sweep"]
    submission.spec_json["array"]["sweep"] = {name: sweep[name] for name in SORTED}
    submission.save()


def test_a_rank_keeps_its_values(world):
    agent, second = world.join("a"), world.submit(sweep=SWEEP)[1]
    agent.end(second, exit_code=1)
    move_to_postgresql()
    edited = rerun(world.admin, Job.objects.get(id=second), Launch("run: b", overrides=Overrides(sweep=SORTED)))
    for job_id in (second, *retry(world.admin, [second]).job_ids, *edited.job_ids):
        assert world.job(job_id)["sweep"] == {"SEED": "1", "LR": "b"}


def test_a_stored_sweep_keeps_the_order_that_it_ran_in(world):
    second = world.submit(sweep=SWEEP)[1]
    Submission.objects.update(sweep_order=[])
    before = world.job(second)["sweep"]
    import_module("jobs.migrations.0004_sweep_order").fill(apps, None)
    move_to_postgresql()
    assert world.job(second)["sweep"] == before
