"""Checks that a task file means the same after the stock client has rewritten it as when it is parsed directly."""

import json
import os
from dataclasses import asdict

from skyweb.skycompat import task_files
from skyweb.spec import Overrides, parse

# Runs the real command, including its upload, but prints the launch's body instead of sending it.
CAPTURE = """
import sys
from sky.server import common
send = common.make_authenticated_request
def capture(method, path, **options):
    if path in ("/validate", "/optimize"):  # So that a file which skyweb refuses is compared too.
        options["json"]["dag"] = "run: ls"
    if path in ("/jobs/launch", "/jobs/pool_apply"):
        print("\\n" + json.dumps(options["json"]["task"]))
        sys.exit()
    return send(method, path, **options)
common.make_authenticated_request = capture
from sky.utils import git  # Patched, because it would contact the repository's host.
git.GitRepo.get_repo_clone_info = lambda repo: git.GitCloneInfo(repo.repo_url)
git.GitRepo.get_ref_type = lambda repo: git.GitRefType.BRANCH
sky.cli.cli()
"""
# One file for each kind of rewriting that the client does.
DIFFERENCES = {
    "quantities and alternatives": """
resources:
  cpus: 4+
  memory: 16GB
  ports: [7999, 8000]
  labels: {team: vision}
  job_recovery: {max_restarts_on_errors: 2, recover_on_exit_codes: [7]}
  any_of:
    - {accelerators: 'L4:2', infra: aws/us-east-1, image_id: ami-0123, use_spot: true}
    - {accelerators: A100, image_id: 'docker:python:3.11', disk_size: 512}
    - {cloud: gcp, region: us-central1}
config: {skyweb: {time_limit: 4h}}
run: "echo 'one  ' \\\\\\n  two\\t\\u2028é \\n"
""",
    "variables and mounts": """
envs: {BUCKET: results, VERSION: '3.10', FLAG: true, EMPTY: ''}
secrets: {INLINE: a-long-value, 'secrets:global.SHARED': null}
workdir: code
file_mounts:
  ~/main.py: code/main.py
  /data: s3://public-data/part
  /out: {name: $BUCKET, store: s3, mode: MOUNT_CACHED}
  /filled: {name: filled, source: [code], store: gcs, mode: COPY, persistent: false}
volumes: {/cache: shared-cache}
run: ls
""",
    "a git workdir in a pipeline": """
name: line
---
workdir: {url: 'https://git.example/team/code.git', ref: main}
resources: {accelerators: ['L4:1', 'A100:1']}
run: ls
---
name: second
num_nodes: 2
api_server_access: false
run: ls
""",
    "a group": """
name: pair
execution: parallel
primary_tasks: [learner]
termination_delay: 30s
---
name: learner
run: ls
---
name: actor
run: ls
""",
    "a pool": """
pool: {min_workers: 0, max_workers: 3, queue_length_threshold: 2}
resources: {accelerators: {L4: 1, A100: 1}}
config: {skyweb: {health_check: nvidia-smi}}
setup: ls
""",
}


def differences(sky, path, envs=None, secrets=None):
    given = Overrides(envs=envs or {}, secrets=secrets or {})
    flags = [f"--env {name}={value}" for name, value in given.envs.items()]
    flags += [f"--secret {name}={value}" for name, value in given.secrets.items()]
    ours = parse(path.read_bytes(), "task.yaml", given)
    verb = "pool apply -p task" if ours.spec.pool else "launch"
    sent = sky.start(f"jobs {verb} -y {path} {' '.join(flags)}", code=CAPTURE).ended().out.splitlines()[-1]
    theirs = parse(task_files.restore(json.loads(sent), sky.server.token).yaml)
    return list(_unequal(_facts(ours, sky), _facts(theirs, sky)))


def _facts(parsed, sky):
    """Local paths are made absolute, ranges of ports are spelt out, and alternatives without an order are sorted."""
    spec = asdict(parsed.spec)

    def absolute(path):
        return os.path.normpath(sky.cwd / (str(sky.home) + path[1:] if path.startswith("~") else path))

    for task, written in zip(spec["tasks"], parsed.spec.tasks, strict=True):
        for choice in task["resources"]:
            ends = [[int(port) for port in ports.split("-")] for ports in choice["ports"]]
            choice["ports"] = sorted(port for pair in ends for port in range(pair[0], pair[-1] + 1))
        if not task["ordered"] or len(task["resources"]) == 1:
            task["resources"], task["ordered"] = sorted(task["resources"], key=repr), False
        task.update(_replaced(task, {path: absolute(path) for path in written.local_paths}))
    refusals = sorted({problem.message for problem in parsed.unsupported})
    return spec | {"secret_values": parsed.secret_values, "unsupported": refusals}


def _replaced(value, paths, key=""):
    if isinstance(value, dict):
        return {name: _replaced(one, paths, name) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(one, paths, key) for one in value]
    return paths.get(value, value) if key in ("workdir", "source", "sources") else value


def _unequal(ours, theirs, place=""):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from _unequal(ours.get(key, "(absent)"), theirs.get(key, "(absent)"), f"{place}.{key}")
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _unequal(*pair, f"{place}[{index}]")
    # The client invents a name for an unnamed job, whereas skyweb uses the file's name.
    elif ours != theirs and not (
        place.endswith("name") and str(ours).startswith("task") and str(theirs).startswith("sky-")
    ):
        yield f"{place}: {ours!r} from the file, {theirs!r} from the client"
