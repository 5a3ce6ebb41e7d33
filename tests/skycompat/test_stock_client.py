"""The unmodified client, from its package, against a real skyweb with real jobs."""

import http.cookiejar
import json
import os
import re
import sqlite3
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from skyweb.skycompat.versions import NEWEST, TESTED
from tests.skycompat import stock
from tests.skycompat.same_task import DIFFERENCES, differences
from tests.support.harness import Deployment, eventually
from tests.support.live_files import files_under

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("sky"),
    pytest.mark.skipif(bool(stock.lacks(*TESTED)), reason=f"needs {', '.join(stock.lacks(*TESTED))}"),
]
PASSWORD = "plum-orchard-lantern"


@pytest.fixture(scope="module")
def clients():
    offline = stock.Offline()
    with ExitStack() as stack:
        with offline.entered(), pytest.MonkeyPatch.context() as patch:
            patch.delenv("SKYWEB_TEST_POSTGRES", raising=False)  # The namespace cannot reach it.
            server = stack.enter_context(Deployment()).up("--cpus=16", "--memory=32", "--gpus=L4:2")
            made = {release: stack.enter_context(stock.Sky(release, offline, server)) for release in TESTED}
            server.agent("second")
            server.api("POST", "/users", {"username": "ada", "password": PASSWORD, "role": "admin"})
        yield made


@pytest.fixture
def skyweb(clients):
    with clients[NEWEST].offline.entered():
        yield clients[NEWEST].server


@pytest.fixture
def sky(clients, skyweb, tmp_path):
    for client in clients.values():
        client.cwd = tmp_path
    return clients[NEWEST]


@pytest.fixture(params=TESTED)
def any_sky(clients, sky, request):
    return clients[request.param]


def held(scratch):
    """A job that prints a line, and ends when the test says so."""
    return f"run: echo first; until test -e {scratch}/go; do sleep 0.05; done; echo last"


def finished(process, code=0):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == code, output
    return output


def stored_anywhere(skyweb, *markers):
    files = [path for path in files_under(skyweb.home) if path.is_file() and path.name != "client.json"]
    files = [path for path in files if not path.is_relative_to(skyweb.home / "worker")] + [skyweb.folder / "up.out"]
    return [(path.name, marker) for path in files for marker in markers if marker.encode() in path.read_bytes()]


def _stored(skyweb, query):
    with closing(sqlite3.connect(skyweb.home / "skyweb.sqlite3")) as database:
        return database.execute(query).fetchone()[0]


def test_the_namespace_has_only_loopback(skyweb, sky):
    seen = sky.sdk("import socket; print(json.dumps([name for _, name in socket.if_nameindex()]))").json
    routes = Path("/proc/thread-self/net/route").read_text().splitlines()[1:]
    assert seen == ["lo"]
    assert routes == []


@pytest.mark.parametrize("way", ["token", "password"])
def test_a_saved_login_launches_and_its_credentials_are_kept_nowhere(skyweb, any_sky, tmp_path, way):
    fresh = {"HOME": str(tmp_path), "SKYPILOT_API_SERVER_ENDPOINT": None, "SKYPILOT_SERVICE_ACCOUNT_TOKEN": None}
    user, flags = "admin", f"-e {any_sky.endpoint} --token {skyweb.token}"
    if way == "password":
        user, flags = "ada", "-e " + any_sky.endpoint.replace("//", f"//ada:{PASSWORD}@")
    assert f"User: {user} (u" in any_sky(f"api login {flags}", env=fresh).out
    any_sky.write("code/note", "from the workdir\n")
    if way == "password":  # Over the usual limit, so the password is checked while the body arrives.
        any_sky.write("code/weights", os.urandom(9 << 20))
    ran = any_sky(
        "jobs launch -y --workdir code 'cat note; echo $SKYPILOT_USER $SKYPILOT_API_SERVER_ENDPOINT'", env=fresh
    )
    assert f"from the workdir\n{user} {any_sky.endpoint}\n" in ran.out
    assert not stored_anywhere(skyweb, PASSWORD, skyweb.token)


def test_the_executable_signs_in_by_browser_and_launches(skyweb, sky, tmp_path):
    login = sky.executable(f"api login -e {sky.endpoint} --no-browser", tmp_path)
    address = next(found[0] for line in login.stdout if (found := re.search(r"http://\S+=[\w-]{43}", line)))
    jar = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), jar)
    browser.open(skyweb.api("POST", "/login-links", {})["url"]).close()
    page = browser.open(address).read().decode()
    assert "sky api login" in page
    form = "csrfmiddlewaretoken=" + re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page)[1]
    assert "Approved" in browser.open(address, form.encode()).read().decode()
    assert "User: admin (u" in finished(login)
    sky.write("code/note", "from the workdir\n")
    launch = sky.executable("jobs launch -y --workdir code 'cat note; exit 1'", tmp_path)
    assert "from the workdir\n" in finished(launch, 100)


def test_a_stranger_is_told_to_sign_in(any_sky):
    said = any_sky("jobs queue", exits=1, env={"SKYPILOT_SERVICE_ACCOUNT_TOKEN": "sky_wrong"}).said
    assert "sky api login" in said


def test_a_client_that_is_too_old_is_told_to_upgrade(sky):
    old = "sky.server.rest._session.headers['X-SkyPilot-API-Version'] = '24'\nsky.jobs.queue_v2(False)"
    said = sky.start("", code=old).ended(1).said
    assert "too old for skyweb" in said
    assert f'pip install -U "skypilot=={NEWEST}"' in said


def test_api_info_gives_each_client_its_own_version(any_sky):
    info = any_sky("api info -o json").json
    release = info["client"]["version"]
    assert (info["user"], info["server"]["status"], info["server"]["version"]) == ("admin", "healthy", release)
    assert info["server"]["api_version"] == str(TESTED[release])


def test_a_launch_brings_files_envs_and_secrets_and_keeps_no_secret_in_clear(skyweb, any_sky):
    any_sky.write("code/tool", "#!/bin/sh\necho tool ran\n").chmod(0o755)
    any_sky.write("code/.skyignore", "left-out\n")
    any_sky.write("code/left-out", "")
    any_sky.write("data/rows", "three rows\n")
    any_sky.write("settings.ini", "one setting\n")
    (any_sky.cwd / "code/alias").symlink_to("tool")
    any_sky.write("vars.env", "FROM_FILE=marker-in-env-file\n")
    any_sky.write(
        "task.yaml",
        """
        name: whole
        workdir: code
        file_mounts: {~/data: data, ~/conf/settings.ini: settings.ini}
        envs: {COLOUR: red}
        secrets: {INLINE: marker-inline, REPLACED: marker-replaced}
        setup: echo set up
        run: |
          ./alias; ls; cat ~/data/rows ~/conf/settings.ini
          echo $COLOUR; echo $INLINE $REPLACED $FROM_FILE | rev
        """,
    )
    flags = "--env COLOUR=blue --secret REPLACED=marker-by-flag" + " --env-file vars.env"
    ran = any_sky(f"jobs launch -y task.yaml {flags}")
    secrets = "marker-inline marker-by-flag marker-in-env-file"[::-1]
    assert f"set up\ntool ran\nalias\ntool\nthree rows\none setting\nblue\n{secrets}\n" in ran.out
    assert "Warning" not in ran.said
    job = skyweb.job(ran.job_id)
    assert (job["name"], job["status"]) == ("whole", "SUCCEEDED")
    assert job["command"].startswith("sky jobs launch -y task.yaml --env COLOUR=blue")
    assert not stored_anywhere(skyweb, "marker-inline", "marker-replaced", "marker-by-flag", skyweb.token)


def test_a_large_upload_arrives_in_pieces_and_is_not_sent_twice(skyweb, sky):
    sky.write("code/weights", os.urandom(1 << 20) * 96)  # Deflate looks back only 32 KiB.
    sky.write("task.yaml", "workdir: code\nrun: stat -c %s weights")
    before = _peak_memory(skyweb, reset=True)
    assert f"\n{96 << 20}\n" in sky("jobs launch -y task.yaml").out
    assert _peak_memory(skyweb) - before < 60 << 20
    [kept] = [path for path in skyweb.home.glob("uploads/sky/*/*/whole") if path.stat().st_size > 96 << 20]
    asked = {"blob_id": kept.parent.parent.name}
    request = urllib.request.Request(f"{sky.endpoint}/upload_v2/blob?blob_id={asked['blob_id']}")
    request.add_header("Authorization", f"Bearer {skyweb.token}")
    assert json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)) == {"exists": True}


def _peak_memory(skyweb, reset=False):
    """The highest peak memory among the server's processes."""
    pid = skyweb.processes["up"].pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    for one in children * reset:
        Path(f"/proc/{one}/clear_refs").write_text("5")
    return max(int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{one}/status").read_text())[1]) for one in children) << 10


def test_a_chmod_alone_reaches_the_job(sky):
    tool = sky.write("code/tool", "#!/bin/sh\necho tool ran\n")
    assert "Permission denied" in sky("jobs launch -y --workdir code ./tool", exits=100).out
    tool.chmod(0o755)
    assert "tool ran" in sky("jobs launch -y --workdir code ./tool").out


def test_a_launch_asks_first_and_shows_warnings_and_refusals(skyweb, sky):
    sky.write("warns.yaml", "resources: {cpus: 2, autostop: 5}\nrun: echo hello")
    sky.write("typo.yaml", "config: {skyweb: {time_limt: 4h}}\nrun: echo hello")
    sky.write("leaky.yaml", "secrets: {KEY: null}\nfile_mounts: {~/$KEY: typo.yaml}\nrun: echo hello")
    before = skyweb.api("GET", "/jobs")["total"]
    declined, typo = sky.start("jobs launch warns.yaml", typed="n\n"), sky.start("jobs launch -y typo.yaml")
    huge, lost = sky.start("jobs launch -y --cpus 999 true"), sky.start("jobs launch -y --pool nowhere true")
    leaky = sky.start("jobs launch -y leaky.yaml --secret KEY=marker-in-path")
    assert "ValueError: file_mounts: $KEY is a secret" in leaky.ended(1).said
    assert "2 CPUs" in declined.ended(1).out
    assert "ValueError: config.skyweb.time_limt: unknown key; did you mean `time_limit`?" in typo.ended(1).said
    assert "999 CPUs" in huge.ended(1).said
    assert "There is no pool named 'nowhere'" in lost.ended(1).said
    assert skyweb.api("GET", "/jobs")["total"] == before
    assert "Warning: resources.autostop: has no effect here" in sky("jobs launch warns.yaml", typed="y\n").out


def test_pipelines_groups_and_nodes_label_their_lines(skyweb, sky):
    stages = "---\nname: one\nrun: printf 1st\n---\nname: two\nrun: echo 2nd"
    sky.write("pipeline.yaml", f"name: line\n{stages}")
    sky.write("group.yaml", f"name: pair\nexecution: parallel\n{stages}")
    line, group = sky.start("jobs launch -y pipeline.yaml"), sky.start("jobs launch -y group.yaml")
    nodes = sky.start("jobs launch -y --num-nodes 2 'echo rank $SKYPILOT_NODE_RANK'")
    assert "(one) 1st\n(two) 2nd\n" in line.ended().out
    assert {"(one) 1st", "(two) 2nd"} < set(group.ended().out.splitlines())
    assert {"(node 0) rank 0", "(node 1) rank 1"} < set(nodes.ended().out.splitlines())
    assert skyweb.job(group.job_id)["kind"] == "group"
    assert sky(f"jobs logs {line.job_id} two --no-follow").out == "2nd\n"
    table = sky("jobs queue -v").out
    assert re.search(rf"^{line.job_id} .* line .*SUCCEEDED.*\n ↳ +0 .* one .*\n ↳ +1 .* two ", table, re.M)


def test_an_async_launch_is_read_later_by_its_request(skyweb, sky):
    request_id = re.search(r"request: (\S+)", sky("jobs launch -y --async --num-jobs 3 true").out)[1]
    told = sky(f"api logs {request_id[:8]}")
    assert re.fullmatch(r"Submitted job \d+, \d+ and \d+, as array A\d+\.\n", told.out)
    assert skyweb.until(told.job_id + 2)["status"] == "SUCCEEDED"
    assert re.search(rf"{request_id} +admin +sky.jobs.launch .*SUCCEEDED", sky("api status -a").out)
    assert "No requests need to be cancelled" in sky(f"api cancel {request_id}").out
    assert "You have no request" in sky("api logs 0000000000", exits=1).said
    assert "skyweb does not do this" in sky("api logs --log-path ../skyweb.sqlite3", exits=1).said


def test_logs_follow_and_end_with_the_jobs_exit_code(skyweb, any_sky, scratch):
    job_id, failing = (
        skyweb.launch(held(scratch), name="followed"),
        skyweb.launch(r"run: seq 4; printf '5\351'; exit 3"),
    )
    follower, events = any_sky.start(f"jobs logs {job_id}"), any_sky.start(f"jobs logs --controller {job_id}")
    eventually(lambda: "first\n" in follower.out and "RUNNING" in events.out)
    assert any_sky("jobs logs -n followed --no-follow").out == "first\n"
    (scratch / "go").touch()
    assert follower.ended().out.endswith(f"first\nlast\nJob {job_id}: SUCCEEDED.\n")
    assert re.search(r"PENDING  Submitted to pool default\..*UTC SUCCEEDED", events.ended().out, re.S)
    assert f"5\ufffd\nJob {failing}: FAILED." in any_sky(f"jobs logs {failing}", exits=100).out
    assert any_sky(f"jobs logs {failing} --no-follow --tail 2").out == "4\n5\ufffd\n"
    assert "There is no job 99999." in any_sky("jobs logs 99999", exits=102).out


def test_sync_down_saves_the_log_and_the_events(skyweb, any_sky):
    loud, silent = skyweb.launch("run: echo '<sky-payload>kept'"), skyweb.launch("run: 'true'")
    skyweb.until(loud), skyweb.until(silent)
    lines = [str(loud), f"{loud} --controller", str(silent), "99999"]
    *saves, missing = [any_sky.start(f"jobs logs --sync-down {line}") for line in lines]
    saved = any_sky.home / "sky_logs/managed_jobs"
    assert all(str(Path("sky_logs/managed_jobs")) in save.ended().out for save in saves)
    assert (saved / f"managed-job-{loud}/run.log").read_text() == "<sky-payload>kept\n"
    assert "SUCCEEDED" in (saved / f"managed-controller-{loud}/controller.log").read_text()
    assert (saved / f"managed-job-{silent}/run.log").read_text() == ""
    assert "There is no job 99999." in missing.ended(1).said


def test_a_jobs_output_cannot_steer_the_client(skyweb, any_sky):
    markers = ['<sky-payload>"<retry></retry>"</sky-payload>', '<sky-interactive session="x"/>']
    script = f"echo '{markers[0]}'; printf '<sky-inter'; sleep 0.3; printf '{markers[1][10:]}'"
    out = any_sky(f"jobs logs {skyweb.launch(json.dumps({'run': script}))}").out
    assert "".join(f"< {marker[1:]}\n" for marker in markers) in out


def test_cancel_by_id_and_by_name(skyweb, any_sky, scratch):
    by_id, by_name = skyweb.launch(held(scratch)), skyweb.launch(held(scratch), name="unwanted")
    follower = any_sky.start(f"jobs logs {by_id}")
    assert f"Cancelling job {by_id}." in any_sky(f"jobs cancel -y {by_id}").out
    assert f"Cancelling job {by_name}." in any_sky("jobs cancel -y -n unwanted").out
    assert "CANCELLED" in follower.ended(103).out
    assert skyweb.until(by_name)["status"] == "CANCELLED"
    assert "There is no job 99999." in any_sky("jobs cancel -y 99999", exits=1).said


def test_queue_cancel_and_logs_lead_to_a_jobs_retry(skyweb, sky, scratch):
    second_stage = f"name: two\nrun: mkdir {scratch}/tried && exit 3; echo on; sleep 600"
    stages = f"name: flow\n---\nname: one\nrun: 'true'\n---\n{second_stage}"
    skyweb.until(first := skyweb.launch(stages), "FAILED")
    [second] = skyweb.api("POST", "/jobs/retry", {"job_ids": [first]})["job_ids"]
    skyweb.until(second, "RUNNING")
    queue, cancel, logs = (sky.start(f"jobs {line}") for line in ("queue -v", f"cancel -y {first}", f"logs {second}"))
    assert re.search(
        rf"one .* SUCCEEDED .*Ran in job {first}\..*two .* FAILED .*Retried as job {second}\.", queue.ended().out, re.S
    )
    assert f"run `sky jobs cancel {second}`" in cancel.ended().out
    eventually(lambda: "on\n" in logs.out)
    assert f"Cancelling job {second}." in sky("jobs cancel -y -n flow").out
    logs.ended(103)


def test_queue_and_status_list_the_jobs(skyweb, any_sky, scratch):
    failed, running = skyweb.launch("run: exit 1", name="broken"), skyweb.launch(held(scratch), name="busy")
    skyweb.until(failed), skyweb.until(running, "RUNNING")
    lines = ["jobs queue", "jobs queue -v -u", "jobs queue --skip-finished -o json", "jobs queue --limit 1", "status"]
    plain, wide, unfinished, newest, status = (one.ended() for one in [any_sky.start(line) for line in lines])
    assert re.search(rf"^{running} .* busy .* RUNNING .*\n{failed} .* broken .* FAILED ", plain.out, re.M)
    assert re.search(rf"^{failed} .* default +broken +admin .*Failure: .*1", wide.out, re.M)
    assert "None" not in wide.out
    assert [(row["job_id"], row["status"]) for row in unfinished.json] == [(running, "RUNNING")]
    assert "busy" in newest.out
    assert "broken" not in newest.out
    assert re.search(r"No existing clusters.*busy.*Pools.*default.*No existing services", status.out, re.S | re.I)
    assert f"Cancelling job {running}." in any_sky("jobs cancel -y --all").out
    skyweb.until(running)


def test_numbers_in_a_file_that_the_sdk_reads_arrive_as_typed(skyweb, sky):
    file = sky.write("typed.yaml", "envs: {PY: 3.10, N: 010, T: 1:30}\nrun: echo $PY $N $T\n")
    code = f"print(sky.get(sky.jobs.launch(sky.Task.from_yaml({str(file)!r})))[0][0])"
    skyweb.until(job_id := int(sky.sdk(code).out.splitlines()[-1]), "SUCCEEDED")
    assert "3.10 010 1:30" in skyweb.log(job_id)


def test_the_sdk_launches_waits_and_lists(skyweb, any_sky, scratch):
    slow = skyweb.launch(held(scratch))
    code = f"""
import io
[job_id], _ = sky.get(sky.jobs.launch(sky.Task(run="echo from the sdk; exit 4"), name="by-sdk"))
found = {{"code": sky.get(sky.jobs.wait(job_id=job_id))}}
for options in [{{"job_id": {slow}, "timeout": 1}}, {{"name": "absent"}}]:
    try:
        sky.get(sky.jobs.wait(**options))
    except (TimeoutError, ValueError) as error:
        found[type(error).__name__] = str(error)
sky.jobs.tail_logs(job_id=job_id, follow=False, output_stream=(log := io.StringIO()))
rows, total, counts, _ = sky.get(sky.jobs.queue_v2(False, job_ids=[job_id], fields=["job_name"]))
old = sky.get(sky.jobs.queue(False, job_ids=[job_id]))
found["new"] = [rows[0].job_name, rows[0].resources, total, counts]
found |= {{"log": log.getvalue(), "old": old[0].status.value}}
print(json.dumps(found))
"""
    found = json.loads(any_sky.sdk(code).out.splitlines()[-1])
    assert re.fullmatch(rf"Job {slow} is still \w+ at the timeout\.", found.pop("TimeoutError"))
    assert found.pop("ValueError") == "There is no job named 'absent'."
    new = ["by-sdk", None, 1, {"FAILED": 1}]
    assert found == {"code": 100, "log": "from the sdk\n", "new": new, "old": "FAILED"}
    (scratch / "go").touch()
    skyweb.until(slow)


def test_a_follow_can_be_cancelled_and_one_that_hangs_up_is_forgotten(skyweb, sky, scratch):
    job_id = skyweb.launch(held(scratch))
    followers = [sky.start(f"jobs logs {job_id}") for _ in range(2)]
    eventually(lambda: all("first" in follower.out for follower in followers))
    assert [row["name"] for row in sky("api status -o json").json].count("sky.jobs.logs") == 2
    followers[0].kill()
    [left] = eventually(lambda: len(rows := sky("api status -o json").json) == 1 and rows)
    assert f"Cancelled 1 request: {left['request_id']}" in sky(f"api cancel {left['request_id'][:8]}").out
    assert "RequestCancelled" in followers[1].ended(1).said
    assert skyweb.job(job_id)["status"] == "RUNNING"
    (scratch / "go").touch()
    skyweb.until(job_id)


def test_a_pool_is_applied_used_resized_read_and_brought_down(skyweb, any_sky, scratch):
    sky = any_sky
    sky.write("model/name", "small model\n")
    sky.write(
        "pool.yaml", "pool: {workers: 1}\nresources: {cpus: 1}\nfile_mounts: {~/model: model}\nsetup: echo prepared"
    )
    assert "Pool batch is applied." in sky("jobs pool apply -y -p batch pool.yaml").out
    assert "small model" in sky("jobs launch --pool batch 'cat ~/model/name'", typed="y\n").out
    lines = ["status batch -v", "logs batch 1", "logs batch --controller --no-follow", "logs batch --sync-down"]
    status, setup, events, saved = (one.ended() for one in [sky.start(f"jobs pool {line}") for line in lines])
    assert re.search(r"^batch +1 .* READY +1/1 +1 worker .*\nbatch +1 +1 .* local .* READY", status.out, re.M | re.S)
    assert setup.out == "prepared\n"
    assert "Applied version 1" in events.out
    folder = Path(re.search(r"logs: (\S+)", saved.out)[1])
    assert (folder / "replica-1.log").read_text() == "prepared\n"
    assert "Applied version 1" in (folder / "controller.log").read_text()
    assert "has no worker '9'" in sky("jobs pool logs batch 9", exits=1).said

    sky.write("pool.yaml", "pool: {workers: 1}\nresources: {cpus: 1}\nsetup: echo changed")
    sky("jobs pool apply -y -p batch pool.yaml --mode blue_green")
    assert _stored(skyweb, "SELECT mode FROM pools_poolversion ORDER BY id DESC") == "blue_green"
    sky("jobs pool apply -y -p batch --workers 2")
    assert skyweb.api("GET", "/pools/batch")["max_workers"] == 2
    inside, outside = skyweb.launch(held(scratch), pool="batch"), skyweb.launch(held(scratch))
    assert "Bringing down pool batch." in sky("jobs pool down -y --all --purge").out
    assert _stored(skyweb, "SELECT purge FROM pools_pool ORDER BY id DESC")
    (scratch / "go").touch()
    assert [skyweb.until(job_id)["status"] for job_id in (inside, outside)] == ["CANCELLED", "SUCCEEDED"]
    eventually(lambda: [pool["name"] for pool in skyweb.api("GET", "/pools")["pools"]] == ["default"])


def test_a_jobs_own_address_and_token_let_it_launch_another(skyweb, sky, scratch):
    parent = skyweb.launch(f"setup: env | grep -E '^SKYPILOT_(API|SERVICE)' > {scratch}/env\n{held(scratch)}")
    eventually(lambda: "first" in skyweb.log(parent))
    given = dict(line.split("=") for line in (scratch / "env").read_text().split())
    assert "from the child" in sky("jobs launch -y 'echo from the child'", env=given).out
    (scratch / "go").touch()
    skyweb.until(parent)


def test_gpus_volumes_storage_and_cost_are_listed(skyweb, sky):
    from_pool = {"pool": "default", "worker": "second"}
    skyweb.api("POST", "/volumes", {"name": "checkpoints", **from_pool})
    skyweb.api("POST", "/prices", {"hourly": 3600, "pool": "default"})
    skyweb.api("POST", "/pools", {"name": "empty"})
    waiting = skyweb.launch("file_mounts: {~/out: {name: results, store: gcs}}\nrun: ls", pool="empty")
    job_id = skyweb.launch("run: sleep 0.5", name="priced", gpus="L4:2")
    skyweb.until(job_id)
    lines = ["gpus list", "gpus list l4:2", "gpus list H100", "volumes ls -v", "storage ls"]
    gpus, some, none, volumes, storage = (one.ended().out for one in [sky.start(line) for line in lines])
    assert re.search(r"Pool default: L4:2, 2 free\..*\nL4 +2", gpus, re.S)
    assert re.search(r"L4 +2 +pool +2 free .* default", some)
    assert "not found" in none
    assert re.search(r"checkpoints .* worker second of pool default .* admin +default .* READY", volumes)
    assert re.search(r"results .* GCS +gs://results +READY", storage)
    assert f"Cancelling job {waiting}." in sky("jobs cancel -y --pool empty").out
    eventually(lambda: f"priced-{job_id}" in sky("cost-report -o json").out, pause=1)
    assert re.search(rf"priced-{job_id} .* TERMINATED .* \$ \d.*Total Cost: \$(?!0.00)", sky("cost-report").out, re.S)
    skyweb.api("POST", "/prices", {"hourly": None, "pool": "default"})


def test_all_else_is_refused_in_plain_words(any_sky):
    for command in [any_sky.start(line) for line in ("launch -y true", "serve down -y web", "check")]:
        assert "skyweb does not do this" in command.ended(1).said


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_file_arrives_as_the_task_that_our_parser_reads(sky, name):
    sky.write("code/main.py", "")
    assert differences(sky, sky.write("task.yaml", DIFFERENCES[name])) == []
