"""Pools, workers and infra in Django admin."""

import pytest

from pools.actions import set_health_check
from pools.apply import apply_pool
from pools.models import Infra, JoinToken, Pool, PoolEvent, PoolVersion, Worker
from pools.workers.join import issue_join_token
from tests.support.pages import agree, form_with, forms_of, question_of


@pytest.fixture
def browser(world, client):
    client.force_login(world.admin.user)
    return client


@pytest.fixture
def pool(world):
    made, _ = apply_pool(world.admin, "p", "pool: {workers: 1}\nsecrets: {KEY: hidden-value}")
    world.settle()
    world.join("box", worker=made.workers.get())
    return made


def choose(browser, row, action):
    return browser.post(f"/admin/pools/{row._meta.model_name}/", {"action": action, "_selected_action": row.pk})


def act(browser, row, action):
    return browser.get(agree(choose(browser, row, action)).url).text


@pytest.mark.parametrize("model", [Pool, PoolVersion, Worker, JoinToken, PoolEvent])
def test_rows_can_be_found_and_read_but_not_edited(browser, pool, model):
    base, key = f"/admin/pools/{model._meta.model_name}/", model.objects.last().pk
    assert f"{base}{key}/change/" in browser.get(base, {"q": "p"}).text
    page = browser.get(f"{base}{key}/change/")
    assert page.status_code == 200
    assert pool.version.sealed_secrets not in page.text
    assert [browser.post(f"{base}{key}/{verb}/").status_code for verb in ("change", "delete")] == [403, 403]


def test_a_pool_is_applied_resized_and_brought_down(world, browser):
    add = form_with(browser, "/admin/pools/pool/add/", "Apply")
    refused = add.send(name="p", yaml="setup: typed").text
    assert "add <code>pool" in refused
    assert "setup: typed" in refused
    add.send(name="p", yaml="pool: {workers: 1}")
    pool = Pool.objects.get(name="p")
    page = f"/admin/pools/pool/{pool.id}/edit/"
    assert page in browser.get("/admin/pools/pool/").text
    form_with(browser, page, "Set the size").send(workers=2)
    agree(form_with(browser, page, "Apply").send(mode="blue_green", yaml="pool: {workers: 1}\nsetup: b"))
    form_with(browser, page, "Save").send(names="GCP, A100")
    assert 'value="a100, gcp"' in browser.get(page).text
    world.submit(pool="p")
    assert "Its running and waiting jobs are ended." in question_of(choose(browser, pool, "bring_down")).losses
    act(browser, pool, "bring_down")
    pool.refresh_from_db()
    assert (pool.version.number, pool.version.mode, pool.max_workers) == (2, "blue_green", 2)
    assert pool.down_requested_at


def test_workers_are_cared_for_and_tokens_revoked(browser, pool):
    for action, status in [("drain", "DRAINING"), ("undrain", "READY"), ("remove", "SHUTTING_DOWN")]:
        act(browser, pool.workers.get(), action)
        assert pool.workers.get().status == status
    assert "is being removed" in act(browser, pool.workers.get(), "undrain")
    token, _ = issue_join_token(pool)
    act(browser, token, "revoke")
    assert JoinToken.objects.get(id=token.id).revoked_at


def test_infra_is_checked_as_it_is_saved(browser):
    add = next(
        form for form in forms_of(browser.get("/admin/pools/infra/add/")) if form.fields.get("form") == ["add-ssh"]
    )
    assert "Entry 1: &#x27;-x&#x27; is not a host name" in add.send(name="lab", hosts="-x").text
    add.send(name="lab", hosts="a")
    form_with(browser, f"/admin/pools/infra/{Infra.objects.get().pk}/change/", "Save").send(hosts="b")
    assert Infra.objects.get().options == {"hosts": [{"host": "b"}]}
    act(browser, Infra.objects.get(), "remove")
    assert not Infra.objects.exists()


def test_files_and_scripts_are_shown_as_they_are(world, browser):
    made, _ = apply_pool(world.admin, "p", "pool: {workers: 1}\nsetup: |\n  echo `date`\n")
    set_health_check(world.admin, made, "test `id -u`", 30)
    assert "\n  echo `date`\n</pre>" in browser.get(f"/admin/pools/poolversion/{made.version_id}/change/").text
    assert "test `id -u`</pre>" in browser.get(f"/admin/pools/pool/{made.id}/change/").text


def test_one_question_covers_the_removal_of_many_workers(world, browser, django_assert_max_num_queries):
    ids = [world.join(f"w{number}").worker_id for number in range(8)]
    world.submit("run: x")
    with django_assert_max_num_queries(16):
        asked = browser.post("/admin/pools/worker/", {"action": "remove", "_selected_action": ids})
    assert question_of(asked).losses == [
        "Their running jobs are stopped, and queued again.",
        "Pool default loses w0, w1, w2, w3, w4, w5, w6 and w7.",
    ]
    agree(asked)
    assert not Worker.objects.filter(removal_requested_at=None).exists()


def test_old_events_can_be_reached(browser, pool):
    worker = pool.workers.get()
    PoolEvent.objects.bulk_create(PoolEvent(pool=pool, worker=worker, message=f"No. {n}.") for n in range(201))
    for page in ("/pools/p/", f"/pools/p/workers/{worker.name}/"):
        assert f'href="{page}events/"' in browser.get(page).text
        assert "No. 0." in browser.get(f"{page}events/?page=2").text
    page = browser.get(f"/admin/pools/worker/{worker.id}/change/").text
    assert "No. 0." not in page and f'href="/admin/pools/poolevent/?worker={worker.id}"' in page
    assert "No. 200." in browser.get(f"/admin/pools/poolevent/?worker={worker.id}").text
