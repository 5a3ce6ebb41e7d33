"""Real jobs through the REST API of a real server."""

import json
import re
import signal
from pathlib import Path

import pytest
from websockets.sync.client import connect

from tests.support.harness import ApiError, eventually, identity, is_running, real_pid

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_crashed_command_is_failed_with_its_code(server):
    job_id = server.launch("run: |\n  printf 'no newline \\xff'\n  exit 7")
    job = server.until(job_id)
    assert (job["status"], job["exit_code"], job["user"], job["pool"]) == ("FAILED", 7, "admin", "default")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", job["end_at"])
    assert server.api("GET", f"/jobs/{job_id}/logs") == b"no newline \xff"
    assert server.cli("jobs", "wait", job_id).returncode == 100


def test_a_gpu_is_given_again_only_after_a_stubborn_grandchild_is_dead(server, scratch):
    """The grandchild is in a process group of its own, ignores TERM, and holds a lock for as long as it lives."""
    stubborn = f'trap "" TERM; exec 9>{scratch}/gpu; flock 9; echo {identity()}; while :; do sleep 1; done'
    first = server.launch(json.dumps({"run": f"(setsid bash -c '{stubborn}' &); sleep 600"}), gpus="L4:2")
    pid = real_pid(eventually(lambda: server.log(first)))
    second = server.launch(f"run: echo $CUDA_VISIBLE_DEVICES; flock --nonblock {scratch}/gpu true", gpus="L4:2")
    assert server.api("POST", "/jobs/cancel", {"job_ids": [first]})["job_ids"] == [first]
    assert (server.until(first)["status"], is_running(pid)) == ("CANCELLED", False)
    assert (server.until(second)["status"], server.log(second)) == ("SUCCEEDED", "0,1\n")


def test_a_log_is_followed_to_its_end_over_http_and_over_the_socket(server, scratch):
    job_id = server.launch(f"run: echo one; until test -e {scratch}/go; do sleep 0.05; done; seq 2 4")
    address = f"ws://127.0.0.1:{server.port}/ws/jobs/{job_id}/logs"
    with connect(address, additional_headers={"Authorization": f"Bearer {server.token}"}, proxy=None) as socket:
        output = b""
        for message in socket:
            header, _, data = message.partition(b"\n")
            output += data
            if output:
                (scratch / "go").touch()
    assert (output, json.loads(header)["status"]) == (b"one\n2\n3\n4\n", "SUCCEEDED")
    assert server.log(job_id, follow=True, tail=2) == "3\n4\n"


def test_a_list_is_filtered_counted_and_paged(server):
    made = server.api("POST", "/jobs", {"yaml": "name: listed\nrun: exit $((SKYPILOT_JOB_RANK % 2))", "num_jobs": 5})
    server.api("POST", "/jobs/wait", {"job_ids": [made["array"]], "timeout": 60})
    first = server.api("GET", "/jobs", name="listed", limit=3, fields="job_id,status")
    rest = server.api("GET", "/jobs", name="listed", limit=3, cursor=first["next"])
    assert [job["job_id"] for job in first["jobs"] + rest["jobs"]] == made["job_ids"][::-1]
    assert (set(first["jobs"][0]), rest["next"]) == ({"job_id", "status"}, None)
    assert (first["total"], first["status_counts"]) == (5, {"SUCCEEDED": 3, "FAILED": 2})
    assert server.api("GET", "/jobs", name="listed", status="failed")["total"] == 2
    assert server.api("GET", "/jobs", name="listed", skip_finished=True)["jobs"] == []


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ({"yaml": "name: a\nsetup: b\nrun echo\nenvs: {}"}, 400, r"task.yaml:3:\d+"),
        ({"yaml": "run: a\nnum_workers: 2"}, 400, "num_nodes"),
        ({"yaml": "run: a", "num_job": 2}, 422, "num_job"),
        ({"yaml": "run: a", "pool": "absent"}, 404, "no pool named 'absent'"),
        ({"yaml": "run: " + "a" * 2_000_000}, 400, "1,048,576 bytes"),
        (b"{not json", 400, "detail"),
    ],
    ids=["syntax", "key", "field", "pool", "size", "json"],
)
def test_bad_input_is_explained_and_makes_nothing(server, body, status, detail):
    before = server.api("GET", "/jobs", limit=1)["total"]
    with pytest.raises(ApiError, match=detail) as refusal:
        server.api("POST", "/jobs", body)
    assert (refusal.value.status, server.api("GET", "/jobs", limit=1)["total"]) == (status, before)


def test_a_key_with_no_effect_warns(server):
    reply = server.api("POST", "/jobs", {"yaml": "run: 'true'\nresources: {region: us-east-1}"})
    assert "region" in reply["warnings"][0]


@pytest.mark.slow
@pytest.mark.both_databases
def test_large_files_reach_the_worker_together(server):
    """Together the assignments exceed Daphne's default limit on one message."""
    yaml = "run: |\n" + "  # padding, padding, padding, padding\n" * 20_000 + "  echo reached"
    reply = server.api("POST", "/jobs", {"yaml": yaml, "num_jobs": 3})
    assert [server.until(job_id)["status"] for job_id in reply["job_ids"]] == ["SUCCEEDED"] * 3


def test_a_file_saved_on_windows_runs(server, tmp_path):
    (tmp_path / "task.yaml").write_text(
        'run: |\r\n  if true; then\r\n    echo "$WHO"\r\n  fi\r\n', "utf-16", newline=""
    )
    (tmp_path / "vars.env").write_text("WHO=world\r\n", "utf-8-sig", newline="")
    assert (
        server.cli("jobs", "launch", "task.yaml", "--env-file", "vars.env", cwd=tmp_path, check=True).stdout
        == "world\n"
    )


@pytest.mark.parametrize("deployment", ["fresh"], indirect=True)
@pytest.mark.slow
@pytest.mark.both_databases
def test_up_runs_a_file_prints_a_link_and_says_what_stopping_leaves(deployment):
    deployment.up(EXAMPLES / "hello.yaml")
    eventually(lambda: "Ctrl-C stops" in deployment.output("up"))
    assert (deployment.home / "client.json").stat().st_mode & 0o777 == 0o600
    for home, complaint in [(deployment.home, "already running"), (deployment.folder / "other", "Cannot listen")]:
        second = deployment.cli("up", f"--port={deployment.port}", env={"SKYWEB_HOME": str(home)})
        assert (second.returncode, second.stderr.count("\n"), complaint in second.stderr) == (1, 1, True)
    assert deployment.kill("up", signal.SIGINT) == 0
    output = deployment.output("up")
    assert all(part in output for part in ("Hello, world!", "step 3 of 3", "/login/link/", "Running jobs carry on"))
    assert deployment.cli("jobs", "queue").stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("flag", "setting", "complaint"),
    [
        ("--gpus=L4:many", {}, "--gpus"),
        ("--no-worker", {"SKYWEB_STOP_GRACE": "soon"}, "SKYWEB_STOP_GRACE"),
        ("--no-worker", {"SKYWEB_DATABASE_URL": "mysql://localhost/jobs"}, "postgres://"),
    ],
)
def test_up_names_a_wrong_flag_or_setting(deployment, flag, setting, complaint):
    result = deployment.cli("up", "--port=0", flag, env=setting)
    assert (result.returncode, complaint in result.stderr, "Traceback" in result.stderr) == (1, True, False)


@pytest.mark.slow
def test_the_digits_example_trains_without_touching_the_servers_python(server):
    result = server.cli("jobs", "launch", "task.yaml", cwd=EXAMPLES / "digits", check=True)
    assert float(re.search(r"accuracy: (\S+)", result.stdout)[1]) > 0.95
    assert "No module named" in server.cli("manage", "shell", "-c", "import sklearn").stderr


@pytest.mark.slow
@pytest.mark.both_databases
def test_up_outlives_the_removal_of_its_own_worker(deployment):
    (worker,) = deployment.up().api("GET", "/pools/default")["workers"]
    deployment.api("DELETE", f"/pools/default/workers/{worker['name']}")
    eventually(lambda: "is not started again" in deployment.output("up"))
    assert deployment.api("GET", "/pools/default")["workers"] == []
    deployment.kill("up")
    assert deployment.up().until(deployment.launch("run: 'true'"))["status"] == "SUCCEEDED"


@pytest.mark.parametrize(("name", "output"), [("pipeline", "Training, attempt 2."), ("sweep", "pi is about 3.1")])
def test_the_small_examples_succeed(server, name, output):
    reply = server.api("POST", "/jobs", {"yaml": (EXAMPLES / f"{name}.yaml").read_text()})
    assert {server.until(job_id)["status"] for job_id in reply["job_ids"]} == {"SUCCEEDED"}
    assert (reply["warnings"], output in server.log(reply["job_ids"][-1])) == ([], True)


@pytest.mark.slow
@pytest.mark.both_databases
def test_jobs_prefetched_behind_a_long_member_run_elsewhere_once_each(server, scratch):
    """Rank 30 ends only when all the others have run, so whatever waits in its lane has to be handed back."""
    run = f"""echo $SKYPILOT_JOB_RANK >> {scratch}/ran
    [ $SKYPILOT_JOB_RANK != 30 ] || until [ $(wc -l < {scratch}/ran) -ge 120 ]; do sleep 0.2; done"""
    array = server.api("POST", "/jobs", {"yaml": json.dumps({"run": run}), "num_jobs": 120})["array"]
    assert server.api("POST", "/jobs/wait", {"job_ids": [array], "timeout": 60})["status_counts"] == {"SUCCEEDED": 120}
    assert sorted(map(int, (scratch / "ran").read_text().split())) == list(range(120))
    assert {job["recovery_count"] for job in server.api("GET", "/jobs", array=array, limit=120)["jobs"]} == {0}


@pytest.mark.slow
def test_jobs_and_logs_have_the_machines_time_zone(deployment):
    deployment.env["TZ"] = "Asia/Kolkata"
    deployment.up()
    job_id = deployment.launch("run: date +%Z\nresources: {cpus: 1}")
    deployment.until(job_id)
    assert deployment.log(job_id) == "IST\n"
    assert " IST Jobs run as" in deployment.output()
