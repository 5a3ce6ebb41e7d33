"""The paths that an admin opens to jobs, and the real home."""

from functools import partial

import pytest
from django.core.exceptions import ImproperlyConfigured

from pools.actions import create_pool, set_shared_paths
from pools.apply import apply_pool
from pools.infra.actions import save_infra
from pools.models import Pool, Worker
from skyweb.base.config import environment
from skyweb.base.errors import Forbidden
from skyweb.spec import SpecError
from tests.support.pages import form_with, question_of

ON_SSH = "pool: {{workers: 0}}\nresources: {{infra: ssh/{}}}\nconfig: {{skyweb: {{{}}}}}"


@pytest.fixture
def member(world):
    for name in ("rack", "other"):
        save_infra(world.admin, "ssh", name, {"hosts": [f"{name}.test"]})  # Nothing here runs a provider.
    return world.user("member")


def test_the_setting_lists_paths_in_their_plainest_form(monkeypatch):
    monkeypatch.setenv("SKYWEB_SHARED_PATHS", "/tmp/a b/, //run/./munge:ro,~/.cache/models:ro, /tmp/a b,")
    assert environment.paths_for_jobs("SKYWEB_SHARED_PATHS") == ["/tmp/a b", "/run/munge:ro", "~/.cache/models:ro"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("data", "not a full path"),
        ("~ann/data", "not a full path"),
        ("/data/../root", "leave out `..`"),
        (":ro", "not a full path"),
        ("/data:rw", "PATH:ro"),
        ("/a\nb", "cannot be printed"),
        ("/", "as a whole"),
        ("/proc/1", "its own /proc"),
        ("/data,/data/:ro", "both writable and read-only"),
        pytest.param("/" + "a" * 2000, "longer than", id="long"),
        pytest.param(",".join(f"/{number}" for number in range(65)), "limit of 64", id="many"),
    ],
)
def test_a_wrong_path_is_refused_with_its_fix(monkeypatch, text, complaint):
    monkeypatch.setenv("SKYWEB_SHARED_PATHS", text)
    with pytest.raises(ImproperlyConfigured, match=f"SKYWEB_SHARED_PATHS: .*{complaint}"):
        environment.paths_for_jobs("SKYWEB_SHARED_PATHS")


def test_jobs_callbacks_setup_and_health_script_get_the_pools_paths_and_the_servers(world, settings):
    settings.SHARED_PATHS = ["/run/all", "/tmp/both"]
    create_pool(world.admin, "p")
    file = (
        "pool: {workers: 1}\nsetup: prepare\nconfig: {skyweb: {health_check: probe, shared_paths: ['/tmp/both/:ro']}}"
    )
    pool = apply_pool(world.admin, "p", file)[0]
    agent = world.join("box", "p")
    job = world.submit("run: work\nevent_callback: tell", pool="p")
    got = {one.setup or one.run: one.shared_paths for one in agent.running} | {"": agent.health_check.shared_paths}
    assert got == {name: ["/run/all", "/tmp/both:ro"] for name in ("prepare", "work", "tell", "")}

    set_shared_paths(world.admin, pool, ["~/data"])
    agent.end(job)
    world.submit("run: later", pool="p")
    later = next(one for one in agent.running if one.run == "later")
    assert later.shared_paths == agent.health_check.shared_paths == ["/run/all", "/tmp/both", "~/data"]
    assert (agent.row.version.number, [one.setup for one in agent.assignments.values()].count("prepare")) == (1, 1)
    assert "Shared paths: ~/data." in pool.events.values_list("message", flat=True)


def test_a_member_keeps_an_admins_paths_but_cannot_change_or_move_them(world, member):
    def apply(caller, skyweb="", infra="rack"):
        return apply_pool(caller, "p", ON_SSH.format(infra, skyweb))[0]

    with pytest.raises(Forbidden, match="paths"):
        apply(member, "shared_paths: [/tmp/a]")
    assert not Pool.objects.filter(name="p").exists()
    apply(member)
    assert apply(world.admin, "shared_paths: ['/tmp/a:ro']").version.number == 1
    assert apply(member).shared_paths == apply(member, "shared_paths: ['/tmp/a:ro']").shared_paths == ["/tmp/a:ro"]
    for skyweb, infra in [("shared_paths: [/tmp/a]", "rack"), ("shared_paths: []", "rack"), ("", "other")]:
        with pytest.raises(Forbidden, match="paths"):
            apply(member, skyweb, infra)
    with pytest.raises(SpecError, match=r"shared_paths: 'data' is not a full path"):
        apply(world.admin, "shared_paths: [data]")
    assert apply(world.admin, "shared_paths: []").shared_paths == []


def test_an_admin_sets_the_paths_on_the_pools_page_and_in_the_admin(world, client, settings):
    settings.SHARED_PATHS = ["/run/all"]
    client.force_login(world.admin.user)
    stale = form_with(client, "/pools/default/", "Save the paths")
    page = client.get(stale.send(paths=" /tmp/<b>\r\n\r\n~/data:ro").url).text
    assert '/run/all <span class="muted">in every pool</span>\n/tmp/&lt;b&gt;\n~/data:ro' in page
    assert question_of(stale.send(paths="/tmp/other"))
    form = form_with(client, f"/admin/pools/pool/{Pool.objects.get().id}/edit/", "Save the paths")
    assert "~/data:ro" in form.fields["paths"][0]
    assert "not a full path" in form.send(paths="data").text
    form.send(paths="/tmp/c")
    assert client.get("/api/v1/pools/default").json()["shared_paths"] == ["/tmp/c"]


@pytest.mark.slow
def test_paths_are_added_and_removed_on_the_command_line(server):
    server.api("POST", "/pools", {"name": "with-paths"})
    try:
        paths = partial(server.cli, "pool", "paths", "with-paths")
        assert paths("--add=/tmp/a/", "--add=~/b").stdout == "/tmp/a\n~/b\n"
        assert paths("--add=~/b:ro", "--remove=/tmp/a").stdout == "~/b:ro\n"
        assert "has no shared path /tmp/a" in paths("--remove=/tmp/a").stderr
    finally:
        server.api("DELETE", "/pools/with-paths")


def test_a_member_gives_the_real_home_only_to_machines_that_joined_their_pool_by_hand(world, member):
    file = ON_SSH.format("rack", "real_home: true")
    with pytest.raises(Forbidden, match="real home"):
        apply_pool(member, "p", file)
    create_pool(member, "p")
    apply_pool(member, "p", file)
    servers = world.join("servers", "p", on_server=True, separate_user=True)
    laptop = world.join("laptop", "p")
    world.submit(caller=member, pool="p")
    assert [one.home for one in laptop.running] == ["user"]
    assert (servers.assignments, servers.row.state) == ({}, Worker.State.FAILED)


def test_a_members_stored_real_home_takes_no_more_jobs_until_an_admin_applies_it(world, member):
    file = ON_SSH.format("rack", "real_home: true") + "\nsetup: serve"
    pool = apply_pool(world.admin, "p", file, workers=1)[0]
    world.settle()
    agent = world.join("old", worker=pool.workers.get())
    running = world.submit(pool="p")
    pool.versions.update(author=member.user)
    waiting = world.submit(pool="p")
    assert agent.job_ids == [running]
    agent.end(running)
    assert (world.status(running, waiting), agent.running) == (["SUCCEEDED", "PENDING"], [])
    world.wait(60)
    assert {one.failure.partition(",")[0] for one in pool.workers.all()} == {"The pool's file has real_home"}

    apply_pool(world.admin, "p", file, workers=1)
    world.settle()
    agent = world.join("new", worker=pool.workers.get(state=Worker.State.PROVISIONING))
    assert (agent.job_ids, {one.home for one in agent.running}) == ([waiting], {"user"})
