"""The pool and worker pages."""

from pools import actions
from pools.apply import apply_pool
from pools.maintenance.actions import drain
from pools.models import JoinToken, Pool
from skyweb.client import sandboxes
from tests.support.pages import agree, form_with
from users.encryption import unseal


def test_a_failed_setup_shows_its_code_and_log(world, signed_in):
    """Setup exits 3 on one of two workers: the pool's page shows one ready, and the other's code and log."""
    actions.create_pool(world.admin, "warm")
    good, bad = (world.join(name, pool="warm") for name in ("good", "bad"))
    good.slow_setup = bad.slow_setup = True
    apply_pool(world.admin, "warm", "pool: {workers: 2}\nsetup: ./prepare")
    world.settle()
    good.finish_setup()
    bad.end(exit_code=3, in_setup=True, output=b"10%\r100%\n\x1b[31m<no driver>\x1b[0m\n")
    pool, worker = (signed_in().get(path).text for path in ("/pools/warm/", "/pools/warm/workers/bad/"))
    assert "1 of 2 ready" in pool and "code 3" in pool
    assert "exit code 3" in worker and "<pre>100%\n&lt;no driver&gt;\n</pre>" in worker


def test_gpus_are_counted_by_type_and_show_who_holds_them(world, signed_in):
    world.join("big", gpus=["H100"] * 4)
    drain(world.admin, world.join("spare", gpus=["H100"]).row)
    job_id, client = world.submit(gpus="H100:2"), signed_in()
    world.submit(gpus="H100:0.5")
    [kind] = client.get("/").context["gpus"]
    assert (kind["name"], kind["busy"], kind["free"], kind["unavailable"]) == ("H100", 2.5, 1.5, 1)
    gpus = client.get("/pools/default/workers/big/").context["worker"]["gpus"]
    assert [[job["id"] for job in gpu["jobs"]] for gpu in gpus] == [[job_id], [job_id], [job_id + 1], []]
    for page, links in {"/pools/": 2, "/pools/default/": 2, "/pools/default/workers/big/": 3}.items():
        assert client.get(page).text.count(f'href="/jobs/{job_id}/"') == links


def test_an_empty_overview_says_how_to_start(signed_in):
    page = signed_in().get("/").text
    assert "skyweb jobs launch" in page and "Add a machine" in page


def test_a_worker_says_why_it_has_no_cgroups(world, signed_in):
    agent, client = world.join("box"), signed_in()
    agent.hello.limits_advice = "Run `loginctl enable-linger <you>`."
    agent.connect()
    page = client.get("/pools/default/workers/box/").text
    assert "has no cgroups" in page
    assert "<code>loginctl enable-linger &lt;you&gt;</code>" in page
    agent.hello.limits, agent.hello.limits_advice = "cgroup v2", ""
    agent.connect()
    assert "has no cgroups" not in client.get("/pools/default/workers/box/").text


def test_a_worker_says_which_job_it_is_kept_for(world, signed_in):
    world.join("box", gpus=["L4"] * 2)
    world.submit(gpus="L4:1")
    large = world.submit(gpus="L4:2")
    assert f"Reserved for job {large}" in signed_in().get("/pools/default/workers/box/").text


def test_a_workers_events_keep_their_lines(world, signed_in):
    worker = world.join("box").row
    worker.events.create(pool=worker.pool, message="ssh said:\nno route")
    assert '"lines">ssh said:\nno route<' in signed_in().get("/pools/default/workers/box/").text


def test_a_new_file_warns_of_the_pool_that_it_would_replace(world, signed_in):
    actions.create_pool(world.admin, "warm")
    fields = {"yaml": "pool: {workers: 1}", "mode": "rolling", "form": "file", "check": 1}
    pages = [signed_in().post("/pools/_apply/", fields | {"name": name}).text for name in ("warm", "other")]
    assert ["This replaces its file" in page for page in pages] == [True, False]


def test_a_worker_is_drained_put_back_and_removed(world, signed_in):
    agent, client = world.join("box"), signed_in()
    job_id = world.submit()
    steps = [
        ("drain", {"form": "drain"}, "DRAINING", "RUNNING"),
        ("undrain", {}, "READY", "RUNNING"),
        ("drain", {"form": "drain", "evict": "on"}, "DRAINED", "RECOVERING"),
        ("remove", {}, "GONE", "RECOVERING"),
    ]
    for action, fields, worker, job in steps:
        agree(client.post(f"/pools/default/workers/box/{action}/", fields))
        world.settle()
        assert (agent.row.status, world.status(job_id)) == (worker, job)
        assert client.get("/pools/default/workers/box/").status_code == 200


def test_only_the_owner_gets_buttons(world, signed_in):
    world.join("box")
    client = signed_in(world.user("teammate"))
    assert "Add a machine" not in client.get("/pools/default/").text
    assert "Drain" not in client.get("/pools/default/workers/box/").text
    for path in ("join/", "down/", "resize/", "edit/", "workers/box/drain/", "workers/box/remove/"):
        assert client.post(f"/pools/default/{path}", {"workers": 1}).status_code == 403, path


def test_a_pool_is_made_joined_and_brought_down(world, signed_in):
    client = signed_in(world.user("owner"))
    assert client.post("/pools/_create/", {"form": "create", "name": " mine "}).url == "/pools/mine/"
    assert "SKYWEB_JOIN_TOKEN=" in client.post("/pools/mine/join/", follow=True).text
    agree(client.post(f"/pools/mine/tokens/{JoinToken.objects.get().id}/revoke/"))
    assert JoinToken.objects.get().revoked_at
    world.submit(pool="mine")
    agree(client.post("/pools/mine/down/"))
    world.settle()
    assert client.get("/pools/mine/").status_code == 404


def test_editing_a_pools_file_keeps_its_secrets(signed_in):
    client = signed_in()
    file = "pool: {workers: 1}\nresources: {cpus: 1}\nsecrets: {KEY: the-marker}\nsetup: echo v1"
    new = form_with(client, "/pools/_apply/", "Apply")
    assert "is not a pool" in new.send(name="warm", yaml="run: a").text
    new.send(name="warm", yaml=file)
    edit = form_with(client, "/pools/warm/edit/", "Apply")
    assert "marker" not in str(edit.fields)
    agree(edit.send(yaml=edit.fields["yaml"][0].replace("v1", "v2"), mode="blue_green"))
    resize = form_with(client, "/pools/warm/", "Set the size")
    assert "Workers: Enter a whole number" in client.get(resize.send(workers="many").url).text
    agree(resize.send(workers=0))
    pool = Pool.objects.get(name="warm")
    assert (pool.version.number, pool.version.mode, pool.max_workers) == (2, "blue_green", 0)
    assert unseal(pool.version.sealed_secrets) == [{"KEY": "the-marker"}]


def test_a_worker_that_takes_one_user_at_a_time_says_so_with_its_advice(world, client):
    agent = world.join("box", abilities=())
    agent.hello.sandbox, agent.hello.sandbox_advice = "Landlock", "Set `a=<b>`."
    agent.connect()
    client.force_login(world.admin.user)
    page = client.get("/pools/default/workers/box/").text
    assert "One user at a time" in page and "<code>a=&lt;b&gt;</code>" in page and "<dd>Landlock</dd>" in page
    workers = client.get("/api/v1/pools/default").json()["workers"]
    assert sandboxes.advice(workers * 4) == ["box, box, box and 1 more: one user at a time. Set `a=<b>`."]
    agent.hello.abilities, agent.hello.sandbox_advice = ["private"], ""
    agent.connect()
    assert "sandbox-notice" not in client.get("/pools/default/workers/box/").text
