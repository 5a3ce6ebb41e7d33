"""A retry goes on from where its job stopped, once, after its dependencies, and with the present secrets."""

from dataclasses import replace
from importlib import import_module

import pytest
from django.apps import apps
from django.conf import settings
from django.db import connection
from django.test.utils import CaptureQueriesContext

from jobs.actions import retry as retry_module
from jobs.actions.cancel import cancel
from jobs.actions.rerun import rerun
from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.actions.submit import Launch
from jobs.logs.follow import JobLogs
from jobs.models import Job, Submission
from pools.actions import create_pool, remove_worker
from skyweb.base.errors import Conflict, Forbidden, NotFound, Refused
from skyweb.spec import Overrides
from skyweb.spec.values import GitSource
from users.access import Caller
from users.models import Workspace
from users.policy import Refusal
from users.secrets.actions import delete_secret, set_secret

PIPELINE = "name: flow\n---\nname: prep\nrun: a\n---\nname: train\nrun: b\n---\nname: score\nrun: c"
GROUP = "name: pair\nexecution: parallel\n---\nname: left\nrun: a\n---\nname: right\nrun: b"
WITH_SECRETS = "secrets: [secrets:KEY]\nrun: a"


@pytest.fixture
def box(world):
    return world.join("box", cpus=8)


def again(world, *targets, caller=None, yaml=None, pool=None, flags=None, **options):
    edits = Edits(Overrides(**flags or {}), pool, yaml)
    submitted = retry(caller or world.admin, targets, options=Retry(**options, edits=edits))
    world.settle()
    return submitted


def failed(world, box, yaml="run: a", **launch):
    box.end(job_id := world.submit(yaml, **launch), 1)
    return job_id


def task_ids(box):
    env = box.running[-1].env
    return env["SKYPILOT_TASK_ID"], env["SKYPILOT_TASK_IDS"]


def test_a_pipeline_goes_on_from_the_failed_stage_under_the_same_task_ids(world, box):
    box.end(first := world.submit(PIPELINE))
    ids = task_ids(box)
    box.end(first, 1)

    submitted = again(world, first, flags={"name": "renamed"})
    [second] = submitted.job_ids
    assert submitted.notes == [
        f"Job {second}: Continues job {first} at task train, with the same task id. It had saved no output."
        " Not run again: prep."
    ]
    assert ([one.run for one in box.running], task_ids(box)) == (["b"], ids)
    cancel(world.admin, [second])
    world.settle()

    [third] = again(world, first).job_ids
    assert ([one.run for one in box.running], task_ids(box)) == (["b"], ids)
    box.end(third)
    box.end(third, 1)
    box.end(fourth := again(world, second).job_ids[0])

    job = world.job(fourth)
    assert (job["status"], job["name"], job["retry_of"], job["origin"]) == ("SUCCEEDED", "renamed", third, first)
    assert [(task["status"], task["ran_in"]) for task in job["tasks"]] == [
        ("SUCCEEDED", one) for one in (first, third, None)
    ]
    assert [world.job(one)["latest_try"] for one in (first, second, third, fourth)] == [fourth, fourth, fourth, None]
    with pytest.raises(NotFound, match=f"Task prep ran in job {first}"):
        JobLogs.of(Job.objects.get(id=fourth), "prep", None, None)


def test_a_fresh_retry_and_one_of_a_success_start_from_nothing_with_new_task_ids(world, box):
    box.end(first := world.submit(PIPELINE))
    seen = {task_ids(box)[1]}
    box.end(first, 1)
    for options in ({"fresh": True}, {"flags": {"envs": {"LR": "2"}}}):
        [job_id] = again(world, first, **options).job_ids
        assert ([one.run for one in box.running], world.job(job_id)["origin"]) == (["a"], None)
        seen.add(task_ids(box)[1])
        for _ in range(3):
            box.end(job_id)
    assert len(seen) == 3
    with pytest.raises(Refused, match="nothing to resume"):
        again(world, first, resume=True)
    with pytest.raises(Refused, match="cannot be combined"):
        again(world, first, resume=True, fresh=True)


def test_each_member_of_an_array_goes_on_from_its_own_stage(world, box):
    early, late, done = world.submit(PIPELINE, num_jobs=3)
    for job_id, codes in ((early, [1]), (late, [0, 0, 1]), (done, [0, 0, 0])):
        for code in codes:
            box.end(job_id, code)
    again(world, world.job(early)["array"])
    assert {one.env["SKYPILOT_JOB_RANK"]: one.run for one in box.running} == {"0": "a", "1": "c"}


def test_a_group_runs_all_its_tasks_again_under_the_same_task_ids(world, box):
    job_id = world.submit(GROUP)
    before = {one.run: one.env["SKYPILOT_TASK_ID"] for one in box.running}
    box.end(job_id)
    box.end(job_id, 1)
    again(world, job_id)
    assert {one.run: one.env["SKYPILOT_TASK_ID"] for one in box.running} == before


def test_a_skipped_stage_need_not_fit_in_the_new_pool(world, box):
    create_pool(world.admin, "small")
    small = world.join("small", "small", cpus=1)
    box.end(job_id := world.submit(PIPELINE.replace("run: a", "resources: {cpus: 8}\nrun: a")))
    box.end(job_id, 1)
    again(world, job_id, pool="small")
    assert [one.run for one in small.running] == ["b"]


def test_more_memory_needs_no_choice_and_moves_the_job_to_a_pool_that_has_it(world, box):
    create_pool(world.admin, "big")
    big = world.join("big", "big", memory=64)
    job_id = failed(world, box, "resources: {memory: 8}\nrun: a", cpus=2, envs={"LR": "1"})
    [second] = again(world, job_id, flags={"memory": "32", "priority": 5, "time_limit": "1h"}).job_ids
    assert (big.running[0].memory, big.running[0].env["LR"], world.job(second)["origin"]) == (32, "1", job_id)
    big.end(second, 1)

    [third] = again(world, job_id, flags={"memory": "8+"}).job_ids
    [task] = Job.objects.get(id=third).submission.spec.tasks
    assert (task.resources[0].cpus, task.resources[0].memory_or_more, task.time_limit) == (2, True, 3600)


def test_resource_flags_apply_to_the_stage_that_failed(world, box):
    box.end(job_id := world.submit(PIPELINE.replace("run: b", "resources: {cpus: 2, memory: 4}\nrun: b")))
    for flags, expected in (({"memory": "6x"}, (2, 12)), ({"cpus": "3"}, (3, 12)), ({"memory": "4"}, (3, 4))):
        box.end(exit_code=1)
        submitted = again(world, job_id, flags=flags)
        tasks = Job.objects.get(id=submitted.job_ids[0]).submission.spec.tasks
        assert [(task.resources[0].cpus, task.resources[0].memory) for task in tasks] == [
            (None, None),
            expected,
            (None, None),
        ]
    assert submitted.warnings == ["--memory: set only for task train, where the job stopped."]
    box.end()
    box.end()
    with pytest.raises(Refused, match="No task of this job failed"):
        again(world, job_id, flags={"memory": "2"})


def test_a_named_pool_is_kept_until_the_retry_drops_it(world, box):
    create_pool(world.admin, "big")
    big = world.join("big", "big", memory=64)
    job_id = failed(world, box, pool="default")
    with pytest.raises(Refused, match="name another pool with --pool"):
        again(world, job_id, flags={"memory": "32"})
    assert again(world, job_id, flags={"memory": "32"}, pool="").job_ids == big.job_ids


@pytest.mark.parametrize(
    ("edits", "named"),
    [
        ({"flags": {"envs": {"LR": "2", "SAME": "1"}}}, "envs.LR,"),
        ({"flags": {"secrets": {"KEY": "another value"}}}, "secrets.KEY,"),
        ({"flags": {"num_nodes": 2}}, "num_nodes,"),
        ({"yaml": "envs: {LR: 1, SAME: 1}\nsetup: b\nrun: c"}, "setup and run,"),
    ],
)
def test_changed_variables_or_code_need_a_choice(world, box, edits, named):
    job_id = failed(world, box, "envs: {LR: 1, SAME: 1}\nrun: a", secrets={"KEY": "first value"})
    world.join("second")
    with pytest.raises(Conflict, match=f"This changes {named} .* --resume .* --fresh"):
        again(world, job_id, **edits)
    assert Job.objects.count() == 1
    assert world.job(again(world, job_id, **edits, resume=True).job_ids[0])["origin"] == job_id


def test_a_new_file_with_other_resources_needs_no_choice_and_says_which_flags_it_drops(world, box):
    box.end(job_id := world.submit(PIPELINE, priority=3, secrets={"KEY": "given value"}))
    box.end(job_id, 1)
    submitted = again(world, job_id, yaml=PIPELINE.replace("run: b", "resources: {memory: 12}\nrun: b"))
    assert [(one.run, one.memory, one.secrets["KEY"]) for one in box.running] == [("b", 12, "given value")]
    assert submitted.warnings == ["A new file does not get the flags of the earlier launch: --priority 3."]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"flags": {"sweep": {"LR": "1,2"}}}, "cannot change the sweep"),
        ({"flags": {"workdir": "."}}, "has not been uploaded"),
        ({"yaml": "run: a"}, "has other tasks"),
        ({"yaml": "config: {active_workspace: lab}\nrun: a"}, "stays in workspace default"),
    ],
)
def test_edits_that_a_retry_cannot_make_are_refused(world, box, edits, message):
    with pytest.raises(Refused, match=message):
        again(world, failed(world, box, PIPELINE), resume=True, **edits)


def test_flags_change_only_what_they_name(world, box):
    box.hello.abilities = ["git"]
    box.connect()
    secret = "a-secret-value"
    job_id = failed(world, box, f"secrets: {{KEY: {secret}}}\nenvs: {{PY: 3.10}}\nrun: login {secret}")
    submission = Submission.objects.get()
    # The commit that a worker settled on, and a value as an earlier version parsed it.
    git = GitSource("https://example.test/code", "main", "a" * 40)
    submission.set_spec(
        replace(submission.spec, tasks=(replace(submission.spec.tasks[0], git=git, envs={"PY": "3.1"}),))
    )
    submission.save()

    [second] = again(world, job_id, flags={"envs": {"LR": "2"}}, resume=True).job_ids

    [task] = Job.objects.get(id=second).submission.spec.tasks
    assert (task.run, task.git.commit, task.envs) == (f"login {secret}", git.commit, {"PY": "3.1", "LR": "2"})
    assert secret not in world.job(second)["yaml"]


def more_memory_is_refused(request):

    if (request.spec.tasks[0].resources[0].memory or 0) > 8:
        raise Refusal("too much memory")
    return replace(request.spec, tasks=(replace(request.spec.tasks[0], envs={"STAMP": request.action}),))


def test_the_admin_policy_sees_the_edits_and_its_own_changes_need_no_choice(world, box, settings):
    settings.ADMIN_POLICY = f"{__name__}.more_memory_is_refused"
    job_id = failed(world, box)
    with pytest.raises(Forbidden, match="too much memory"):
        again(world, job_id, flags={"memory": "9"})
    again(world, job_id, flags={"memory": "8"})
    assert box.running[0].env["STAMP"] == "retry"


def test_a_second_retry_is_told_of_the_first(world, box):
    job_id = failed(world, box)
    [first] = again(world, job_id).job_ids
    second = again(world, job_id)
    assert (second.job_ids, second.already_retried, box.job_ids) == ([first], [first], [first])
    assert second.notes == [f"Already retried, as job {first}."]
    for options in ({"fresh": True}, {"flags": {"memory": "2"}}):
        with pytest.raises(Conflict, match=f"already been retried, as job {first}"):
            again(world, job_id, **options)


def test_two_retries_that_were_planned_at_once_make_one_job(world, box, monkeypatch):
    job_id, plan = failed(world, box), retry_module._plan

    def plan_while_another_retries(*arguments):
        monkeypatch.setattr(retry_module, "_plan", plan)
        batch = plan(*arguments)
        box.end(again(world, job_id).job_ids[0], 1)
        return batch

    monkeypatch.setattr(retry_module, "_plan", plan_while_another_retries)
    assert again(world, job_id).already_retried == [Job.objects.get(retry_of=job_id).id]
    assert Job.objects.count() == 2


def test_a_repeated_request_gets_its_first_answer_even_after_the_retry_has_ended(world, box):
    jobs = [failed(world, box), failed(world, box)]
    first = retry(world.admin, jobs, "key")
    world.settle()
    box.end(first.job_ids[0], 1)
    assert retry(world.admin, jobs, "key") == first
    with pytest.raises(Conflict, match="different request"):
        retry(world.admin, jobs, "key", Retry(fresh=True))


def cancelled_on_lost_worker(world, **launch):
    lost, job_id = world.join("lost"), world.submit(**launch)
    lost.cut_off()
    world.wait(settings.WORKER_LOST_AFTER * 2)
    cancel(world.admin, [job_id])
    world.settle()
    return lost, job_id


@pytest.mark.parametrize("returns", [True, False])
def test_an_exclusive_retry_waits_until_every_earlier_try_is_known_dead(world, returns):
    lost, first = cancelled_on_lost_worker(world, exclusive=True)
    box = world.join("box")
    cancel(world.admin, again(world, first).job_ids)
    world.settle()
    [third] = again(world, first).job_ids
    world.wait(20)
    assert f"job {first} may still be running on lost worker lost" in world.job(third)["pending_reason"]
    assert not box.running
    lost.connect() if returns else remove_worker(world.admin, lost.row)
    world.wait(20)
    assert box.job_ids + lost.job_ids * returns == [third]


def test_another_retry_starts_with_a_warning_while_its_original_may_still_run(world):
    _, first = cancelled_on_lost_worker(world)
    box = world.join("box")
    submitted = again(world, first)
    assert box.job_ids == submitted.job_ids
    assert submitted.warnings[0].startswith(f"Job {first} may still be running on lost worker lost")


def test_after_follows_a_failed_job_to_its_retry_and_cancel_names_it(world, box):
    [second] = again(world, first := failed(world, box)).job_ids
    other = world.submit()
    assert world.job(world.submit(after=[first, second, other]))["after"] == [second, other]
    assert (cancel(world.admin, [first]).running_retries, world.status(second)) == ([second], "RUNNING")
    assert cancel(world.admin, [first, second]).running_retries == []


def chain(world, box, length):
    jobs = [world.submit()]
    for _ in range(length - 1):
        jobs.append(world.submit(after=jobs[-1:]))
    box.end(jobs[0], 1)
    return jobs


@pytest.mark.parametrize("together", [False, True])
def test_a_retry_waits_for_the_retry_of_what_it_depends_on(world, box, together):
    first, second = chain(world, box, 2)
    # The second round also has a dependency whose latest try is newer than its dependent's.
    for code, status in ((1, "CANCELLED"), (0, "RUNNING")):
        requests = [(second, first)] if together else [(first,), (second,)]
        dependency, dependent = [job_id for targets in requests for job_id in again(world, *targets).job_ids]
        assert (box.job_ids, world.job(dependent)["after"]) == ([dependency], [dependency])
        box.end(dependency, code)
        assert world.status(dependent) == status


def test_an_edited_rerun_waits_for_the_retry_too_and_is_not_a_try(world, box):
    first, second = chain(world, box, 2)
    [dependency] = again(world, first).job_ids
    [edited] = rerun(world.admin, Job.objects.get(id=second), Launch("run: b")).job_ids
    assert (world.job(edited)["after"], world.job(second)["latest_try"]) == ([dependency], None)


def test_a_retry_does_not_run_after_the_retry_of_its_dependency_has_failed(world, box):
    first, second = chain(world, box, 2)
    box.end(dependency := again(world, first).job_ids[0], 1)
    with pytest.raises(Conflict, match=f"depends on job {dependency}, which was retried and did not succeed"):
        again(world, second)


def test_a_retry_warns_that_it_does_not_wait_for_a_dependency_that_was_left_failed(world, box):
    first, second = chain(world, box, 2)
    submitted = again(world, second)
    assert submitted.warnings == [f"The retry of job {second} does not wait for job {first}, which did not succeed."]
    box.end(submitted.job_ids[0], 1)
    dependency, dependent = again(world, first, second).job_ids
    assert world.job(dependent)["after"] == [dependency]


def test_a_retry_offers_to_bring_back_only_what_its_failure_cancelled(world, box):
    ann, bob = world.user("ann"), world.user("bob")
    first, other = world.submit(caller=ann), world.submit(caller=ann)
    second = world.submit(caller=ann, after=[first])
    array = world.job(world.submit(caller=ann, after=[second], num_jobs=2)[0])["array"]
    both = world.submit(caller=ann, after=[first, other])
    world.submit(caller=bob, after=[first])
    cancel(ann, [world.submit(caller=ann, after=[first])])
    cancel(ann, [first, other])
    world.settle()

    assert again(world, first, caller=ann).cancelled_dependents == [second, array]
    brought_back = again(world, first, caller=ann, with_dependents=True)
    assert (world.status(*brought_back.job_ids), brought_back.cancelled_dependents) == (["PENDING"] * 3, [])
    assert world.job(brought_back.job_ids[1])["after"] == brought_back.job_ids[:1]
    assert again(world, other, caller=ann).cancelled_dependents == [both]


def test_a_retry_gets_the_owners_present_stored_secret_and_keeps_given_ones(world, box):
    ann = world.user("ann")
    set_secret(ann, "KEY", "wrong")
    set_secret(world.admin, "KEY", "the admin's")
    job_id = failed(world, box, WITH_SECRETS, caller=ann, secrets={"GIVEN": "given value"})
    set_secret(ann, "KEY", "right")
    for flags in ({}, {"memory": "1"}):
        [retried] = again(world, job_id, flags=flags).job_ids
        assert [box.running[0].secrets[name] for name in ("KEY", "GIVEN")] == ["right", "given value"]
        box.end(retried, 1)
    delete_secret(ann, "KEY")
    with pytest.raises(Refused, match="no secret of that name is stored"):
        again(world, job_id)
    again(world, job_id, flags={"secrets": {"KEY": "typed value"}}, resume=True)
    assert box.running[0].secrets["KEY"] == "typed value"


def test_a_retry_does_not_take_a_secret_that_another_member_has_stored_under_the_name_since(world, box):
    ann, bob, eve = world.user("ann"), world.user("bob"), world.user("eve")
    Workspace.objects.get().members.add(bob.user, eve.user)
    set_secret(bob, "workspace.KEY", "wrong")
    job_id = failed(world, box, WITH_SECRETS, caller=ann)
    set_secret(bob, "workspace.KEY", "mended")
    box.end(again(world, job_id, caller=ann).job_ids[0], 1)
    delete_secret(bob, "workspace.KEY")
    set_secret(eve, "workspace.KEY", "eve's")
    with pytest.raises(Conflict, match="now belongs to eve"):
        again(world, job_id, caller=ann)


def test_a_jobs_token_may_retry_a_job_with_secrets_but_not_change_it(world, box):
    set_secret(world.admin, "KEY", "personal")
    job_id = failed(world, box, WITH_SECRETS)
    token = Caller(world.admin.user, Workspace.objects.get().id, world.submit())
    with pytest.raises(Forbidden, match="change a job that has secrets"):
        again(world, job_id, caller=token, yaml="run: echo $KEY", fresh=True)
    assert world.status(*again(world, job_id, caller=token).job_ids) == "RUNNING"


def test_the_queries_of_a_retry_do_not_grow_with_its_array(world):
    def queries(size):
        cancel(world.admin, members := world.submit(PIPELINE, num_jobs=size))
        world.settle()
        with CaptureQueriesContext(connection) as captured:
            assert len(retry(world.admin, [world.job(members[0])["array"]]).job_ids) == size
        return len(captured)

    assert queries(3) == queries(40)


def test_the_upgrade_links_retries_but_not_edited_reruns(world, box):
    first = failed(world, box)
    box.end(second := again(world, first).job_ids[0], 1)
    [third] = again(world, first).job_ids
    [edited] = rerun(world.admin, Job.objects.get(id=first), Launch("run: b")).job_ids
    Job.objects.update(latest_try=None)
    import_module("jobs.migrations.0008_fill_latest_tries").fill(apps, None)
    assert [world.job(one)["latest_try"] for one in (first, second, third, edited)] == [third, third, None, None]
