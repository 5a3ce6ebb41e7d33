"""Container settings: whether `image_id` names a container image, and `config.docker.run_options`."""

import re
import shlex
from collections.abc import Sequence

from skyweb.spec.problems import Problems, quote
from skyweb.spec.values import Resources
from skyweb.spec.yaml_tree import Node

REGISTRY_VARIABLES = ("SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER")
MAX_RUN_OPTIONS = 200
# The `docker run` options that give a container no control of the host, each with a regex for its allowed values. `-e
# NAME` without a value is not safe, because it copies the variable from the agent's environment.
_SAFE_OPTIONS = {
    **dict.fromkeys(["--shm-size", "--ulimit", "--tmpfs", "--cap-drop", "--add-host", "--dns", "--hostname"], ".+"),
    **dict.fromkeys(["--env", "-e"], r"\w+=.*"),
    **dict.fromkeys(["--network", "--net"], "host"),
    "--cap-add": "(?i)(CAP_)?(IPC_LOCK|SYS_PTRACE)",
}


def image_of(resources: Resources) -> str:
    """The container image that `image_id` names, or "" if it is unset or names a machine image.

    Task files often leave out the `docker:` prefix, so `NAME:TAG`, or any name on Kubernetes, also counts.
    """
    image = resources.image_id
    if not isinstance(image, str):
        return ""
    if image.startswith("docker:") or (resources.infra or "").startswith(("k8s", "kubernetes")):
        return image.removeprefix("docker:")
    return image if re.fullmatch(r"(?!skypilot:|projects/)\w[^:]*:[^:]+", image) else ""


def read_run_options(node: Node, has_image: bool, problems: Problems) -> tuple[str, ...]:
    words: list[str] = []
    for each in node.items or [node]:
        try:
            words += shlex.split(each.value or "")
        except ValueError:
            problems.error(each, "has a quote that is not closed")
    if len(words) > MAX_RUN_OPTIONS:
        problems.error(node, f"has over {MAX_RUN_OPTIONS} words; remove some")
    elif words and not words[0].startswith("-"):
        problems.error(node, f"{quote(words[0])} is not an option; write one like --shm-size=8g")
    elif words and not has_image:
        problems.warn(node, "has an effect only in a container; set `resources.image_id`, or use a pool that does")
    return tuple(words)


def first_risky(options: Sequence[str]) -> str:
    """The name of the first run option that could give the container control of the host, or "" if all are safe."""
    words = iter(options)
    for word in words:
        name, equals, value = word.partition("=")
        if name not in _SAFE_OPTIONS or not re.fullmatch(_SAFE_OPTIONS[name], value if equals else next(words, "")):
            return name
    return ""
