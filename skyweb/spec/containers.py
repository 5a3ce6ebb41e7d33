"""`image_id` as a container, and `config.docker.run_options`."""

import re
import shlex
from collections.abc import Sequence

from skyweb.spec.problems import Report, quote
from skyweb.spec.values import Resources
from skyweb.spec.yaml_tree import Node

REGISTRY_VARIABLES = ("SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER")
MAX_RUN_OPTIONS = 200
# Options, and their values, that give a container nothing of the host's. A bare `-e NAME` would copy the agent's.
_HARMLESS = {
    **dict.fromkeys(["--shm-size", "--ulimit", "--tmpfs", "--cap-drop", "--add-host", "--dns", "--hostname"], ".+"),
    **dict.fromkeys(["--env", "-e"], r"\w+=.*"),
    **dict.fromkeys(["--network", "--net"], "host"),
    "--cap-add": "(?i)(CAP_)?(IPC_LOCK|SYS_PTRACE)",
}


def image_of(resources: Resources) -> str:
    """Empty for none, and for a machine's image. Files for Kubernetes and GPU clouds leave out `docker:`."""
    image = resources.image_id
    if not isinstance(image, str):
        return ""
    if image.startswith("docker:") or (resources.infra or "").startswith(("k8s", "kubernetes")):
        return image.removeprefix("docker:")
    return image if re.fullmatch(r"(?!skypilot:|projects/)\w[^:]*:[^:]+", image) else ""


def read_run_options(node: Node, has_image: bool, report: Report) -> tuple[str, ...]:
    words: list[str] = []
    for each in node.items or [node]:
        try:
            words += shlex.split(each.value or "")
        except ValueError:
            report.error(each, "has a quote that is not closed")
    if len(words) > MAX_RUN_OPTIONS:
        report.error(node, f"has over {MAX_RUN_OPTIONS} words; remove some")
    elif words and not words[0].startswith("-"):
        report.error(node, f"{quote(words[0])} is not an option; write one like --shm-size=8g")
    elif words and not has_image:
        report.warn(node, "has an effect only in a container; set `resources.image_id`, or use a pool that does")
    return tuple(words)


def first_risky(options: Sequence[str]) -> str:
    """The first run option that could hand over the host, if there is one."""
    words = iter(options)
    for word in words:
        name, equals, value = word.partition("=")
        if name not in _HARMLESS or not re.fullmatch(_HARMLESS[name], value if equals else next(words, "")):
            return name
    return ""
