import pytest
from django.apps import apps
from django.contrib import admin
from django.core.management import call_command

from jobs.models import Job
from skyweb.base.web.template_filters import with_code
from tests.support.pages import agree

MODELS = [model for model in apps.get_app_config("jobs").get_models() if admin.site.is_registered(model)]


@pytest.fixture
def operator(world, client):
    client.force_login(world.admin.user, "django.contrib.auth.backends.ModelBackend")
    return client


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_each_model_can_be_listed_searched_and_opened_in_few_queries(
    world, operator, model, django_assert_max_num_queries
):
    worker, jobs = world.join("a"), world.submit("run: use hidden-value", num_jobs=40, secrets={"KEY": "hidden-value"})
    worker.end(exit_code=1)
    address = f"/admin/jobs/{model._meta.model_name}/"
    for search in ("", "some text", jobs[0]):
        with django_assert_max_num_queries(12):
            assert operator.get(address, {"q": search}).status_code == 200
    for row in model.objects.all()[:1]:
        page = operator.get(f"{address}{row.id}/change/")
        assert page.status_code == 200
        assert b"hidden-value" not in page.content
        assert operator.post(f"{address}{row.id}/change/", {}).status_code == 403


def test_a_submissions_warnings_are_shown_as_sentences(world, operator):
    submission = Job.objects.get(id=world.submit("resources: {disk_size: 80}\nrun: x")).submission
    [warning] = submission.warning_texts
    assert with_code(warning) in operator.get(f"/admin/jobs/submission/{submission.id}/change/").text


def test_only_indexed_filters_and_ids_reach_beyond_the_newest_rows(world, operator, monkeypatch):
    monkeypatch.setattr("skyweb.base.web.admin.NEWEST_SEARCHED", 2)
    jobs = [*world.submit(num_jobs=2, name="train"), world.submit(name="train")]

    def found(model, **query):
        rows = operator.get(f"/admin/jobs/{model}/", query).context["cl"].result_list
        return [getattr(row, "job_id", row.id) for row in rows][::-1]

    assert found("job") == found("job", status__exact="PENDING") == found("task") == jobs
    assert found("job", q="train") == found("task", state__exact="queued") == jobs[1:]
    assert found("job", q=jobs[0]) == found("task", q=jobs[0], state__exact="queued") == jobs[:1]


def test_actions_cancel_and_retry_and_show_refusals(world, operator):
    job_id, page = world.submit(), "/admin/jobs/job/"

    def act(action):
        chosen = {"action": action, "_selected_action": [job_id]}
        return operator.get(agree(operator.post(page, chosen, headers={"Referer": page})).url).text

    assert "Its status is Pending" in act("retry_jobs")
    assert f"Cancelling job {job_id}." in act("cancel_jobs")
    world.settle()
    assert f"Continues job {job_id}" in act("retry_jobs")
    assert Job.objects.get(retry_of=job_id).status == "PENDING"
    assert "has already been retried" in act("retry_afresh")


def test_no_migration_is_missing(db):
    call_command("makemigrations", "--check", "--dry-run")


def test_times_name_their_zone(world, operator):
    job_id = world.submit()
    shown = f"{Job.objects.get().submitted_at:%Y-%m-%d %H:%M:%S} UTC"
    assert all(shown in operator.get(f"/admin/jobs/job/{page}").text for page in ("", f"{job_id}/change/"))


def test_a_job_can_be_retried_without_saved_environments(world, operator):
    worker = world.join("a")
    worker.end(job_id := world.submit("setup: build\nrun: work"), 1)
    operator.post("/admin/jobs/job/", {"action": "retry_no_cache", "_selected_action": [job_id]})
    world.settle()
    assert [one.no_cache for one in worker.assignments.values()] == [False, True]


def test_a_job_s_page_starts_with_its_status_and_reason(world, operator):
    page = operator.get(f"/admin/jobs/job/{world.submit()}/change/").text
    assert page.index("field-status") < page.index("field-reason") < page.index("field-started_at")
