"""Validates `Overrides` (flags and API fields) with the same validators as the task file's keys."""

from skyweb.spec import keys
from skyweb.spec.problems import Problems
from skyweb.spec.values import Overrides
from skyweb.spec.yaml_tree import Node

FLAG_NAMES = {"envs": "--env", "secrets": "--secret"}
# The `resources` keys whose command-line flags still apply when the task file has several tasks.
JOB_WIDE = ("priority", "job_recovery")


def flag_name(key: str) -> str:
    return FLAG_NAMES.get(key, "--" + key.replace("_", "-"))


def needs_one_task(key: str) -> bool:
    """Whether the override applies only to a file with one task."""
    return key == "num_nodes" or (key in keys.RESOURCES and key not in keys.TASK_KEYS and key not in JOB_WIDE)


class Flags:
    """The validated overrides as YAML `Node`s, grouped by the section of the task file whose keys they replace."""

    def __init__(self, overrides: Overrides, problems: Problems, several_tasks: bool) -> None:
        self.task: dict[str, Node] = {}
        self.resources: dict[str, Node] = {}
        self.recovery: dict[str, Node] = {}
        self.skyweb: dict[str, Node] = {}
        sections = [
            (keys.TASK_KEYS, self.task),
            (keys.RESOURCES, self.resources),
            (keys.RECOVERY, self.recovery),
            (keys.SKYWEB_JOB | keys.SKYWEB_POOL, self.skyweb),
        ]
        for key, value in vars(overrides).items():
            if value is None or value == {}:
                continue
            validators, section = next((validators, section) for validators, section in sections if key in validators)
            node = validators[key].check(Node.of(value, flag_name(key)), problems)
            if several_tasks and needs_one_task(key):
                problems.warn(node, "is ignored, because the file has several tasks; set it in each of them")
            else:
                section[key] = node
        if "job_recovery" in self.resources:
            self.recovery["strategy"] = self.resources.pop("job_recovery")
        self.name = self.task.pop("name", None)
        self.envs = self.task.pop("envs", Node({})).entries
        self.secrets = self.task.pop("secrets", Node({})).entries
