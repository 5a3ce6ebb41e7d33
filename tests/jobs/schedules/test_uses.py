import pytest

from jobs.models import ScheduledRun
from jobs.notifications.actions import set_destination
from jobs.schedules import uses
from pools.models import Pool, Volume
from tests.jobs.schedules.test_schedules import hourly
from tests.support.receiver import SECRET
from users.hookspecs import schedules_using
from users.models import Workspace
from users.secrets.actions import delete_secret, set_secret
from users.workspaces.actions import create_workspace


def effects(*arguments):
    return [sentence.partition(" runs ")[2][:-1] for sentence in schedules_using(*arguments)]


def test_each_kind_finds_the_schedules_that_name_it(world):
    world.join("a", abilities=["private", "fuse", "mounts", "rclone"])
    workspace, pool = Workspace.objects.get(), Pool.objects.get()
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)
    Volume.objects.create(name="data", workspace=workspace, owner=world.admin.user, pool=pool)
    hourly(world, "name: plain\nrun: a")(0)
    hourly(
        world,
        "run: a\nvolumes: {~/data: data}\nfile_mounts: {~/out: {name: results, store: s3, mode: COPY}}\n"
        "config: {skyweb: {notify: hook, notify_on: success}}",
        launch={"pool": "default"},
    )
    for kind, name, expected in [
        ("volume", "data", [uses.REFUSED]),
        ("storage", "results", [uses.NEW_STORAGE]),
        ("destination", "hook", [uses.REFUSED]),
        ("pool", "default", [uses.OTHER_POOL, uses.REFUSED]),
    ]:
        assert effects(world.admin, kind, name, workspace) == expected
        assert effects(world.admin, kind, "another", workspace) == []


@pytest.mark.parametrize(
    ("stored", "deleted", "expected"),
    [
        (["global"], "global", [uses.REFUSED]),
        (["personal", "global"], "global", []),
        (["personal", "global"], "personal", [uses.OTHER_VALUE]),
    ],
)
def test_a_secret_counts_only_if_it_is_the_one_that_runs_get(world, stored, deleted, expected):
    for scope in stored:
        set_secret(world.admin, f"{scope}.KEY", scope)
    launch_at = hourly(world, "run: a\nsecrets: {KEY: null}")
    assert effects(world.user("other"), "secret", "personal.KEY", None) == []
    assert effects(world.admin, "secret", f"{deleted}.KEY", None) == expected
    delete_secret(world.admin, f"{deleted}.KEY")
    assert (launch_at(0) == [ScheduledRun.Outcome.REFUSED]) == (expected == [uses.REFUSED])


def test_a_schedule_in_a_private_workspace_is_counted_and_not_named(world):
    create_workspace(world.admin, "lab", private=True)
    hourly(world, "name: hidden\nrun: a", launch={"workspace": "lab", "pool": "default"})
    assert "(hidden) uses it" in schedules_using(world.admin, "pool", "default", None)[0]
    assert schedules_using(world.user("other"), "pool", "default", None) == [
        "1 schedule uses it, and its runs will be refused."
    ]
