"""Reads one YAML document of a file into a `TaskSpec`, and also into a `PoolSpec` if it describes a pool."""

import re
from dataclasses import dataclass, replace

from skyweb.spec import keys
from skyweb.spec.containers import first_risky, image_of, read_run_options
from skyweb.spec.mounts import WORKDIR, read_git, read_mounts, read_secret_files, read_workdir
from skyweb.spec.overrides import Flags
from skyweb.spec.problems import Problems
from skyweb.spec.redaction import Redactor
from skyweb.spec.resources import ResourceSection, read_resources
from skyweb.spec.values import PoolSpec, Recovery, TaskSpec
from skyweb.spec.variables import read_variables
from skyweb.spec.volumes import read_volumes
from skyweb.spec.yaml_tree import Node

AUTOSCALING = ("queue_length_threshold", "upscale_delay_seconds", "downscale_delay_seconds")


@dataclass(frozen=True)
class Document:
    """One task's validated keys, with the overrides applied. `skyweb` is the section `config.skyweb`."""

    task: Node
    config: Node
    skyweb: Node
    resources: ResourceSection

    @property
    def is_pool(self) -> bool:
        return self.task.get("pool") is not None


def read_document(written: Node, flags: Flags, problems: Problems) -> Document:
    # The `sky` client sends a pool as `service: {pool: ...}`.
    if written["service"]["pool"].entries and "pool" not in written:
        written = written.updated({"pool": written["service"]["pool"]}, without=("service",))
    task = keys.TASK.check(written, problems).updated(flags.task)
    resources = read_resources(task["resources"], flags, problems)
    config = resources.choices[0]["_cluster_config_overrides"].updated(task["config"].entries)
    problems.check_keys_support("task", task)
    problems.check_keys_support("config", config)
    skyweb = config["skyweb"].updated(flags.skyweb)
    is_pool = written.get("pool") is not None
    misplaced = tuple(key for key in (keys.SKYWEB_JOB if is_pool else keys.SKYWEB_POOL) if key != "notify")
    for key in misplaced:
        if skyweb.get(key) is not None:
            where = "on a pool" if is_pool else "outside a pool's file"
            advice = "; `setup_time_limit` limits its setup" if key == "time_limit" else ""
            problems.warn(skyweb[key], f"has no effect {where}{advice}")
    return Document(task, config, skyweb.updated({}, without=misplaced), resources)


def read_task(
    document: Document, name: str, flags: Flags, sweep: dict[str, Node], redactor: Redactor, problems: Problems
) -> tuple[TaskSpec, dict[str, str]]:
    """Returns the task and, separately, the values of its secrets, which a `TaskSpec` never holds."""
    task, skyweb, resources = document.task, document.skyweb, document.resources
    variables = read_variables(task, flags, sweep, redactor, problems)
    workdir = read_workdir(task["workdir"], variables, problems)
    for node in (task["setup"], task["run"], task["event_callback"], skyweb["health_check"]):
        if node.value and redactor.contains_secret(node):
            problems.warn(node, "holds the value of a secret, and scripts are stored readable; use its $VARIABLE")
        if re.search(r"\\[ \t]+\n", node.text):
            problems.warn(
                node, "a line ends in a backslash and a space, so bash does not continue it; remove the space"
            )
    paths = [replace(node, value=f"{key} {node.plain()}") for key, node in task["file_mounts"].entries.items()]
    for node in (task["workdir"], *paths, *(choice["labels"] for choice in resources.choices)):
        if node.value and redactor.contains_secret(node):
            problems.warn(node, "holds the value of a secret, and is stored readable; take the value out")
    git = read_git(task["workdir"], variables, problems)
    local_mounts, buckets = read_mounts(task["file_mounts"], bool(workdir or git), variables, problems)
    if document.is_pool and any(bucket.sources or not bucket.persistent for bucket in buckets):
        problems.error(task["file_mounts"], "a pool only uses buckets; fill or delete storage from a job")
    options = document.config["docker"]["run_options"]
    run_options = read_run_options(options, any(map(image_of, resources.alternatives)), problems)
    if document.is_pool and (risky := first_risky(run_options)) and not skyweb.get("any_run_options"):
        problems.error(
            options, f"{risky} could hand over the host; an admin allows it with config.skyweb.any_run_options"
        )
    spec = TaskSpec(
        name=name,
        setup=task.get("setup", ""),
        run="" if document.is_pool else task.get("run", ""),
        num_nodes=task.get("num_nodes", 1),
        resources=resources.alternatives,
        ordered=resources.ordered,
        recovery=replace(
            resources.recovery,
            max_lost_workers=skyweb.get("max_lost_workers", Recovery.max_lost_workers),
            max_evictions=skyweb.get("max_evictions"),
            exclusive=skyweb.get("exclusive", False),
        ),
        labels=resources.labels,
        envs=variables.envs,
        secrets=variables.secrets,
        workdir=workdir,
        git=git,
        local_mounts=local_mounts,
        buckets=buckets,
        secret_files=read_secret_files(variables, problems),
        run_options=run_options,
        time_limit=skyweb.get("time_limit"),
        preemptible=skyweb.get("preemptible", False),
        no_cache=skyweb.get("no_cache", False),
        event_callback="" if document.is_pool else task.get("event_callback", ""),
        api_server_access=task.get("api_server_access", True),
        provider_config={
            key: document.config[key].plain() for key in ("kubernetes", "slurm") if document.config.get(key)
        },
    )
    if task["volumes"].entries:
        taken = [*spec.destinations, WORKDIR]
        spec = replace(spec, volumes=read_volumes(task["volumes"], taken, variables, problems))
    return spec, variables.secret_values


def read_pool(document: Document, flags: Flags, problems: Problems) -> PoolSpec:
    _check_pool_task(document, flags, problems)
    pool, skyweb = document.task["pool"], document.skyweb
    if not pool["workers"].text and not pool["max_workers"].text:
        problems.error(pool, "needs `workers` for a fixed size, or `max_workers` to grow and shrink")
    elif not pool["max_workers"].text:
        for key in ("min_workers", *AUTOSCALING):
            if pool.get(key) is not None:
                add_problem = problems.warn if key.endswith("seconds") else problems.error
                add_problem(pool[key], "applies only to a pool that grows and shrinks; set `max_workers`")
    min_key = "workers" if pool.get("min_workers") is None else "min_workers"
    min_workers = pool.get(min_key, 1)
    max_workers = pool.get("max_workers", min_workers)
    if min_workers > max_workers:
        problems.error(pool[min_key], f"is above max_workers ({max_workers}); lower it")
    return PoolSpec(
        min_workers=min_workers,
        max_workers=max_workers,
        **{key: pool.get(key) for key in AUTOSCALING},
        **{key: skyweb.get(key, getattr(PoolSpec, key)) for key in keys.SKYWEB_POOL},
    )


def _check_pool_task(document: Document, flags: Flags, problems: Problems) -> None:
    task, resources = document.task, document.resources
    for node in (task["run"], task["event_callback"], resources.choices[0]["priority"]):
        if node.value:
            problems.warn(node, "has no effect in a pool's file; put it in the jobs that you send to the pool")
    refused = [choice[key] for choice in resources.choices for key in ("ports", "job_recovery")]
    for node in (task["service"], *refused, *flags.recovery.values()):
        if node.value:
            problems.error(node, "is not allowed in a pool's file; remove it")
    if resources.ordered:
        problems.error(task["resources"], "a pool has no order of preference; use any_of, or a set such as {L4, A100}")
    if len({bool(each.use_spot) for each in resources.alternatives}) > 1:
        problems.error(task["resources"], "set use_spot once; config.skyweb.on_demand_base adds on-demand workers")
    for key in ("on_demand_base", "on_demand_fallback"):
        node = flags.skyweb.get(key) or task["config"]["skyweb"][key]
        if node.value and not resources.alternatives[0].use_spot:
            problems.warn(node, "has no effect without `use_spot: true`")
