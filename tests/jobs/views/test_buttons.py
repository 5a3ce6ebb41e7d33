"""The buttons act on what their page showed, and ask before anything is lost."""

from datetime import timedelta

import pytest

from jobs.actions.matching import Chosen
from jobs.actions.retry import Retry, retry
from jobs.actions.retry_copy import Edits
from jobs.models import Job
from jobs.queue.actions import set_held
from pools.models import Pool
from skyweb.cli import formatting
from skyweb.spec import Overrides
from tests.support.pages import agree, form_with, forms_of, question_of
from users.models import Workspace


@pytest.fixture
def box(world, client):
    client.force_login(world.admin.user)
    return world.join("box")


def press(client, query, button, *ticked, **fields):
    return form_with(client, f"/jobs/{query}", button).send(job=list(ticked), **fields)


def answer(response):
    return forms_of(response)[-1].send()


def message_of(response):
    return " ".join(map(str, response.client.get("/jobs/").context["messages"]))


def retried():
    return sorted(Job.objects.exclude(retry_of=None).values_list("retry_of", flat=True))


def busy_array(world, size=12):
    """Four members run, and the rest wait."""
    job_ids = world.submit(num_jobs=size)
    return world.job(job_ids[0])["array"], job_ids


def test_an_array_ticked_on_the_waiting_tab_means_its_waiting_members(world, box, client):
    array, job_ids = busy_array(world)
    assert "8 of 12 jobs" in client.get("/jobs/?status=pending").text
    asked = press(client, "?status=pending", "Cancel jobs", array)
    assert (question_of(asked).button, question_of(asked).losses) == ("Cancel 8 jobs", ["8 jobs are waiting."])
    assert "CANCELLING" not in world.status(*job_ids)
    box.end()
    assert "1 of those counted had changed meanwhile" in message_of(agree(asked))
    world.settle()
    assert world.status(*job_ids) == ["SUCCEEDED"] + ["RUNNING"] * 4 + ["CANCELLED"] * 7


def test_a_job_that_starts_after_the_question_gets_one_more_and_a_busy_array_no_third(world, box, client):
    array, job_ids = busy_array(world)
    first = form_with(client, f"/jobs/?array={array}", "Cancel the rest").send()
    assert question_of(first).losses == ["8 jobs are waiting.", "4 jobs are running, and will be stopped."]
    box.end(job_ids[0])
    box.end(job_ids[1])
    second = answer(first)
    world.settle()
    assert question_of(second).losses == ["2 jobs are running, and will be stopped."]
    assert box.job_ids == job_ids[4:6] and "PENDING" not in world.status(*job_ids)
    box.end(job_ids[4])
    assert answer(second).status_code == 302
    world.settle()
    assert box.job_ids == []


def test_a_job_that_starts_between_the_check_and_the_cancel_is_spared(world, box, client, monkeypatch):
    _, job_ids = busy_array(world, 5)
    asked = form_with(client, f"/jobs/{job_ids[4]}/", "Cancel").send()
    change = Chosen.change
    monkeypatch.setattr(Chosen, "change", lambda *given, **options: box.end() or change(*given, **options))
    assert "has started" in question_of(answer(asked)).title
    assert world.status(job_ids[4]) == "RUNNING"


def test_the_question_names_owners_and_dependents_and_is_asked_again_for_a_new_one(world, box, client):
    owner, other = world.user("owner"), world.user("other")
    first = world.submit(caller=owner)
    second = world.submit(caller=other, after=[first])
    array = world.job(world.submit(caller=owner, num_jobs=3, after=[second])[0])["array"]
    client.force_login(owner.user)
    asked = press(client, "", "Cancel jobs", first)
    assert question_of(asked).notes == [f"Job {first} belongs to owner."]
    assert question_of(asked).losses[1].endswith(f"cancelled too: job {second} of other and {array} of owner.")

    Workspace.objects.create(name="closed", private=True)
    world.submit("run: a\nconfig: {active_workspace: closed}", after=[first])
    asked = answer(asked)
    assert "this has changed since you were asked" in asked.text and world.status(first) == "RUNNING"
    assert question_of(asked).losses[1].startswith("4 jobs") and "that you cannot see" in question_of(asked).losses[2]
    answer(asked)
    world.settle()
    assert set(Job.objects.values_list("status", flat=True)) == {"CANCELLED"}


@pytest.mark.parametrize(
    ("tab", "ranks"), [("failed", [0]), ("cancelled", [2, 3]), ("succeeded", [1]), ("", [0, 2, 3])]
)
def test_retry_takes_the_members_on_the_tab(world, box, client, tab, ranks):
    array, job_ids = busy_array(world, 4)
    box.end(job_ids[0], 1)
    box.end(job_ids[1])
    agree(press(client, "", "Cancel jobs", array))
    world.settle()
    reply = press(client, f"?status={tab}", "Retry", array)
    assert bool(question_of(reply)) == (tab == "succeeded")
    agree(reply)
    assert retried() == [job_ids[rank] for rank in ranks]


@pytest.mark.parametrize("path", ["/jobs/", "/jobs/{}/"])
def test_a_retry_from_nothing_asks_first(world, box, client, path):
    box.end(job_id := world.submit(), 1)
    asked = form_with(client, path.format(job_id), "Start afresh").send(job=job_id)
    assert question_of(asked).losses[0] == "1 job failed, and will start from nothing." and not retried()
    agree(asked)
    assert Job.objects.get(retry_of=job_id).origin_id is None


def test_retry_on_a_page_from_before_a_retry_says_so(world, box, client):
    box.end(first := world.submit(), 1)
    stale = [form_with(client, f"/jobs/{first}/{page}", "Retry") for page in ("", "retry/")]
    [second] = retry(world.admin, [first]).job_ids
    world.settle()
    box.end(second)
    for form in stale:
        assert f"as job {second}" in message_of(form.send())
    assert retried() == [first]


def test_all_that_match_covers_every_page_but_only_what_was_counted(world, box, client, monkeypatch):
    monkeypatch.setattr("jobs.views.job_list.PAGE_SIZE", 1)
    owner = world.user("owner")

    def fail(name, caller):
        box.end(job_id := world.submit(name=name, caller=caller), 1)
        return job_id

    mine = [fail("train", owner) for _ in range(3)]
    fail("other", owner), fail("train", world.admin)
    mended = retry(owner, [mine.pop()]).job_ids[0]
    world.settle()
    box.end(mended)
    client.force_login(owner.user)
    before, asked = retried(), press(client, "?search=train", "Retry", covers="all")
    assert question_of(asked).button == "Retry 2 jobs" and "search “train”" in question_of(asked).notes[1]
    fail("train", owner)
    agree(asked)
    assert retried() == mine + before


def test_many_launches_are_retried_in_parts(world, box, client, monkeypatch):
    monkeypatch.setattr("jobs.views.buttons.MAX_RETRIED_LAUNCHES", 1)
    job_ids = [world.submit() for _ in range(3)]
    for job_id in job_ids:
        box.end(job_id, 1)
    asked = press(client, "", "Retry", covers="all")
    assert "Retry again for the other 2 jobs." in asked.text
    agree(asked)
    agree(press(client, "", "Retry", covers="all"))
    assert retried() == job_ids[:2]


def test_hold_release_and_priority_ask_only_beyond_the_page(world, client):
    client.force_login(world.admin.user)
    first, second, other = (world.submit(name=name) for name in ("train", "train", "other"))

    def column(name):
        return list(Job.objects.order_by("id").values_list(name, flat=True))

    assert f"did not apply to job {other}" in message_of(press(client, "?search=train", "Hold", first, other))
    asked = press(client, "?search=train", "Set priority", covers="all", priority="5")
    assert (question_of(asked).button, column("priority")) == ("Give priority 5 to 2 jobs", [0, 0, 0])
    agree(asked)
    assert (column("held"), column("priority")) == ([True, False, False], [5, 5, 0])
    assert message_of(agree(press(client, "", "Release", covers="all"))).endswith(f"Released job {first}.")
    assert f"job {second} is not on hold" in message_of(press(client, "", "Release", second))


def test_a_ticked_row_stays_while_it_matches(world, box, client, monkeypatch):
    monkeypatch.setattr("jobs.views.job_list.PAGE_SIZE", 1)
    single = world.submit()
    array, _ = busy_array(world)
    newest = world.submit()

    def shown(query):
        rows = client.get(f"/jobs/{query}", headers={"X-Ticked": f"{single},{array},{newest},A999999"}).context["rows"]
        return [(row["target"], row["status"]) for row in rows]

    assert shown("") == [(str(newest), "PENDING"), (array, "RUNNING"), (str(single), "RUNNING")]
    assert shown("?status=pending") == shown("")[:2]


def test_the_admin_asks_the_same_question_about_the_filtered_rows(world, box, client):
    _, job_ids = busy_array(world, 6)
    chosen = {"action": "cancel_jobs", "_selected_action": job_ids[0], "select_across": "1", "index": "0"}
    asked = client.post("/admin/jobs/job/?status__exact=PENDING", chosen)
    assert question_of(asked).losses == ["2 jobs are waiting."]
    agree(asked)
    assert world.status(*job_ids) == ["RUNNING"] * 4 + ["CANCELLING"] * 2


def test_a_held_array_says_so_everywhere(world, client):
    client.force_login(world.admin.user)
    array, job_ids = busy_array(world, 3)
    for held, counts in ((job_ids[:1], "3 waiting (1 on hold)"), (job_ids, "3 waiting (on hold)")):
        set_held(world.admin, held, True)
        for path in ("/", "/jobs/", f"/jobs/?array={array}"):
            assert counts in client.get(path).text
        for page in ("/", "/jobs/"):
            assert (">On hold<" in client.get(page).text) == (held == job_ids)
            assert "`" not in client.get(page).text
        [row] = client.get("/api/v1/jobs?group_arrays=true").json()["jobs"]
        detail = client.get(f"/api/v1/arrays/{array}").json()
        assert row["held"] and f"release {array}`" in row["pending_reason"]
        assert row["progress"]["held"] == detail["progress"]["held"] == len(held)
        assert detail["pending_reason"].startswith("On hold") == (held == job_ids)
        assert formatting.progress(detail["progress"]) == f"0 of 3 done, {len(held)} on hold"


def test_an_array_s_row_counts_the_members_that_the_filters_leave(world, box, client):
    array, job_ids = busy_array(world)
    box.end(job_ids[0], exit_code=1)
    Job.objects.update(submitted_at=world.now - timedelta(days=2))
    retry(world.admin, [job_ids[0]], options=Retry(edits=Edits(Overrides(name="renamed"))))
    spare = Pool.objects.create(name="spare", workspace=Workspace.objects.get(name="default"))
    Job.objects.filter(id__in=job_ids[-2:]).update(pool=spare)
    for query, count in {"search=renamed": 1, "since=1h": 1, "pool=spare": 2, "pool=default&status=pending": 6}.items():
        assert f">{count} of 12 jobs" in client.get(f"/jobs/?{query}").text, query
        assert question_of(press(client, f"?{query}", "Cancel jobs", array)).button.startswith(f"Cancel {count} job")


def test_a_question_says_that_a_search_also_took_an_array_by_its_id(world, box, client):
    array, _ = busy_array(world)
    asked = press(client, f"?search={array.lower()}", "Cancel jobs", covers="all")
    assert f"(in a name, or as array {array})" in " ".join(question_of(asked).notes)
