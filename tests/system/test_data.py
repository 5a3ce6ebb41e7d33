"""Images, buckets, repositories and host names, from the task file to real workers."""

import base64
import http.server
import json
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support.harness import ApiError, Deployment, eventually
from tests.support.ports import free_port
from tests.support.stores import IMAGE

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]
EXAMPLE = Path(__file__).parents[2] / "examples/checkpoints"


@pytest.fixture(scope="module")
def cluster(podman):
    with Deployment(WORKER_LOST_AFTER=6) as made:
        made.env |= podman.env
        made.up("--no-worker")
        for name in ("worker-a", "worker-b"):
            made.agent(name)
        yield made


@pytest.fixture
def repository(scratch):
    """A private repository, served by git's own CGI program to whoever has the token `open-sesame`."""

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=scratch, text=True).strip()

    def commit(text):
        (scratch / "version").write_text(text)
        git("add", "version")
        git("commit", "-qm", text)
        return git("rev-parse", "HEAD")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != f"Basic {base64.b64encode(b'x-access-token:open-sesame').decode()}":
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n")
                return
            path, _, query = self.path.partition("?")
            cgi = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command, "GIT_HTTP_EXPORT_ALL": "1"}
            cgi |= {"GIT_PROJECT_ROOT": str(scratch), "CONTENT_TYPE": self.headers.get("Content-Type", "")}
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | cgi)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

        do_POST = do_GET

    git("init", "-qb", "main")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/.git", commit
        server.shutdown()


def test_every_node_attempt_and_retry_runs_the_commit_that_was_fetched_first(cluster, repository, scratch):
    url, commit = repository
    first = commit("first")
    yaml = f"""
        num_nodes: 2
        resources: {{job_recovery: {{max_restarts_on_errors: 1}}}}
        workdir: {{url: '{url}', ref: main}}
        run: cat version; until [ -e {scratch}/moved ]; do sleep 0.05; done; [ $SKYWEB_ATTEMPT = 2 ]
    """
    job = cluster.launch(yaml, secrets={"GIT_TOKEN": "open-sesame"})
    cluster.until(job, "RUNNING")
    commit("second")
    (scratch / "moved").touch()
    assert cluster.until(job, "SUCCEEDED")["git_commit"] == first
    assert [cluster.log(job, attempt=2, node=node) for node in (0, 1)] == ["first", "first"]
    [again] = json.loads(cluster.cli("jobs", "retry", job, "-d", "-o", "json", check=True).stdout)["job_ids"]
    cluster.until(again, "SUCCEEDED")
    assert cluster.log(again, attempt=2, node=0) == "first"


def test_a_short_commit_is_found_and_a_bad_ref_or_token_fails_the_job_with_the_cause(cluster, repository):
    url, commit = repository
    first, _ = commit("first"), commit("second")
    tries = [(first[:8], "open-sesame"), ("absent", "open-sesame"), ("main", "guess")]
    yaml = "{{workdir: {{url: '{}', ref: '{}'}}, run: cat version}}"
    short, *bad = (cluster.launch(yaml.format(url, ref), secrets={"GIT_TOKEN": token}) for ref, token in tries)
    assert (cluster.until(short, "SUCCEEDED")["git_commit"], cluster.log(short)) == (first, "first")
    for job, cause in zip(bad, ("couldn't find remote ref absent", "Authentication failed"), strict=True):
        assert cause in cluster.until(job)["failure_reason"]


def test_members_of_a_group_reach_each_other_by_name(cluster):
    port = free_port()
    job = cluster.launch(
        "{name: pair, execution: parallel, primary_tasks: [client]}\n"
        f"---\n{{name: server, run: 'python3 -m http.server {port} --bind 127.0.0.1'}}\n"
        f"---\nname: client\nrun: until true </dev/tcp/server-0.$SKYPILOT_JOBGROUP_NAME/{port}; do sleep 0.1; done"
    )
    cluster.until(job, "SUCCEEDED")


def test_run_options_that_hand_over_the_host_need_the_pools_permission(cluster):
    yaml = "{{resources: {{image_id: 'docker:{}'}}, config: {{docker: {{run_options: ['{}']}}}}, run: 'echo $UID $X'}}"
    with pytest.raises(ApiError, match="--user could give"):
        cluster.launch(yaml.format(IMAGE, "--user=0"))
    harmless = cluster.launch(yaml.format(IMAGE, "-e X=set --shm-size 1g"))
    cluster.until(harmless, "SUCCEEDED")
    assert cluster.log(harmless) == "65534 set\n"


def test_a_pools_file_gives_its_jobs_an_image_a_bucket_and_run_options(cluster, s3):
    cluster.cli("pool", "create", "lab", check=True)
    bucket = s3.bucket(set="data")
    pool = {
        "pool": {"workers": 1},
        "resources": {"image_id": f"docker:{IMAGE}"},
        "file_mounts": {"/sets": {"source": f"s3://{bucket}", "mode": "MOUNT_CACHED"}},
        "secrets": s3.variables,
        "setup": "echo made >/tmp/made",
        "config": {"skyweb": {"any_run_options": True}},
    }
    cluster.api("PUT", "/pools/lab", {"yaml": json.dumps(pool)})
    cluster.agent("lab-worker", pool="lab")
    yaml = "{config: {docker: {run_options: --user=0}}, run: echo $UID; cat /tmp/made /sets/set | tee /sets/new}"
    cluster.until(job := cluster.launch(yaml, pool="lab"), "SUCCEEDED")
    assert cluster.log(job) == "0\nmade\ndata"
    assert s3.read(f"{bucket}/new") == "made\ndata"


def test_training_in_a_container_resumes_from_its_bucket_on_another_worker(cluster, s3):
    bucket = s3.bucket(first="SeaweedFS takes seconds over the first write to a bucket.")
    flags = [f"--image-id=docker:{IMAGE}", f"--env=BUCKET={bucket}", "--env=STEPS=9999", "--env=STEP_SECONDS=0.5"]
    flags += [f"--secret={name}={value}" for name, value in s3.variables.items()]
    launched = cluster.cli(
        "jobs", "launch", "bucket.yaml", "-d", "--pool=default", "-o", "json", *flags, cwd=EXAMPLE, check=True
    )
    [job] = json.loads(launched.stdout)["job_ids"]

    def saved_step():
        saved = s3.rclone("cat", f":s3:{bucket}", "--include=checkpoint.json").stdout
        return json.loads(saved)["step"] if saved else 0

    cluster.until(job, "RUNNING")
    saved = eventually(lambda: (step := saved_step()) >= 3 and step)
    [lost] = [name for name in ("worker-a", "worker-b") if job in cluster.worker(name)["used_by"]]
    cluster.lose_machine(lost)
    eventually(lambda: cluster.job(job)["recovery_count"])
    resumed = int(eventually(lambda: re.search(r"Resuming from step (\d+)", cluster.log(job, attempt=2)))[1])
    assert resumed >= saved
    eventually(lambda: saved_step() > resumed)
    cluster.api("POST", "/jobs/cancel", {"job_ids": [job]})
    cluster.until(job, "CANCELLED")
    assert re.search(r"^step (\d+)", cluster.log(job, attempt=2), re.MULTILINE)[1] == str(resumed + 1)
