"""Edit and rerun keeps what the user did not touch, and its live check refuses what its button refuses."""

import pytest

from jobs.actions.retry import retry
from jobs.models import Job
from jobs.queue.actions import set_limit, set_priority
from pools.actions import create_pool
from pools.models import Pool
from tests.support.pages import agree, form_with

SWEEP = "config: {skyweb: {sweep: {LR: [0.001, 0.1], SEED: [1, 2, 3]}}}\nrun: train"


@pytest.fixture(autouse=True)
def sign_in(world, client):
    client.force_login(world.admin.user)


def rerun(client, job_id, **changes):
    """Returns the new jobs."""
    reply = form_with(client, f"/jobs/{job_id}/rerun/", "Launch").send(**changes)
    assert reply.status_code == 302, reply.context["form"].errors
    return list(Job.objects.latest("id").submission.jobs.order_by("rank"))


def variables(job):
    return job.submission.spec.tasks[0].envs | job.submission.sweep_values(job.rank)


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({"envs": "SEED=99"}, ("0.1", "99")),
        ({"envs": "LR=5"}, ("5", "3")),
        ({"yaml": SWEEP.replace("1, 2, 3", "99")}, ("0.1", "99")),
        ({"yaml": SWEEP.replace("3]", "99]")}, ("0.1", "99")),
        ({"yaml": SWEEP.replace("1, 2, 3", "3, 4")}, ("0.1", "3")),
        ({"yaml": SWEEP.replace("LR: [0.001, 0.1], SEED: [1, 2, 3]", "SEED: 1..3, LR: [0.001, 0.1, 1]")}, ("0.1", "3")),
    ],
)
def test_a_member_keeps_the_sweep_values_that_were_not_edited(world, client, changes, values):
    [job] = rerun(client, world.submit(SWEEP)[5], **changes)
    assert (variables(job)["LR"], variables(job)["SEED"]) == values


def test_a_typed_variable_replaces_a_sweep_that_a_flag_gave(world, client):
    [job] = rerun(client, world.submit(sweep={"LR": "0.001,0.1", "SEED": "1..3"})[5], envs="SEED=99")
    assert variables(job) == {"LR": "0.1", "SEED": "99"}


def test_rerunning_a_retried_array_links_each_member_to_its_latest_try(world, client):
    box, job_ids = world.join("box", cpus=6), world.submit(SWEEP)
    for rank, job_id in enumerate(job_ids):
        box.end(job_id, rank in (1, 4))
    latest = list(job_ids)
    latest[1], latest[4] = retry(world.admin, [world.job(job_ids[0])["array"]]).job_ids
    for start in (job_ids[0], latest[4]):
        assert [job.retry_of_id for job in rerun(client, start, scope="array")] == latest
    edited = rerun(client, job_ids[0], scope="array", yaml=SWEEP.replace("1, 2, 3", "2, 7"))
    assert [job.retry_of_id for job in edited] == [latest[1], None, latest[4], None]
    assert [job.retry_of_id for job in rerun(client, job_ids[0], scope="array", envs="SEED=2")] == latest[1::3]


@pytest.mark.parametrize(("page", "button"), [("rerun", "Launch"), ("retry", "Retry")])
def test_an_untouched_form_changes_nothing(world, client, page, button):
    create_pool(world.admin, "lab")
    box = world.join("box", pool="lab")
    flags = {"name": "mine", "cpus": "2", "priority": 7, "no_cache": True, "time_limit": "1h", "use_spot": False}
    flags |= {"envs": {"TEXT": "two\nlines "}, "secrets": {"KEY": "marker"}}
    box.end(job_id := world.submit("resources: {labels: {team: nlp}}\nrun: a", pool="lab", **flags), 1)
    agree(form_with(client, f"/jobs/{job_id}/{page}/", button).send())
    old, new = (job.submission for job in Job.objects.order_by("id"))
    for name in ("spec", "overrides_json", "pool", "workspace"):
        assert getattr(old, name) == getattr(new, name), name


@pytest.mark.parametrize(("page", "button"), [("rerun", "Launch"), ("retry", "Retry")])
def test_a_priority_that_was_set_after_the_launch_is_kept(world, client, page, button):
    set_priority(world.admin, [job_id := world.submit()], 9)
    world.join("box").end(job_id, 1)
    form_with(client, f"/jobs/{job_id}/{page}/", button).send()
    assert Job.objects.get(retry_of=job_id).priority == 9


def test_a_rerun_does_not_leave_a_pool_that_is_gone_unasked(world, client):
    create_pool(world.admin, "lab")
    job_id = world.submit(pool="lab")
    Pool.objects.filter(name="lab").update(removed_at=world.now)
    assert "There is no pool named" in form_with(client, f"/jobs/{job_id}/rerun/", "Launch").send().text


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"yaml": "run: a\nresources: {priority: 900}"}, "above your ceiling"),
        ({"yaml": "run: a\nresources: {accelerators: 'L4:2'}"}, "is capped at 1 GPU"),
        ({"num_jobs": "2"}, "Leave “Copies” out"),
        ({"yaml": SWEEP.replace("1, 2, 3", "1, 2")}, "Give SEED one value"),
    ],
)
def test_the_check_refuses_what_the_button_refuses(world, client, changes, says):
    world.join("box", gpus=["L4", "L4"])
    client.force_login((owner := world.user("owner")).user)
    set_limit(world.admin, "owner", None, {"max_gpus": 1, "max_priority": 10})
    form = form_with(client, f"/jobs/{world.submit(SWEEP, owner)[5]}/rerun/", "Launch")
    assert says in form.send(check="1", **changes).text and says in form.send(**changes).text
    assert Job.objects.count() == 6


def test_the_check_refuses_storage_that_is_in_another_store(world, client):
    file = "run: a\nfile_mounts: {{/data: {{name: shared, store: {}}}}}"
    world.submit(file.format("s3"))
    assert "Change <code>store</code>" in client.post("/launch/", {"yaml": file.format("gcs"), "check": 1}).text
