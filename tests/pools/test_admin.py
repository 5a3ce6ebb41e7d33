"""Pools, workers and infra in Django admin."""

import pytest

from pools.apply import apply_pool
from pools.models import Infra, JoinToken, Pool, PoolEvent, PoolVersion, Worker
from pools.workers.join import issue_join_token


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


def act(browser, row, action, **fields):
    data = {"action": action, "_selected_action": row.pk, **fields}
    return browser.post(f"/admin/pools/{row._meta.model_name}/", data, follow=True).text


@pytest.mark.parametrize("model", [Pool, PoolVersion, Worker, JoinToken, PoolEvent])
def test_rows_can_be_found_and_read_but_not_edited(browser, pool, model):
    base, key = f"/admin/pools/{model._meta.model_name}/", model.objects.last().pk
    assert f"{base}{key}/change/" in browser.get(base, {"q": "p"}).text
    page = browser.get(f"{base}{key}/change/")
    assert page.status_code == 200
    assert pool.version.sealed_secrets not in page.text
    assert [browser.post(f"{base}{key}/{verb}/").status_code for verb in ("change", "delete")] == [403, 403]


def test_a_pool_is_applied_resized_and_brought_down(world, browser):
    refused = browser.post("/admin/pools/pool/add/", {"name": "p", "mode": "rolling", "yaml": "setup: typed"}).text
    assert "add `pool" in refused
    assert "setup: typed" in refused
    browser.post("/admin/pools/pool/add/", {"name": "p", "mode": "rolling", "yaml": "pool: {workers: 1}"})
    pool = Pool.objects.get(name="p")
    assert "pool: {workers: 1}" in act(browser, pool, "apply")
    act(browser, pool, "apply", confirmed=1, mode="blue_green", yaml="pool: {workers: 1}\nsetup: b")
    act(browser, pool, "resize", confirmed=1, workers=2)
    act(browser, pool, "map_names", confirmed=1, names="GCP, A100")
    assert 'value="a100 gcp"' in act(browser, pool, "map_names")
    job_id = world.submit(pool="p")
    assert f"unfinished job: {job_id}" in act(browser, pool, "bring_down", confirmed=1)
    act(browser, pool, "bring_down", confirmed=1, force="on")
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
    form = {"kind": "ssh", "name": "lab"}
    assert "not a host name" in browser.post("/admin/pools/infra/add/", form | {"options": '{"hosts": ["-x"]}'}).text
    browser.post("/admin/pools/infra/add/", form | {"options": '{"hosts": ["a"]}'})
    browser.post(f"/admin/pools/infra/{Infra.objects.get().pk}/change/", {"options": '{"hosts": ["b"]}'})
    assert Infra.objects.get().options == {"hosts": [{"host": "b"}]}
    act(browser, Infra.objects.get(), "remove")
    assert not Infra.objects.exists()
