"""A worker's pod: what is asked of Kubernetes, what users may add to that, and what its status means."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import reduce
from pathlib import Path
from typing import Any

from django.conf import settings
from django.utils import timezone

from pools.providers.base import Fault, Machine, Order
from pools.providers.clusters import RESTART_LOOP, agent_flags, last_line
from pools.providers.kubernetes import init_container
from pools.providers.kubernetes.api import Json
from skyweb import protocol
from skyweb.base.errors import Refused
from skyweb.base.wording import listed

OURS = {"app.kubernetes.io/managed-by": "skyweb"}
PATIENCE = "skyweb/provision-timeout"
AGENT_MEMORY = 0.25  # GiB, on top of what its jobs ask for.
# None of these reaches the node, the cluster's API or another pod's secrets.
HARMLESS = [
    *("spec.nodeSelector", "spec.imagePullSecrets", "spec.volumes.name", "spec.volumes.emptyDir"),
    *(f"spec.containers.{key}" for key in ("name", "imagePullPolicy", "env.name", "env.value", "volumeMounts")),
]
_IMAGE_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def check_pod_config(config: Any, allowed: Sequence[str], admins_config: Json, infra: str) -> None:
    field = "config.kubernetes.pod_config"
    prefixes = [tuple(path.split(".")) for path in allowed]
    for path in _leaves(config):
        if not any(path[: len(prefix)] == prefix for prefix in prefixes):
            raise Refused(
                f"{'.'.join([field, *path])}: {infra} allows only {listed(allowed, 30) or 'an empty pod_config'}."
                " Remove it, or ask an admin to add it to --allow-pod-config."
            )
    try:
        spec, admins = config.get("spec", {}), admins_config.get("spec", {})
        own = {one["name"] for one in spec.get("volumes", [])} - {one["name"] for one in admins.get("volumes", [])}
        containers = [*spec.get("containers", []), *spec.get("initContainers", [])]
        if any(one["name"].startswith("NVIDIA_VISIBLE") for each in containers for one in each.get("env", [])):
            raise Refused(f"{field}: NVIDIA_VISIBLE_DEVICES is the cluster's to set. Ask with `accelerators`.")
        others = {mount["name"] for one in containers for mount in one.get("volumeMounts", [])} - own
    except (AttributeError, KeyError, TypeError):
        raise Refused(f"{field}: volumes, containers, env and volumeMounts are lists, and each has a `name`.") from None
    if others:  # The admin's may be read-only for a reason.
        raise Refused(f"{field}: it mounts {listed(others)}. Define that in its own spec.volumes, under a new name.")


def worker_pod(order: Order, url: str, image: str, python_image: str, admins_config: Json) -> Json:
    assert order.offer
    room, folder, given = order.offer.room, f"/skyweb/{order.name}", order.task.provider_config.get("kubernetes", {})
    memory = f"{math.ceil((room.memory + AGENT_MEMORY) * 1024)}Mi"
    gpus = {order.plan["gpu_resource"]: len(room.gpus)} if room.gpus else {}
    resources = {
        "requests": {"cpu": f"{math.ceil(room.cpus * 1000)}m", "memory": memory, **gpus},
        "limits": gpus | ({"memory": memory} if order.resources.memory and not order.resources.memory_or_more else {}),
    }
    lent = [] if image == python_image else ["/skyweb/python"]
    python = f"{lent[0]}/bin/python3" if lent else "python3"
    claims = order.plan.get("claims", {})  # By the folder where the agent finds each.
    named = {f"skyweb-volume-{number}": path for number, path in enumerate(claims)}
    mounts = {"skyweb": "/skyweb", "skyweb-token": "/skyweb-token", **named}
    worker = {
        "name": "worker",
        "image": image,
        "command": ["/bin/sh", "-c", RESTART_LOOP, "skyweb", folder, python, "/skyweb-token/token"],
        "args": [*agent_flags(url, order.offer), f"--image={image}"],
        # NVIDIA's images would otherwise see every GPU of the node.
        "env": [] if gpus else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": resources,
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    volumes = [
        {"name": "skyweb-token", "secret": {"secretName": order.name}},
        *({"name": name, "persistentVolumeClaim": {"claimName": claims[path]}} for name, path in named.items()),
    ]
    defaults = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(settings.STOP_GRACE) + 10,
        "tolerations": [{"key": resource, "operator": "Exists", "effect": "NoSchedule"} for resource in gpus],
        # The usual 64 MB of shared memory is too little for data loaders.
        "volumes": [{"name": "skyweb-shm", "emptyDir": {"medium": "Memory"}}],
        "containers": [{"volumeMounts": [{"name": "skyweb-shm", "mountPath": "/dev/shm"}]}],
    }
    first = {"initContainers": [_fetcher(url, python_image, folder, *lent) | {"resources": resources}]}
    own = _bare_pod(order.name, worker, nodeSelector=order.plan.get("gpu_nodes", {}), **first)
    patience = {PATIENCE: str(given["provision_timeout"])} if "provision_timeout" in given else {}
    more = {"metadata": {"annotations": patience | {"skyweb/pool": order.pool}}, "spec": {"volumes": volumes}}
    return reduce(merged, [{"spec": defaults}, given.get("pod_config") or {}, admins_config, own, more])


def trial_pod(name: str, url: str, python_image: str, admins_config: Json) -> Json:
    """Succeeds if it can fetch the agent. It ends by itself, should the server die first."""
    resources = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "64Mi"}}
    container = _fetcher(url, python_image, "/skyweb") | {"resources": resources}
    pod = _bare_pod(name, container, activeDeadlineSeconds=120, automountServiceAccountToken=False)
    return merged(admins_config, pod)


def merged(under: Any, over: Any, key: str = "") -> Any:
    """Mappings merge by key and lists by name, but the first container is the worker, whatever it is called."""
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {name: merged(under.get(name), value, name) for name, value in over.items()}
    if not isinstance(under, list) or not isinstance(over, list) or key in ("command", "args"):
        return over
    if key == "containers" and under and over:
        return [merged(under[0], over[0]), *under[1:], *over[1:]]
    identity = "mountPath" if key == "volumeMounts" else "name"
    replaced = [one[identity] for one in over if isinstance(one, dict) and identity in one]
    return [one for one in under if not isinstance(one, dict) or one.get(identity) not in replaced] + over


def read_status(pod: Json, warning: str = "") -> Machine:
    """`warning` is its latest such event, which alone tells why a volume is not mounted."""
    status, metadata = pod["status"], pod["metadata"]
    conditions = {one["type"]: one for one in status.get("conditions", [])}
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    ends = [end for one in containers if (end := one["state"].get("terminated")) and end["exitCode"]]
    if (disruption := conditions.get("DisruptionTarget", {})).get("status") == "True":
        return Machine(False, why=f"Its pod was evicted: {disruption.get('message')}", fault=Fault.PREEMPTED)
    if "deletionTimestamp" in metadata:
        return Machine(False, why="Its pod was deleted.")
    if ends and ends[0].get("reason") == "OOMKilled":
        why = "Its pod ran out of memory. Ask for more with `resources.memory`."
        return Machine(False, why=why, fault=Fault.OUT_OF_MEMORY)
    if ends or status["phase"] in ("Failed", "Succeeded"):
        end = ends[0] if ends else {}
        output = end.get("message", "")
        unfit = end.get("reason") == "StartError" or end.get("exitCode") in (3, 126)  # As the restart loop ends.
        cause = status.get("message") or last_line(output) or f"exit code {end.get('exitCode', 0)}"
        return Machine(False, output, f"Its pod has ended: {cause}", Fault.FATAL if unfit else "")
    if status["phase"] != "Pending":
        return Machine(True)
    why = f"Its pod is starting: {warning}" if warning else "Its pod is starting."
    if queued := (scheduled := conditions.get("PodScheduled", {})).get("status") == "False":
        gist = re.split(" preemption:| no new claims", scheduled.get("message", ""))[0]
        why = f"Its pod cannot be scheduled yet: {gist}"
    for one in containers:
        if (waiting := one["state"].get("waiting", {})).get("reason") in _IMAGE_TROUBLE:
            why = f"Image {one['image']} cannot be pulled: {waiting.get('message', waiting['reason'])}"
            if waiting["reason"] in _IMAGE_TROUBLE[2:] or "code = NotFound" in why:
                return Machine(False, why=why, fault=Fault.FATAL)
    patience = float(metadata.get("annotations", {}).get(PATIENCE, -1))
    if 0 <= patience < (timezone.now() - datetime.fromisoformat(metadata["creationTimestamp"])).total_seconds():
        return Machine(False, why=f"Its provision_timeout of {patience:g} s has passed. {why}")
    return Machine(True, why=why, queued=queued)


def _bare_pod(name: str, container: Json, **spec: Any) -> Json:
    spec |= {"restartPolicy": "Never", "containers": [container], "volumes": [{"name": "skyweb", "emptyDir": {}}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": OURS}, "spec": spec}


def _fetcher(url: str, image: str, *folders: str) -> Json:
    program = Path(init_container.__file__).read_text()
    return {
        "name": "skyweb-init",
        "image": image,
        "command": ["python3", "-I", "-c", program, url + protocol.AGENT_BUNDLE, *folders],
        "volumeMounts": [{"name": "skyweb", "mountPath": "/skyweb"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _leaves(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if value and isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, str(key)))
    elif value and isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, path)
    else:
        yield path
