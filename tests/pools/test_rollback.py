"""Which version a rollback goes to, who may ask for it, and its page and admin action."""

import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db.models import F
from django.utils import timezone

from pools import actions
from pools.apply import apply_pool, resize_pool, rollback
from pools.models import Pool, PoolVersion, Worker
from skyweb.base.errors import Forbidden, Refused
from skyweb.spec import Overrides
from tests.support.pages import agree
from tests.support.uploading import upload
from users.models import User, Workspace


def apply(caller, setup, served=True, **options):
    pool = apply_pool(caller, "p", f"pool: {{workers: 1}}\nsetup: {setup}", **options)[0]
    if served:
        Pool.objects.filter(id=pool.id).update(serving_version=F("version"))
    return pool.version.number


def pool():
    return Pool.objects.get(name="p")


def go_back(caller, to=None):
    rollback(caller, pool(), to)
    return pool().version.number


def test_each_rollback_goes_to_the_last_version_that_served(world):
    with pytest.raises(Refused, match="has no file"):
        rollback(world.admin, Pool.objects.get())
    assert [apply(world.admin, setup, served=setup != "c") for setup in "abcd"] == [1, 2, 3, 4]
    resize_pool(world.admin, pool(), 3)
    assert (go_back(world.admin), pool().max_workers) == (2, 3)
    with pytest.raises(Refused, match=r"cannot go back to 4\. Its earlier versions: 1\."):
        go_back(world.admin, 4)
    assert go_back(world.admin) == 1
    with pytest.raises(Refused, match="is at version 1, and has no earlier version"):
        go_back(world.admin)
    assert apply(world.admin, "b") == 5


def test_an_earlier_file_is_a_rollback_only_while_its_version_is_in_use(world):
    def with_files(text, served, **times):
        return apply(world.admin, "a\nworkdir: .", served, uploads={".": upload(world.admin, {"code": text}, **times)})

    assert [with_files("1", True), with_files("2", False), with_files("1", False, mtime=5)] == [1, 2, 1]
    assert [with_files("2", True), with_files("1", False)] == [3, 4]


@pytest.mark.parametrize("key", ["real_home", "any_run_options"])
def test_a_member_cannot_go_back_to_a_file_that_only_an_admin_may_apply(world, key):
    owner = world.user("owner")
    apply(world.admin, f"a\nconfig: {{skyweb: {{{key}: true}}}}"), apply(world.admin, "b")
    Pool.objects.filter(name="p").update(owner=owner.user)
    with pytest.raises(Forbidden, match="admin"):
        go_back(owner)
    assert go_back(world.admin) == 1


def test_a_version_that_could_not_be_applied_now_is_refused(world, settings, monkeypatch):
    author = world.user("author", "admin")
    apply(author, "a", overrides=Overrides(secrets={"KEY": "value"})), apply(world.admin, "b")
    Workspace.objects.update(allowed_infra=["ssh"])
    with pytest.raises(Forbidden, match="may not use infra local"):
        go_back(world.admin)
    policy = SimpleNamespace(review=lambda request: replace(request.spec, priority=5))
    monkeypatch.setitem(sys.modules, "site_policy", policy)
    settings.ADMIN_POLICY = "site_policy.review"
    with pytest.raises(Refused, match="admin policy would change version 1"):
        go_back(world.admin)
    User.objects.filter(id=author.user.id).update(removed_at=timezone.now(), is_active=False)
    with pytest.raises(Refused, match="secrets of a user who has been deleted"):
        go_back(world.admin)


def test_a_rolling_update_makes_room_on_an_infra_at_its_limit(world, sky):
    sky.add("aws/main", price=1, max_workers=2)
    for setup in "ab":
        apply_pool(world.admin, "p", f"pool: {{workers: 2}}\nresources: {{infra: aws}}\nsetup: {setup}")
        for _ in range(3):
            sky.run(31)
    assert list(Worker.objects.filter(state="ready").values_list("version__number", flat=True)) == [2, 2]
    assert Worker.objects.count() == 4


def test_the_page_shows_a_failed_update_and_rolls_it_back_once(world, client):
    actions.create_pool(world.admin, "p")
    worker = world.join("box", pool="p")
    for setup in "abc":
        worker.slow_setup = setup == "c"
        apply(world.admin, setup, served=False)
        world.settle()
    worker.end(exit_code=1, in_setup=True, output=b"first\n<b>no driver</b>\n")
    client.force_login(world.admin.user)
    page = client.get("/pools/p/").text
    assert "0 of 1 worker ready" in page and "&lt;b&gt;no driver" in page and "Roll back to version 2" in page
    agree(client.post("/pools/p/rollback/", {"to": 2})), agree(client.post("/pools/p/rollback/", {"to": 2}))
    assert pool().version.number == 2
    agree(client.post("/admin/pools/pool/", {"action": "roll_back", "_selected_action": pool().pk}))
    assert pool().version.number == 1


def test_an_upgraded_pool_knows_its_highest_version_and_those_that_never_served(world):
    for setup in "abcde":
        apply(world.admin, setup, served=setup in "ac")
    PoolVersion.objects.filter(number=2).update(failures=1)
    PoolVersion.objects.update(fate=""), Pool.objects.update(highest_version=0)
    import_module("pools.migrations.0009_rollout").fill(apps, None)
    assert (go_back(world.admin), go_back(world.admin), apply(world.admin, "f")) == (3, 1, 6)
