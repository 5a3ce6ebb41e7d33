"""The pool editor changes only what was edited, and its live check agrees with its button."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pools import actions, in_force, versions
from pools.apply import apply_pool, resize_pool
from pools.models import Infra, Pool, PoolEvent, PoolVersion
from pools.replies import pools_out
from pools.secrets import are_withdrawn
from skyweb.spec import Overrides
from tests.support.pages import agree, form_with, question_of
from tests.support.uploading import upload
from users.models import AuditEntry, User, Workspace
from users.secrets.actions import set_secret

FILE = "pool: {workers: 1}\nresources: {cpus: 1}\nenvs: {IN_FILE: a, NEEDED: null}\nsetup: echo v1\n"
ENVS = {"NEEDED": "b", "ODD": " two\nlines \"'\\ # ${NEEDED} ${X:-y} é\x01"}


@pytest.fixture
def browser(world, client):
    client.force_login(world.admin.user)
    return client


@pytest.fixture
def tuned(world):
    """A pool that differs from its file in each way that it can."""
    overrides = Overrides(envs=ENVS, secrets={"KEY": "hidden-value"}, memory="0.5+", workdir=".", real_home=True)
    made, _ = apply_pool(world.admin, "p", FILE, "own.yaml", overrides, {".": upload(world.admin, {"code": "1"})})
    resize_pool(world.admin, made, 3)
    actions.set_health_check(world.admin, made, "test -e ok", 30)
    actions.set_shared_paths(world.admin, made, ["/data"])
    return pool()


def pool():
    return Pool.objects.get(name="p")


def state(**task_changes):
    spec = in_force.spec_in_force(pool())
    return spec.pool, replace(spec.tasks[0], name="", **task_changes), versions.secrets_of(pool().version)


def editor(browser):
    return form_with(browser, "/pools/p/edit/", "Apply")


def rows():
    return [list(model.objects.values()) for model in (Pool, PoolVersion, PoolEvent, AuditEntry, Infra)]


def test_applying_unchanged_changes_nothing(browser, tuned):
    page, before = browser.get("/pools/p/edit/").text, rows()
    for shown in ("NEEDED=b", "Size: 3 workers", "test -e ok", "Memory in GiB: 0.5+", "Real home: on", "Secret KEY"):
        assert shown in page
    assert "hidden-value" not in page
    assert "applying changes nothing" in editor(browser).send(check=1).text
    assert editor(browser).send().url == "/pools/p/"
    assert rows() == before


def test_an_edit_of_the_script_keeps_all_else(browser, tuned):
    expected = state(setup="echo v2")
    asked = editor(browser).send(yaml=FILE.replace("v1", "v2"))
    assert question_of(asked).losses[0] == "A new version replaces version 1."
    agree(asked)
    assert (state(), pool().version.number, pool().version.uploads) == (expected, 2, tuned.version.uploads)


def test_an_edited_key_or_a_tick_ends_what_was_set_outside_the_file(browser, tuned):
    asked = editor(browser).send(yaml=FILE.replace("workers: 1", "workers: 2"), drop=["health_check"])
    assert question_of(asked).losses == [
        "Size changes from 3 workers to 2 workers.",
        "Health check changes from “test -e ok” to none.",
    ]
    agree(asked)
    assert (pool().version.number, pool().max_workers, pool().health_check, pool().health_interval) == (1, 2, "", 30)
    asked = editor(browser).send(envs="NEEDED=c", drop=["secret-KEY"])
    assert question_of(asked).losses[:2] == [
        "The pool will no longer set ODD and KEY.",
        "A new value replaces that of NEEDED.",
    ]
    agree(asked)
    assert (state()[1].envs, state()[2]) == ({"IN_FILE": "a", "NEEDED": "c"}, {})


def test_a_stale_editor_keeps_a_newer_apply_or_asks(world, browser):
    apply_pool(world.admin, "p", FILE, overrides=Overrides(envs={"NEEDED": "b"}))
    stale = editor(browser)
    apply_pool(world.admin, "p", FILE.replace("v1", "newer"), overrides=Overrides(envs={"NEEDED": "b"}), workers=2)
    assert "has changed since" in question_of(stale.send(yaml=FILE.replace("v1", "mine"))).title
    agree(stale.send(envs="NEEDED=c"))
    assert (state()[1].setup, state()[1].envs["NEEDED"], pool().max_workers) == ("echo newer", "c", 2)


def test_a_secret_that_is_repeated_in_the_file_makes_no_new_version(world, browser):
    file = "pool: {workers: 1}\nsecrets: {KEY: hidden-value}\nenvs: {URL: a/hidden-value}\nsetup: get hidden-value"
    apply_pool(world.admin, "p", file)
    before = rows()
    assert editor(browser).send().status_code == 302
    assert rows() == before


def test_the_admin_policy_is_not_applied_twice(world, browser, settings, monkeypatch):
    def prefix(request):
        return replace(request.spec, tasks=tuple(replace(one, setup=f"a; {one.setup}") for one in request.spec.tasks))

    monkeypatch.setitem(sys.modules, "site_policy", SimpleNamespace(prefix=prefix))
    settings.ADMIN_POLICY = "site_policy.prefix"
    apply_pool(world.admin, "p", "pool: {workers: 1}\nsetup: b")
    assert editor(browser).send().status_code == 302
    assert (pool().version.number, state()[1].setup) == (1, "a; b")


def test_a_first_file_keeps_the_health_check_of_a_pool_that_is_joined_by_hand(world, browser):
    actions.set_health_check(world.admin, actions.create_pool(world.admin, "p"), "true", 5)
    agree(editor(browser).send())
    assert (pool().version.number, pool().health_check, pool().health_interval) == (1, "true", 5)


def test_a_failing_version_is_applied_again_after_a_question(browser, tuned):
    PoolVersion.objects.update(failures=1)
    asked = editor(browser).send()
    assert pool().version.number == 1
    agree(asked)
    assert pool().version.number == 2


def test_the_api_warns_of_what_an_apply_drops(world, tuned):
    overrides = Overrides(envs={"NEEDED": "b"}, real_home=True)
    warning = str(apply_pool(world.admin, "p", FILE, overrides=overrides)[1][-1])
    for dropped in ("Size was 3 workers", "Health check was “test -e ok”", "Workdir was", "given for ODD and KEY"):
        assert dropped in warning
    assert "Real home" not in warning
    assert apply_pool(world.admin, "p", FILE, overrides=overrides)[1] == []


@pytest.mark.parametrize(
    ("name", "extra", "refusal"),
    [
        ("fine", "", None),
        ("1 bad", "", "cannot name a pool"),
        ("default", "", "takes no file"),
        ("job-1", "", "reserved"),
        ("hidden", "", "is taken"),
        ("theirs", "", "Only its owner"),
        ("p", "num_nodes: 2", "a worker is one machine"),
        ("p", "workdir: .", "has not been uploaded"),
        ("p", "resources: {infra: ssh/none}", "is not set up"),
        ("p", "secrets: {KEY: null}", "has no value"),
        ("p", "volumes: {/data: none}", "has no volume"),
        ("p", "config: {skyweb: {shared_paths: [/data]}}", "admin"),
    ],
)
def test_the_check_saves_nothing_and_agrees_with_the_button(world, client, monkeypatch, name, extra, refusal):
    monkeypatch.setattr("pools.workers.server_machine.admins_only", lambda *_: False)
    Workspace.objects.create(name="lab", private=True)
    actions.create_pool(world.admin, "hidden", "lab"), actions.create_pool(world.admin, "theirs")
    client.force_login(world.user("member").user)
    form, before = form_with(client, "/pools/_apply/", "Apply"), rows()
    fields = {"name": name, "yaml": f"pool: {{workers: 1}}\n{extra}"}
    assert (refusal or "This can be applied") in form.send(check=1, **fields).text.partition('id="check-result"')[2]
    assert rows() == before
    pressed = form.send(**fields)
    assert refusal in pressed.text.partition('id="check-result"')[2] if refusal else pressed.url == "/pools/fine/"


def test_neither_the_check_nor_the_button_imports_an_ssh_infra(browser, monkeypatch, tmp_path):
    (tmp_path / "hosts.yaml").write_text("lab: {hosts: [127.0.0.1]}")
    monkeypatch.setattr("pools.infra.choice.NODE_POOLS_FILE", str(tmp_path / "hosts.yaml"))
    form, fields = form_with(browser, "/pools/_apply/", "Apply"), {"name": "p"}
    fields["yaml"] = "pool: {workers: 0}\nresources: {infra: ssh/lab}"
    for reply in (form.send(check=1, **fields), form.send(**fields)):
        assert "ssh/lab is not set up" in reply.text
    assert not Infra.objects.exists()


def test_an_admins_edit_keeps_the_owners_secrets_and_asks_before_adding_the_admins(world, browser):
    ann, file = world.user("ann"), "pool: {workers: 1}\nsetup: echo v1\nsecrets:\n  KEY:\n"
    for caller, name in [(ann, "KEY"), (world.admin, "KEY"), (world.admin, "MORE")]:
        set_secret(caller, name, f"{name} of {caller.user.username}")
    actions.create_pool(ann, "p")
    apply_pool(ann, "p", file)
    for script in ("v2", "v3"):  # The second time, the admin is the version's author.
        agree(editor(browser).send(yaml=file.replace("v1", script)))
        assert versions.secrets_of(pool().version) == {"KEY": "KEY of ann"}
    warning = "Your personal secret MORE goes into pool p, where its owner ann can read it."
    assert warning in question_of(editor(browser).send(yaml=f"{file}  MORE:\n")).losses
    edited = pool().version
    assert warning.replace("MORE", "KEY") in map(str, apply_pool(world.admin, "p", file)[1])
    User.objects.filter(id=ann.user.id).update(removed_at=world.now, is_active=False)
    assert are_withdrawn(edited) and not are_withdrawn(pool().version)


def test_the_page_shows_the_variables_in_force_and_only_its_owner_the_names_of_secrets(world, browser, tuned):
    page = browser.get("/pools/p/").text
    assert "IN_FILE=a\nNEEDED=b" in page and "KEY <span" in page and "hidden-value" not in page
    browser.force_login(world.user("teammate").user)
    page = browser.get("/pools/p/").text
    assert "NEEDED=b" in page and "KEY" not in page
    for caller, names in [(world.admin, ["KEY"]), (world.user("other"), None)]:
        [reply] = pools_out(caller, [pool()])
        assert (reply["envs"], reply["secret_names"]) == ({"IN_FILE": "a", **ENVS}, names)
