"""The task file's schema: every key, with the validator for its value."""

from copy import deepcopy
from typing import Any

from skyweb.spec import limits, quantities, validators
from skyweb.spec.problems import Problems, quote
from skyweb.spec.text import VARIABLE_NAME
from skyweb.spec.validators import (
    ANYTHING,
    Validator,
    choice,
    either,
    integer,
    mapping,
    optional,
    scalar,
    sequence,
    table,
    text,
)
from skyweb.spec.yaml_tree import Node


def json_schema() -> dict[str, Any]:
    """The JSON Schema of one YAML document, for editors. It omits rules that span several keys, which `parse` has."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "skyweb task file",
        "if": {"type": "object", "required": ["execution"]},
        "then": deepcopy(HEADER.schema),
        "else": deepcopy(optional(TASK).schema),
    }


def _read_variable(node: Node, problems: Problems) -> str:
    value = node.text if node.is_number else str(node.plain())
    if value != node.text:
        change = f"{quote(node.text)} as {quote(value)}"
        problems.warn(node, f"YAML reads {change}, and the job gets that; put it in quotes to keep it as written")
    return value


def _read_secret(node: Node, problems: Problems) -> str:
    if isinstance(node.value, dict | list):
        raise quantities.invalid("must be text; put the value in quotes")
    value = node.text if node.is_number else str(node.value)
    if value != node.text:
        problems.warn(node, "YAML reads this as a boolean and respells it; put it in quotes")
    return value


def _read_label(node: Node, problems: Problems) -> Any:
    return node.text if node.is_number else SHORT.read(node, problems)


TEXT, BOOLEAN, COUNT = text(), validators.BOOLEAN, integer(0)
SHORT = text(max_length=limits.MAX_LABEL_LENGTH)
PATH = text(r"[^\n]+", "must be a path, on one line", limits.MAX_PATH_LENGTH)
SETTINGS = mapping(TEXT, ANYTHING)
NAME = text(
    r"[A-Za-z0-9]+(?:[._-]{1,2}[A-Za-z0-9]+)*",
    "{} is not a name; use letters and digits, joined by one or two of . _ -",
    limits.MAX_NAME_LENGTH,
)
DURATION = scalar(quantities.parse_duration, quantities.DURATION)
DELAY = scalar(quantities.parse_duration, quantities.DURATION, allow_zero=True)
SIZE = scalar(str)
GIGABYTES = mapping(TEXT, scalar(quantities.parse_number, quantities.NUMBER, allow_zero=True), 1)

# Errors about a variable's name do not quote it, because it is often a mistyped NAME=value whose value is a secret.
_NAME_RULE = "a variable's name has letters, digits and _, and no digit first"
_STORED = rf"(?:(?:personal|workspace|global)\.)?{VARIABLE_NAME}"
VARIABLE = text(VARIABLE_NAME, f"{_NAME_RULE}; write `NAME: value`", limits.MAX_LABEL_LENGTH)
STORED = text(_STORED, _NAME_RULE, limits.MAX_LABEL_LENGTH)
REFERENCE = text(f"secrets:{_STORED}", "a list names stored secrets: write secrets:NAME", limits.MAX_LABEL_LENGTH)
SECRET_KEY = text(f"{VARIABLE_NAME}|secrets:{_STORED}", f"{_NAME_RULE}; write `NAME: value`", limits.MAX_LABEL_LENGTH)
SCALAR = {"type": ["string", "number", "boolean"]}
LABEL = Validator(_read_label, SHORT.schema | {"type": ["string", "number"]})
LABELS = mapping(text(".+", "a label needs a name", limits.MAX_LABEL_LENGTH), LABEL, limits.MAX_LABELS)

SWEEP = either(scalar(quantities.parse_sweep), sequence(Validator(scalar(str).read, SCALAR), 1))
SKYWEB_JOB = {
    "time_limit": DURATION,
    "exclusive": BOOLEAN,
    "preemptible": BOOLEAN,
    "no_cache": BOOLEAN,
    "max_lost_workers": integer(1),
    "max_evictions": COUNT,
    "sweep": mapping(VARIABLE, SWEEP),
    "max_parallel": integer(1),
    "max_failures": integer(1),
    "idle_gpu_below": integer(1, 100),
    "idle_gpu_after": DURATION,
    "idle_gpu_action": choice("flag", "stop", "ignore"),
    "notify": validators.comma_list(
        text(r"[A-Za-z][\w-]{0,62}", "write a destination's name, from `skyweb destinations`"), 10
    ),
    "notify_on": validators.comma_list(choice("failure", "success", "recovery", "idle"), 10),
}
SKYWEB_POOL = {
    "health_check": TEXT,
    "health_interval": DURATION,
    "setup_time_limit": DURATION,
    "real_home": BOOLEAN,
    "on_demand_base": integer(0),
    "on_demand_fallback": BOOLEAN,
    "any_run_options": BOOLEAN,
    "shared_paths": validators.SHARED_PATHS,
}
HOOK = table({"run": TEXT, "events": sequence(choice("stop", "preemption", "down")), "timeout": integer(1)})
CONFIG = table(
    {
        "skyweb": table(SKYWEB_JOB | SKYWEB_POOL),
        "active_workspace": SHORT,
        "hooks": sequence(HOOK, max_items=32),
        "docker": table({"run_options": either(TEXT, sequence(TEXT))}),
        "nvidia_gpus": table({"disable_ecc": BOOLEAN}),
        **dict.fromkeys(["ssh", "kubernetes", "slurm", "gcp", "azure", "vast"], SETTINGS),
    },
    dict.fromkeys(SKYWEB_JOB | SKYWEB_POOL, "put it under config.skyweb"),
)

STRATEGY = choice("EAGER_NEXT_REGION", "FAILOVER", "none")
EXIT_CODE = integer(0, 255)
RECOVERY = {
    "strategy": STRATEGY,
    "max_restarts_on_errors": COUNT,
    "recover_on_exit_codes": either(EXIT_CODE, sequence(EXIT_CODE)),
}
ACCELERATOR = scalar(quantities.parse_accelerator)
ACCELERATORS = either(
    ACCELERATOR,
    sequence(ACCELERATOR, 1, limits.MAX_ALTERNATIVES),
    mapping(ACCELERATOR, optional(scalar(str, quantities.NUMBER)), limits.MAX_ALTERNATIVES),
)
PORTS = scalar(quantities.parse_ports, "[0-9, -]+")
PLACE = text(r"\S+", "{} is not a region or zone", limits.MAX_LABEL_LENGTH)
AUTOSTOP = {"idle_minutes": COUNT, "down": BOOLEAN, "wait_for": TEXT, "hook": TEXT, "hook_timeout": COUNT}
ALTERNATIVE = {
    "cpus": scalar(quantities.parse_cpus, quantities.CPUS),
    "memory": scalar(quantities.parse_memory, quantities.MEMORY),
    "accelerators": ACCELERATORS,
    "gpus": ACCELERATORS,
    "infra": scalar(quantities.parse_infra),
    "cloud": scalar(quantities.parse_infra),
    "region": PLACE,
    "zone": PLACE,
    "image_id": either(PATH, mapping(ANYTHING, PATH)),
    "labels": LABELS,
    "priority": integer(-limits.MAX_PRIORITY, limits.MAX_PRIORITY),
    "job_recovery": either(STRATEGY, table(RECOVERY)),
    "use_spot": BOOLEAN,
    "ports": either(PORTS, sequence(PORTS)),
    "disk_size": scalar(quantities.parse_disk, quantities.DISK),
    "disk_tier": choice("low", "medium", "high", "ultra", "best", "none"),
    "network_tier": choice("standard", "best"),
    **dict.fromkeys(["instance_type", "local_disk", "priority_class"], SHORT),
    "max_hourly_cost": scalar(quantities.parse_number, quantities.NUMBER),
    "autostop": either(Validator(scalar(quantities.parse_autostop, allow_zero=True).read, SCALAR), table(AUTOSTOP)),
    "accelerator_args": table(
        {"runtime_version": TEXT, "tpu_name": TEXT, "tpu_vm": BOOLEAN, "gcp_queued_resource": BOOLEAN}
    ),
    "volumes": sequence(SETTINGS),
    "ephemeral_storage": SIZE,
    "_cluster_config_overrides": CONFIG,  # The `sky` client moves the task's `config` here.
}
_RESOURCE_HINTS = {
    "spot_recovery": "it is now called `job_recovery`",
    "gpu": "did you mean `accelerators`?",
    "ram": "did you mean `memory`?",
    "image": "did you mean `image_id`?",
    "num_nodes": "move it out of `resources`",
    **dict.fromkeys(RECOVERY, "put it under `job_recovery`"),
    **dict.fromkeys(SKYWEB_JOB, "put it under config.skyweb"),
}
ALTERNATIVES = sequence(table(ALTERNATIVE, _RESOURCE_HINTS), 1, limits.MAX_ALTERNATIVES)
RESOURCES = ALTERNATIVE | {"any_of": ALTERNATIVES, "ordered": ALTERNATIVES}

_STORES = ["s3", "gcs", "azure", "r2", "ibm", "oci", "nebius", "coreweave", "vastdata", "hf", "volume"]
_CACHE = ["transfers", "buffer_size", "vfs_cache_max_size", "vfs_cache_max_age", "vfs_read_ahead"]
_CACHE += ["vfs_read_chunk_size", "vfs_read_chunk_streams", "vfs_write_back"]
# The keys of a storage mapping in `file_mounts`. The values of `store`, `mode` and `type` may hold a $VARIABLE, so
# mounts.py applies those three validators only after substituting variables.
STORAGE = {
    "source": either(PATH, sequence(PATH)),
    "name": TEXT,
    "store": choice(*_STORES),
    "mode": choice("MOUNT", "COPY", "MOUNT_CACHED"),
    "persistent": BOOLEAN,
    "type": choice("MODEL_CHECKPOINT_RO", "MODEL_CHECKPOINT_RW", "DATASET_RO", "DATASET_RW"),
    "config": table(
        {
            "mount": table({"read_only": BOOLEAN, "hf_mount_args": either(TEXT, sequence(TEXT))}),
            "mount_cached": table({"read_only": BOOLEAN} | dict.fromkeys(_CACHE, scalar(str, allow_zero=True))),
        }
    ),
    "_is_sky_managed": BOOLEAN,
    "_bucket_sub_path": TEXT,
    "_force_delete": BOOLEAN,
}
STORAGE_CHOICES = ("store", "mode", "type")
VOLUME = table(
    {"size": SIZE, "labels": LABELS, "config": SETTINGS}
    | dict.fromkeys(["name", "sub_path", "type", "host_path"], TEXT)
)

WORKERS = integer(0, limits.MAX_WORKERS)
_POOL_TABLE = table(
    {
        "workers": WORKERS,
        "min_workers": WORKERS,
        "max_workers": integer(1, limits.MAX_WORKERS),
        "queue_length_threshold": integer(1),
        "upscale_delay_seconds": DELAY,
        "downscale_delay_seconds": DELAY,
    },
    dict.fromkeys(SKYWEB_POOL, "put it under config.skyweb"),
)


def _read_pool(node: Node, problems: Problems) -> Any:
    if isinstance(node.value, str):
        raise quantities.invalid("this key sizes a pool, as in `workers: 2`; to run on a pool, pass --pool NAME")
    return _POOL_TABLE.read(node, problems)


TASK_KEYS = {
    "name": NAME,
    "setup": TEXT,
    "run": TEXT,
    "num_nodes": integer(1, limits.MAX_NODES),
    "resources": table(RESOURCES, _RESOURCE_HINTS),
    "envs": mapping(VARIABLE, optional(Validator(_read_variable, {}))),
    "secrets": either(mapping(SECRET_KEY, optional(Validator(_read_secret, SCALAR))), sequence(REFERENCE)),
    "managed_secrets": sequence(either(STORED, mapping(STORED, optional(table({"mount_path": PATH}))))),
    "workdir": either(PATH, table({"url": PATH, "ref": SIZE})),
    "file_mounts": mapping(
        PATH, either(PATH, table(STORAGE | dict.fromkeys(STORAGE_CHOICES, TEXT))), limits.MAX_MOUNTS
    ),
    "volumes": mapping(text("[/~$].*", "{} must start with / or ~"), either(TEXT, VOLUME), limits.MAX_MOUNTS),
    "config": CONFIG,
    "pool": Validator(_read_pool, _POOL_TABLE.schema),
    "event_callback": TEXT,
    "api_server_access": BOOLEAN,
    "service": SETTINGS,
    "inputs": GIGABYTES,
    "outputs": GIGABYTES,
    # Users do not write the remaining keys. The `sky` client adds them.
    "file_mounts_mapping": mapping(TEXT, TEXT),
    "volume_mounts": sequence(SETTINGS),
    "_metadata": SETTINGS,
    "_user_specified_yaml": TEXT,
}
HEADER_KEYS = {
    "name": NAME,
    "execution": choice("serial", "parallel"),
    "primary_tasks": sequence(NAME),
    "termination_delay": either(DELAY, mapping(TEXT, DELAY)),
    "inter_connection": BOOLEAN,
}
TASK = table(
    TASK_KEYS,
    {
        **dict.fromkeys(RESOURCES, "put it under `resources`"),
        **dict.fromkeys(SKYWEB_JOB | SKYWEB_POOL, "put it under config.skyweb"),
        **dict.fromkeys(HEADER_KEYS, "it belongs in the first document, above the tasks and their `---`"),
        **dict.fromkeys(["num_workers", "nodes", "workers", "replicas"], "did you mean `num_nodes`?"),
        **dict.fromkeys(["command", "commands", "cmd", "script", "entrypoint"], "did you mean `run`?"),
        "environment": "did you mean `envs`?",
        "experimental": "move what is under experimental.config_overrides to `config`",
    },
)
HEADER = table(
    HEADER_KEYS, unknown_key_warning="has no effect in the first document, which only names the job; move it to a task"
)
FORMAT_KEYS = {*TASK_KEYS, *HEADER_KEYS, *RESOURCES, *RECOVERY, *SKYWEB_JOB, *SKYWEB_POOL, "skyweb", "workers"}
