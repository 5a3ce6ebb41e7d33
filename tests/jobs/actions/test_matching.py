"""Cancel, hold, release and priority by the job list's filters, through the API and the dashboard."""

import re
from contextlib import contextmanager

import pytest
from django.test import Client

from jobs.actions import cancel, matching
from jobs.models import Event, Job
from skyweb.base.database import writing
from tests.support.outputs import client_of
from tests.support.pages import agree, form_with, question_of
from users.models import AuditEntry, Role

NLP = "resources: {cpus: 1, labels: {team: nlp}}\nrun: work"


@pytest.fixture
def ann(world):
    return world.user("ann")


@pytest.fixture
def jobs(world, ann):
    """A labelled job of each of three users, and then a plain one of ann's. All have the same name."""
    owners = (world.admin, ann, world.user("bob"))
    return [*(world.submit(NLP, caller, name="same") for caller in owners), world.submit(caller=ann, name="same")]


def post(caller, verb, code=200, **body):
    api = Client(headers={"Authorization": f"Bearer {caller}"}) if isinstance(caller, str) else client_of(caller)
    reply = api.post(f"/api/v1/jobs/{verb}", body, content_type="application/json")
    assert reply.status_code == code, (body, reply.content)
    return reply.json()


def is_untouched():
    return not Job.objects.exclude(status="PENDING", held=False, priority=0).exists()


def test_filters_combine_and_mean_ones_own_jobs_unless_they_say_otherwise(world, ann, jobs):
    admins, anns, bobs, plain = jobs
    members = world.submit(caller=ann, num_jobs=2)
    for caller, filters, expected, others in [
        (world.admin, {"label": "team=nlp"}, [admins], 2),
        (world.admin, {"label": "team", "pool": "default", "all": True}, [admins], 0),
        (world.admin, {"label": "team=nlp", "all_users": True}, [admins, anns, bobs], 0),
        (world.admin, {"user": "ANN", "name": "same", "status": ["pending"]}, [anns, plain], 0),
        (world.admin, {"array": world.job(members[0])["array"]}, members, 0),
        (ann, {"label": "team=nlp", "workspace": "default"}, [anns], 0),
        (ann, {"search": "am", "user": "ann"}, [anns, plain], 0),
        (world.job_token(admins), {"pool": "default"}, [admins], 0),
    ]:
        for verb, more in (("cancel", {}), ("hold", {}), ("priority", {"priority": 5})):
            reply = post(caller, verb, dry_run=True, **filters, **more)
            assert (reply["job_ids"], reply["matched"]["others"]) == (expected, others), filters
    assert is_untouched() and not AuditEntry.objects.filter(action__in=["job.cancel", "job.hold"]).exists()


def test_bad_filters_change_nothing_and_say_why(world, ann, jobs):
    array = world.job(world.submit(caller=ann, num_jobs=2)[0])["array"]
    Job.objects.filter(id=jobs[1]).update(name="anns-own")
    Job.objects.filter(id=jobs[2]).update(name="bobs-own")
    for caller, body, status, words in [
        *((world.admin, {"all_users": True, key: " "}, 422, "is empty") for key in ("name", "search", "pool", "label")),
        (world.admin, {"pool": "default", "user": ""}, 422, "user: it is empty"),
        (world.admin, {"all": True, "status": []}, 422, "status: it is empty"),
        (world.admin, {"all": True, "lable": "a"}, 422, "lable"),
        (world.admin, {"skip_finished": True, "user": None}, 400, "Say which jobs"),
        (world.admin, {"job_ids": [], "pool": "default"}, 400, "exactly one"),
        (world.admin, {"job_ids": []}, 400, "is empty"),
        (world.admin, {"user": "ann", "all_users": True}, 400, "only one of"),
        (world.admin, {"all": True, "counted": "9-1"}, 400, "pass back"),
        (world.admin, {"status": ["PENDNG"]}, 400, "is not one of"),
        (world.admin, {"user": "anne"}, 404, "no user named 'anne'"),
        (world.admin, {"pool": "defualt"}, 404, "no pool named"),
        (world.admin, {"workspace": "nowhere"}, 404, "no workspace named"),
        (world.admin, {"array": "A999999"}, 404, "no array"),
        (world.admin, {"search": "anns-own"}, 404, "Other users have 1: add"),
        (ann, {"search": str(jobs[1])}, 404, "a search matches only names"),
        (ann, {"search": array.lower()}, 404, "a search matches only names"),
        (ann, {"label": "team="}, 404, "job with label 'team='."),
        (ann, {"user": "bob"}, 403, "Only an admin"),
        (ann, {"user": "nobody"}, 403, "Only an admin"),
        (ann, {"all_users": True, "name": "same"}, 403, "Only an admin"),
        (ann, {"job_ids": jobs[1:3]}, 403, "Only its owner"),
        (ann, {"job_ids": [jobs[1], 999999]}, 404, "no job 999999"),
        (world.user("viewer", Role.VIEWER), {"all": True, "dry_run": True}, 403, "A viewer"),
    ]:
        for verb in ("cancel", "hold"):
            assert words in post(caller, verb, status, **body)["detail"], body
    assert "Other" not in post(ann, "cancel", 404, search="bobs-own")["detail"]
    assert is_untouched()


def test_only_the_jobs_that_were_counted_and_still_match_are_changed(world, ann):
    worker = world.join("a", cpus=2)
    first, second, third, fourth, fifth = world.submit(NLP, ann, num_jobs=5)
    post(ann, "hold", job_ids=[third])
    running = {"user": "ann", "status": ["RUNNING"]}
    count = post(world.admin, "cancel", dry_run=True, **running)
    waiting = post(ann, "hold", dry_run=True, label="team")
    assert (count["matched"]["users"], waiting["job_ids"], waiting["not_waiting"]) == (
        {"ann": 2},
        [third, fourth, fifth],
        2,
    )
    late = world.submit(NLP, ann)
    worker.end(first)
    assert post(ann, "hold", label="team", counted=waiting["matched"]["counted"])["job_ids"] == [third, fifth]
    assert post(world.admin, "cancel", counted=count["matched"]["counted"], **running)["job_ids"] == [second]
    world.settle()
    assert world.status(second, fourth, late) == ["CANCELLED", "RUNNING", "RUNNING"]
    assert "still matches" in post(world.admin, "cancel", 404, counted=count["matched"]["counted"], **running)["detail"]


def test_each_action_changes_the_jobs_and_names_the_actor(world, ann, jobs, monkeypatch):
    monkeypatch.setattr(cancel, "MIN_BULK_CANCEL", 2)
    chosen = [jobs[1], *world.submit(NLP, ann, num_jobs=3), *world.submit(NLP, ann, num_jobs=2)]
    filters = {"user": "ann", "label": "team=nlp", "status": ["PENDING"]}
    for verb, more, column, value in [
        ("hold", {}, "held", True),
        ("priority", {"priority": 7}, "priority", 7),
        ("release", {}, "held", False),
        ("cancel", {}, "status", "CANCELLED"),
    ]:
        assert post(world.admin, verb, **filters, **more)["job_ids"] == chosen
        world.settle()
        assert set(Job.objects.filter(id__in=chosen).values_list(column, flat=True)) == {value}
        entry = AuditEntry.objects.get(action=f"job.{verb}")
        assert entry.actor == "admin" and "user 'ann' and label 'team=nlp'" in entry.detail
    assert Event.objects.filter(job__in=chosen, actor="admin").count() == 4 * len(chosen)
    assert Job.objects.filter(status="PENDING", held=False, priority=0).count() == 3
    assert "no held job" in post(ann, "release", 404, all=True)["detail"]


def test_the_scheduler_runs_between_batches_and_starts_no_job_out_of_turn(world, ann, monkeypatch):
    @contextmanager
    def then_a_job_ends():
        with writing():
            yield
        worker.end() if worker.running else world.settle()

    worker = world.join("a", cpus=1)
    ids = world.submit(NLP, ann, num_jobs=7)
    monkeypatch.setattr(matching, "BATCH_SIZE", 3)
    monkeypatch.setattr(matching, "writing", then_a_job_ends)
    reply = post(ann, "hold", label="team")
    assert (reply["job_ids"], reply["not_waiting"]) == (ids[2:], 2)
    assert post(ann, "release", label="team")["job_ids"] == ids[2:]
    dependent = world.submit(NLP, ann, after=[ids[4]])
    assert post(ann, "cancel", label="team")["job_ids"] == [*ids[4:], dependent]
    assert world.status(*ids) == ["SUCCEEDED"] * 4 + ["CANCELLED"] * 3
    assert world.job(dependent)["failure_reason"] == "Cancelled by ann."


def test_a_name_a_pool_or_all_alone_cancels_as_sky_does(world, ann, jobs):
    admins, anns, bobs, plain = jobs
    assert post(world.admin, "cancel", pool="default", dry_run=True)["job_ids"] == jobs
    assert post(world.admin, "cancel", name="same")["job_ids"] == [admins]
    assert post(ann, "cancel", pool="default")["job_ids"] == [anns, plain]
    world.settle()
    post(ann, "cancel", 404, name="same")
    assert post(world.admin, "cancel", all=True)["job_ids"] == []
    assert post(world.admin, "cancel", name="same")["job_ids"] == [bobs]
    world.settle()
    assert post(world.admin, "cancel", pool="default")["job_ids"] == post(ann, "cancel", all=True)["job_ids"] == []
    assert post(ann, "cancel", job_ids=[anns])["already_ended"] == 1


@pytest.mark.parametrize(("who", "owners"), [("admin", ["admin", "ann", "bob"]), ("ann", ["ann"])])
def test_the_dashboard_counts_beyond_the_page_and_spares_later_jobs(world, ann, jobs, monkeypatch, who, owners):
    monkeypatch.setattr("jobs.views.job_list.PAGE_SIZE", 1)
    browser = Client()
    browser.force_login((ann if who == "ann" else world.admin).user)
    page = "/jobs/?label=team%3Dnlp&since=1h&status=pending"
    asked = form_with(browser, page, "Cancel jobs").send(covers="all")
    assert question_of(asked).button.startswith(f"Cancel {len(owners)} job")
    assert sorted(re.findall("admin|ann|bob", question_of(asked).notes[0])) == owners
    world.submit(NLP, ann)
    assert is_untouched()
    agree(asked)
    assert sorted(Job.objects.filter(status="CANCELLING").values_list("owner__username", flat=True)) == owners
