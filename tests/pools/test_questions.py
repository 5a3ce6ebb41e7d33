"""What the pool pages ask before something is lost, and that a stale page or a reload does no harm."""

from datetime import timedelta

import pytest
from django.utils import timezone

from pools.apply import apply_pool
from pools.maintenance.actions import drain, undrain
from pools.models import Drain, JoinToken, Pool
from pools.volumes.actions import NewVolume, create_volume
from tests.support.pages import agree, form_with, forms_of, question_of

WORKER = "/pools/default/workers/box/"


@pytest.fixture
def browser(world, client):
    client.force_login(world.admin.user)
    return client


def terms():
    return Drain.objects.values_list("reason", "starts_at", "evict").get()


def test_removing_a_worker_names_its_volume_and_asks_again_once_it_is_busy(world, browser):
    agent = world.join("box")
    create_volume(world.admin, NewVolume("data", worker="box"))
    idle = form_with(browser, WORKER, "Remove").send()
    assert "Volume data" in question_of(idle).losses[0]
    world.submit()
    busy = forms_of(idle)[-1].send()
    assert "Its running jobs are stopped, and queued again." in question_of(busy).losses
    assert not agent.row.removal_requested_at
    world.submit()  # A second job changes only a count.
    forms_of(busy)[-1].send()
    assert agent.row.removal_requested_at


def test_only_a_resize_that_loses_something_asks(world, browser):
    apply_pool(world.admin, "p", "pool: {min_workers: 1, max_workers: 2}")
    assert form_with(browser, "/pools/p/", "Set the size").send().status_code == 302
    for workers, loss in [(2, "no longer scales from 1 to 2"), (3, None), (1, "are removed")]:
        response = form_with(browser, "/pools/p/", "Set the size").send(workers=workers)
        assert loss in question_of(response).losses[0] if loss else response.status_code == 302
        agree(response)
        assert Pool.objects.values_list("min_workers", "max_workers").get(name="p") == (workers, workers)


def test_a_pool_that_is_going_down_can_forget_its_machines(world, browser):
    apply_pool(world.admin, "p", "pool: {workers: 1}")
    agree(form_with(browser, "/pools/p/", "Bring down").send())
    assert not Pool.objects.get(name="p").purge
    agree(form_with(browser, "/pools/p/", "Forget machines that cannot be reached").send())
    assert Pool.objects.get(name="p").purge


def test_a_drain_asks_before_it_evicts(world, browser):
    world.join("box"), world.submit()
    form = form_with(browser, WORKER, "Drain the worker")
    assert question_of(form.send()).losses == ["The jobs that are running now are stopped, and queued again."]
    assert form.send(evict=None).status_code == 302


def test_a_repeated_drain_says_what_it_replaces(world, browser):
    stale, pool = form_with(browser, "/pools/default/", "Drain the pool"), Pool.objects.get()
    drain(world.admin, pool, evict=False, reason="disks", at=timezone.now() + timedelta(hours=2))
    reason, time, evict = question_of(stale.send()).losses
    assert "“disks”" in reason and Drain.objects.get().time_text in time and "no longer finish" in evict
    assert drain(world.admin, pool).endswith(f"{reason} {time} {evict}")


def test_changing_a_drain_keeps_its_other_terms_and_does_not_revive_it(world, browser):
    at, pool = timezone.now() + timedelta(hours=2), Pool.objects.get()
    drain(world.admin, pool, reason="disks")
    stale = form_with(browser, "/pools/default/", "Save the drain")
    drain(world.admin, pool, evict=False, reason="disks", at=at)
    stale.send(reason="fans")
    assert terms() == ("fans", at, False)
    undrain(world.admin, pool)
    assert "has been lifted" in browser.get(stale.send(reason="power").url).text
    assert not Drain.objects.exists()


def test_a_reload_shows_the_same_join_token(browser):
    url = form_with(browser, "/pools/default/", "Add a machine").send().url
    first, second = (browser.get(url).context["command"] for _ in range(2))
    assert ("SKYWEB_JOIN_TOKEN=" in first, second, JoinToken.objects.count()) == (True, first, 1)
    assert "SKYWEB_JOIN_TOKEN=" not in browser.get("/pools/default/join/").text
