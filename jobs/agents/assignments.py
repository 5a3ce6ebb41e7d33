"""Builds each allocation's Assignment: its scripts, files and environment variables."""

import json
import logging
import math
import re
from collections.abc import Sequence

from cryptography.fernet import InvalidToken
from django.conf import settings
from django.utils.crypto import salted_hmac

from jobs.agents import queries
from jobs.models import Allocation, Job, RestoredRetry, Submission, Task
from jobs.outputs import selection
from jobs.storage import buckets, volumes
from pools.access import is_real_home_forbidden
from pools.models import PoolVersion, Worker
from pools.ports import parse_ports
from pools.providers.registry import class_of
from pools.secrets import are_withdrawn
from skyweb import shared_paths
from skyweb.protocol import Assignment, Bucket, Git, Mount
from skyweb.spec.containers import first_risky, image_of
from skyweb.spec.values import TaskSpec, split_infra
from users.access import Caller
from users.encryption import unseal
from users.models import User
from users.tokens.issue import job_token

logger = logging.getLogger(__name__)
FAILING_SCRIPT = "echo 'skyweb cannot start this: {}.' >&2; exit 1"


def assignments_for(allocations: Sequence[Allocation]) -> dict[int, Assignment]:
    """Returns assignments by allocation id. On an error, the allocation gets a script that prints it and fails."""
    if not allocations:
        return {}
    tasks = queries.tasks_with_related_rows([allocation.task_id for allocation in allocations])
    versions = queries.pool_versions_by_id([allocation.pool_version_id for allocation in allocations])
    # Only these allocations need their shapes, for `_is_run_by_admin`.
    closed = (one for one in allocations if one.worker and one.worker.exposes_server(versions.get(one.pool_version_id)))
    queries.attach_shapes([tasks[one.task_id] for one in closed if one.task_id in tasks])
    assignments = {}
    for allocation in allocations:
        allocation.task = tasks.get(allocation.task_id)  # Set on the row so that `ReceiptIssuer` can reuse it.
        assignment = Assignment(allocation.id, stop_grace=settings.STOP_GRACE, log_limit=settings.MAX_LOG_BYTES)
        try:
            _fill_assignment(assignment, allocation, allocation.task, versions.get(allocation.pool_version_id))
        except InvalidToken:
            assignment.setup = FAILING_SCRIPT.format(
                "its secrets cannot be decrypted; restore encryption.key in SKYWEB_HOME"
            )
        except (LookupError, ValueError):  # One damaged row must not block the assignments of all workers.
            logger.exception("Could not build the assignment for %s", allocation)
            assignment.setup = FAILING_SCRIPT.format("an internal error; see the log of the web server")
        assignments[allocation.id] = assignment
    return assignments


def paths_open_in(pools_paths: list[str]) -> list[str]:
    """Returns every path that is open in a pool that has these shared paths."""
    return shared_paths.merged(settings.SHARED_PATHS, pools_paths)


def _fill_assignment(
    assignment: Assignment, allocation: Allocation, task: Task | None, version: PoolVersion | None
) -> None:
    worker = allocation.worker
    assert worker
    if reason := _why_not_to_run(worker, task, version):
        assignment.setup = FAILING_SCRIPT.format(reason)
        return
    if task:
        assignment.owner = _identity_of(task.job.submission.owner)
        assignment.shared_paths = paths_open_in(task.pool.shared_paths)
    has_worker_to_itself = task is None or bool(allocation.attempt_id and task.pool.job_id)
    assignment.owns_machine = has_worker_to_itself and _is_disposable(worker.infra)
    if task is None:
        assert version
        assignment.shared_paths = paths_open_in(version.pool.shared_paths)
        _fill_pool_setup(assignment, allocation, version)
    elif allocation.callback_event:
        _fill_callback(assignment, allocation, task, task.job.submission)
    else:
        assignment.home = version.home if version else "private"
        _fill_node(assignment, allocation, task, task.job.submission)
        if version and version.prepares_home:
            _inherit_from_pool(assignment, version.spec.tasks[0])
    for bucket in assignment.buckets:
        bucket.own_identity = not worker.on_server or _is_run_by_admin(task, version)
        bucket.account_files = worker.on_server and bucket.own_identity
    pool_settings = version.spec.pool if version else None
    if first_risky(assignment.run_options) and not (pool_settings and pool_settings.any_run_options):
        assignment.run_options = []  # The pool's `any_run_options` was turned off while the job waited.
        assignment.setup = FAILING_SCRIPT.format("its pool no longer allows its config.docker.run_options")


def _why_not_to_run(worker: Worker, task: Task | None, version: PoolVersion | None) -> str:
    """Returns what has changed since the allocation was placed that forbids it, or "".

    Its worker may have been disconnected meanwhile, or its agent may have started again without a sandbox.
    """
    if task.job.submission.owner.removed_at if task else version and are_withdrawn(version):
        return "its owner has been deleted"
    if worker.exposes_server(version) and not _is_all_by_admins(task, version):
        return "its worker now takes only code from admins; see the page of the worker"
    if version and is_real_home_forbidden(worker, version):
        return "its pool has real_home, which an admin must apply"
    return ""


def _identity_of(user: User) -> str:
    """Returns a file name for the user. The id alone could be another person's on another server, or in a backup."""
    return f"{user.id}-{user.created_at:%Y%m%d%H%M%S%f}"


def _is_disposable(infra: str) -> bool:
    return bool(infra) and class_of(split_infra(infra)[0]).disposable


def _is_all_by_admins(task: Task | None, version: PoolVersion | None) -> bool:
    """Returns whether admins wrote both the task and the pool's setup, which prepared the programs that it runs."""
    has_setup = bool(version and version.prepares_home)
    return _is_run_by_admin(task, version) and (not has_setup or _is_run_by_admin(None, version))


def _is_run_by_admin(task: Task | None, version: PoolVersion | None) -> bool:
    """Returns whether the task or pool setup is an admin's, and so may use the server machine's cloud credentials.

    `by_admin` is false if the job was launched with a job token that other users could have read.
    """
    if task:
        return task.shape.request.by_admin and Caller(task.job.submission.owner).is_admin
    return version is not None and Caller(version.author).is_admin


def _inherit_from_pool(assignment: Assignment, pool: TaskSpec) -> None:
    """Gives a job the mounts, image and run options of its pool's file."""
    in_home = {mount.destination for mount in pool.local_mounts if mount.destination.startswith("~")}
    assignment.pool_mounts = not in_home.issuperset(pool.destinations)
    if (image := image_of(pool.resources[0])) and assignment.image in ("", image):
        assignment.image, assignment.pool_image = image, True
        assignment.run_options = [*pool.run_options, *assignment.run_options]


def _fill_node(assignment: Assignment, node: Allocation, task: Task, submission: Submission) -> None:
    job, spec = task.job, submission.spec.tasks[task.stage]
    _add_scripts(assignment, spec, submission.uploads, submission.sealed_secrets, task.stage)
    for sent, bucket in zip(assignment.buckets, spec.buckets, strict=True):
        if bucket.name:
            buckets.add_storage_details(sent, bucket, submission, task)
    assignment.volumes = volumes.mounts_for(spec, submission.workspace_id, node.id)
    assignment.save_interval, assignment.restore_output = settings.OUTPUT_INTERVAL, selection.inherits(task)
    assignment.in_gang = spec.num_nodes > 1
    assignment.no_cache = spec.no_cache or bool(task.outdated_attempt)
    # The hash keeps other servers' jobs, and a worker's other users, from taking the name.
    node_name = f"{job.lineage} {node.rank} {task.stage * (submission.spec.kind == 'group')}"
    assignment.lineage = salted_hmac("lineage", node_name, algorithm="sha256").hexdigest()[:12]
    assignment.gpus, assignment.image = node.gpus, image_of(spec.resources[node.alternative])
    if declared := spec.resources[node.alternative].ports:
        assignment.ports = list(map(list, parse_ports(declared)))
        assignment.may_move_ports = task.shape.request.parts[0].alternatives[node.alternative].may_move_ports
        assignment.ports_taken = assignment.may_move_ports and not node.ports
    or_more = spec.resources[node.alternative].memory_or_more
    # In a job pool, `memory: N+` gets all of the machine's memory.
    if not (node.whole_worker or (or_more and task.pool.job_id)):
        assignment.memory_request, assignment.memory = node.memory, None if or_more else node.memory or None
    # The one CPU that is counted for a job that names none must not leave it a single thread.
    if spec.resources[node.alternative].cpus and not (node.whole_worker or task.pool.job_id):
        assignment.cpus = node.cpus
    assignment.time_limit = spec.time_limit and max(spec.time_limit - task.ran_for, 0.001)
    assignment.env = _job_variables(job, task, submission) | {
        "SKYPILOT_MANAGED_JOB_ID": str(job.id),
        "SKYPILOT_JOB_RANK": str(job.rank),
        "SKYPILOT_NUM_JOBS": str(submission.num_jobs),
        "SKYPILOT_NUM_NODES": str(spec.num_nodes),
        "SKYPILOT_USER": submission.owner.username,
        "SKYPILOT_CLUSTER_INFO": _cluster_info(f"{task.pool.name}-{job.id}", task.pool.name),
        "SKYWEB_ATTEMPT": str(task.attempt_count),
    }
    if node.master_port:
        assignment.env = _torch_variables(spec, assignment.env, node.master_port) | assignment.env
    if submission.spec.kind == "group":
        assignment.env |= {"SKYPILOT_JOBGROUP_NAME": submission.spec.name, "SKYPILOT_ROOT_JOB_ID": str(job.id)}
        assignment.group = "" if spec.host_names is False else submission.spec.name
        for name, addresses in node.peers.items():
            assignment.env[f"SKYWEB_ADDRESSES_{re.sub('[^A-Z0-9]', '_', name.upper())}"] = "\n".join(addresses)
    if spec.api_server_access:
        assignment.api_access = True
        token = job_token(job.id, job.submitted_at)
        assignment.secrets = {"SKYPILOT_SERVICE_ACCOUNT_TOKEN": token, "SKYWEB_TOKEN": token} | assignment.secrets
    accelerator = spec.resources[node.alternative].accelerator
    node_variables = {
        "NODE_RANK": str(node.rank),
        "NODE_IPS": "\n".join(node.peers.get(spec.name, [node.address])),
        "NUM_GPUS_PER_NODE": str(math.ceil(accelerator.count) if accelerator else len(node.gpus)),
    }
    assignment.setup_env = {f"SKYPILOT_SETUP_{name}": value for name, value in node_variables.items()}
    assignment.run_env = {f"SKYPILOT_{name}": value for name, value in node_variables.items()}
    assignment.run_env["SKYPILOT_INTERNAL_JOB_ID"] = str(node.id)


def _torch_variables(spec: TaskSpec, own: dict[str, str], given: int) -> dict[str, str]:
    """torch.distributed reads MASTER_PORT, and torchrun takes each flag's default from PET_ and the flag's name."""
    port = own.get("MASTER_PORT") or own.get("PET_MASTER_PORT") or str(given)
    variables = {"MASTER_PORT": port, "PET_MASTER_PORT": port}
    # The c10d backend ignores the master port, and defaults to localhost:29400. Other scripts must not get an endpoint,
    # since it would override their --master-addr and --master-port.
    if "c10d" in spec.run and spec.num_nodes == 1 and not re.search("--master.(addr|port)", spec.run):
        variables["PET_RDZV_ENDPOINT"] = f"localhost:{port}"
    return variables


def _fill_callback(assignment: Assignment, callback: Allocation, task: Task, submission: Submission) -> None:
    spec = submission.spec.tasks[task.stage]
    assignment.run, assignment.time_limit = spec.event_callback, settings.CALLBACK_TIME_LIMIT
    assignment.stop_grace = min(settings.STOP_GRACE, 5)
    assignment.env = _job_variables(task.job, task, submission) | {
        "JOB_ID": str(task.job.id),
        "TASK_ID": str(task.stage),
        "TASK_NAME": spec.name,
        "CLUSTER_NAME": f"{task.pool.name}-{task.job.id}",
        "EVENT_TYPE": "Spot",
        "JOB_STATUS": callback.callback_event,
    }


def _fill_pool_setup(assignment: Assignment, setup: Allocation, version: PoolVersion) -> None:
    spec = version.spec.tasks[0]
    _add_scripts(assignment, spec, version.uploads, version.sealed_secrets, 0)
    assignment.home, assignment.prepares_home, assignment.gpus, assignment.run = version.home, True, setup.gpus, ""
    assignment.image = image_of(spec.resources[0])
    assignment.volumes = volumes.mounts_for(spec, version.pool.workspace_id, setup.id)
    worker = setup.worker
    assert worker
    assignment.env = spec.envs | {
        "SKYPILOT_SERVE_REPLICA_ID": str(worker.number),
        "SKYPILOT_USER": version.author.username,
        "SKYPILOT_CLUSTER_INFO": _cluster_info(worker.name, version.pool.name),
    }
    assignment.setup_env = {
        "SKYPILOT_SETUP_NODE_RANK": "0",
        "SKYPILOT_SETUP_NODE_IPS": worker.address,
        "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": str(_gpus_for_setup(spec, worker, len(setup.gpus))),
    }


def _gpus_for_setup(spec: TaskSpec, worker: Worker, present: int) -> int:
    """Returns how many GPUs the pool's file asks for. If that does not describe the worker, it is all that it has."""
    counts = {math.ceil(one.accelerator.count) if one.accelerator else 0 for one in spec.resources}
    return max((count for count in counts if 0 < count <= present and worker.infra), default=present)


def _cluster_info(name: str, pool_name: str) -> str:
    return json.dumps({"cluster_name": name, "cloud": "skyweb", "region": pool_name, "zone": None})


def _add_scripts(assignment: Assignment, spec: TaskSpec, uploads: dict[str, str], sealed: str, stage: int) -> None:
    assignment.setup, assignment.run = spec.setup, spec.run
    assignment.mounts = [Mount(uploads[spec.workdir], "~/sky_workdir")] if spec.workdir else []
    assignment.mounts += [Mount(uploads[mount.source], mount.destination) for mount in spec.local_mounts]
    assignment.git = Git(spec.git.url, spec.git.ref, spec.git.commit) if spec.git else None
    assignment.buckets = [Bucket(one.url, one.destination, one.mode, one.read_only, one.cache) for one in spec.buckets]
    assignment.secret_files, assignment.run_options = spec.secret_files, list(spec.run_options)
    assignment.secrets = unseal(sealed)[stage] if sealed else {}


def _job_variables(job: Job, task: Task, submission: Submission) -> dict[str, str]:
    spec, task_ids = submission.spec, task_ids_of(job)
    ids = {"SKYPILOT_TASK_ID": task_ids[task.stage], "SKYPILOT_TASK_IDS": "\n".join(task_ids)}
    return spec.tasks[task.stage].envs | submission.sweep_values(job.rank) | ids


def task_ids_of(job: Job) -> list[str]:
    """A retry that continues a job has that job's ids, because users name their checkpoints after them."""
    first, task_names = job, [task.name for task in job.submission.spec.tasks]
    if job.origin_id:
        if tasks := list(Task.objects.filter(job=job.origin_id).select_related("job").order_by("stage")):
            first, task_names = tasks[0].job, [task.name for task in tasks]
        # After a restore, the origin can be missing.
        elif restored := RestoredRetry.objects.filter(job__origin=job.origin_id).exclude(task_ids=[]).first():
            return restored.task_ids
    names = [first.name] if len(task_names) == 1 else [f"{first.name}_{name}" for name in task_names]
    stamp = f"{first.submitted_at:%Y-%m-%d-%H-%M-%S-%f}"
    return [f"sky-managed-{stamp}_{name}_{first.id}-{stage}" for stage, name in enumerate(names)]
