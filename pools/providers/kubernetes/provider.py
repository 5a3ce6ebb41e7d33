"""A pod for each worker, in one namespace of a Kubernetes cluster."""

import math
import secrets
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from django.conf import settings
from pydantic import Field, model_validator

from pools.capacity import Room
from pools.models import Volume, Worker
from pools.providers.base import Finding, Machine, Offer, Order, Plan, Provider, ProviderError, SecretFile, Stock
from pools.providers.clusters import ClusterOptions, counted, room_for, with_gpu
from pools.providers.kubernetes import pods
from pools.providers.kubernetes.api import Api, Json, read_context
from pools.volumes.rules import named_in
from pools.workers.abilities import image_ability
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from skyweb.spec.values import Resources, TaskSpec

GIB = 2**30
TRIAL_WITHIN = 60
GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
GPU_LABELS = (
    *("nvidia.com/gpu.product", "amd.com/gpu.product-name", "cloud.google.com/gke-accelerator"),
    *("karpenter.k8s.aws/instance-gpu-name", "gpu.nvidia.com/class", "skypilot.co/accelerator"),
)
# As in deploy/kubernetes-rbac.yaml.
RIGHTS = {
    "pods": ("create", "get", "list", "delete"),
    "secrets": ("create",),
    "events": ("list",),
    "persistentvolumeclaims": ("create", "get", "delete"),
    "nodes": ("list",),
}


class KubernetesOptions(ClusterOptions):
    kubeconfig: SecretFile = Field(description="As `kubectl config view --minify --flatten` prints it.")
    context: str = Field("", description="Default: the kubeconfig's current one.")
    namespace: str = Field("", pattern=r"^[a-z0-9-]{0,63}$", description="Default: the context's.")
    image: str = Field("python:3.12", description="For workers that name none; it lends its Python to other images.")
    pod_config: dict[str, Any] = Field({}, description="Merged into every pod, over a task file's.")
    allow_pod_config: list[str] = Field([], description="A further path that task files may set: spec.tolerations.")
    autoscales: bool = Field(False, description="Nodes come and go, so accept what no present node could hold.")
    gpu_nodes: dict[str, dict[str, str]] = Field({}, description="Node labels for each GPU, as {L4: {pool: l4}}.")

    @model_validator(mode="after")
    def _settle_context(self) -> Self:
        self.context, namespace = read_context(self.kubeconfig, self.context)
        self.namespace = self.namespace or namespace
        return self


class KubernetesProvider(Provider):
    declared, library, elastic = KubernetesOptions, "kubernetes", True
    honours = frozenset({"config.kubernetes", "image"})

    def within(self, pin: str) -> str | None:
        return "" if pin == self.options["context"] or super().within(pin) == "" else None

    def offers(self, resources: Resources, task: TaskSpec) -> list[Offer]:
        self._check_config(task.provider_config.get("kubernetes", {}))
        nodes = list(self.stock or [])
        names = [""]
        if resources.accelerator:
            named = [Stock("", math.inf, 0, math.inf, 0, name, 1 << 16) for name in self._chosen.gpu_nodes]
            nodes = with_gpu(resources.accelerator, nodes + named or counted(self.stock, self.infra), self.infra)
            names = list(dict.fromkeys(node.gpu for node in nodes))
        abilities = ("git", "mounts", "rclone", image_ability(self._image(resources)))
        rooms = {name: room_for(resources, name, abilities) for name in names}
        unknown = self._chosen.autoscales or self.stock is None
        if fitting := [
            Offer(room, name)
            for name, room in rooms.items()
            if unknown or any(name in ("", node.gpu) and _holds(node, room) for node in nodes)
        ]:
            return fitting
        raise Refused(f"No node of {self.infra} could hold {rooms[names[0]]}. `skyweb gpus` shows their sizes.")

    def place(self, worker: Worker) -> tuple[str, Plan]:
        assert worker.version
        volumes = named_in(worker.version.spec.tasks[0], worker.pool.workspace_id)
        return self.infra, {"claims": {one.path: _claim_name(one) for one in volumes if one.type == Volume.Type.PVC}}

    def survey(self, order: Order) -> Plan:
        if not order.offer or not order.offer.room.gpus:
            return {}
        name = order.offer.room.gpus[0].name
        if labels := self._chosen.gpu_nodes.get(name):
            return {"gpu_nodes": labels, "gpu_resource": GPU_RESOURCES[name.upper().startswith(("AMD", "MI"))]}
        for node in self._api.each("/api/v1/nodes"):
            if (found := self._gpus_of(node)) and found[0] == name:
                return {"gpu_resource": found[1], "gpu_nodes": found[2]}
        raise ProviderError(f"No node of {self.infra} has a GPU {name} any more.")

    def create(self, order: Order, join_token: str) -> None:
        # Looked up first, since a pod that has filled the quota would be refused for that, and not as a duplicate.
        if not (pod := self._call("GET", f"pods/{order.name}", ignore=[404])):
            chosen, image = self._chosen, self._image(order.resources)
            wanted = pods.worker_pod(order, self.server_url(), image, chosen.image, chosen.pod_config)
            pod = self._call("POST", "pods", wanted, fieldValidation="Strict")
        # The pod waits for its secret, and owns it, so Kubernetes removes both however the pod goes.
        owner = {"apiVersion": "v1", "kind": "Pod", "name": order.name, "uid": pod["metadata"]["uid"]}
        metadata = {"name": order.name, "labels": pods.OURS, "ownerReferences": [owner]}
        try:
            self._call("POST", "secrets", {"metadata": metadata, "stringData": {"token": join_token}}, ignore=[409])
        except ProviderError as error:  # Never NoPlace, which says that nothing was made.
            raise ProviderError(str(error), fault=error.fault) from None

    def machines(self, host: str, prefix: str) -> dict[str, Machine]:
        selector = ",".join(f"{key}={value}" for key, value in pods.OURS.items())
        every = self._api.each(self._path("pods"), labelSelector=selector)
        found = {name: pod for pod in every if (name := pod["metadata"]["name"]).startswith(prefix)}
        warnings = self._warnings() if any(pod["status"]["phase"] == "Pending" for pod in found.values()) else {}
        return {name: pods.read_status(pod, warnings.get(name, "")) for name, pod in found.items()}

    def remove(self, order: Order) -> None:
        deadline = time.monotonic() + settings.STOP_GRACE + 30
        left = self._call("DELETE", f"pods/{order.name}", ignore=[404])
        while left and (left := self._call("GET", f"pods/{order.name}", ignore=[404])):
            if time.monotonic() > deadline:
                raise ProviderError(f"Pod {order.name} is still ending. Its node may be out of reach.")
            time.sleep(0.5)

    def make_volume(self, volume: Volume) -> None:
        name, config, namespace = _claim_name(volume), dict(volume.config), self._chosen.namespace
        spec = {
            "accessModes": [config.pop("access_mode", "ReadWriteOnce")],
            "storageClassName": config.pop("storage_class_name", None),
            "resources": {"requests": {"storage": f"{math.ceil((volume.size or 0) * 1024)}Mi"}},
        }
        if config.pop("namespace", namespace) != namespace or config:
            raise ProviderError(
                f"config: it takes storage_class_name, access_mode, and namespace if that is {namespace}."
            )
        if self._call("GET", f"persistentvolumeclaims/{name}", ignore=[404]):
            return
        if volume.existing or not volume.size:
            raise ProviderError(
                f"Namespace {namespace} has no claim {name}. To make one, give a size, and no use_existing."
            )
        body = {"metadata": {"name": name, "labels": volume.labels | pods.OURS}, "spec": spec}
        self._call("POST", "persistentvolumeclaims", body, ignore=[409])

    def remove_volume(self, volume: Volume) -> None:
        self._call("DELETE", f"persistentvolumeclaims/{_claim_name(volume)}", ignore=[404])

    def take_stock(self) -> list[Stock]:
        """A node that is cordoned or not ready has nothing free. It stays listed, so that jobs wait for it."""
        used: defaultdict[str, Counter[str]] | None = None
        nodes = list(self._api.each("/api/v1/nodes"))
        with suppress(ProviderError):  # An admin may withhold the sight of other namespaces.
            used = self._requested()
        stock = []
        for node in nodes:
            name, total = node["metadata"]["name"], _amounts(node["status"].get("allocatable", {}))
            gpu, resource, _ = self._gpus_of(node) or ("", "", {})
            one = Stock(
                name, total["cpu"], None, round(total["memory"] / GIB, 3), None, gpu, int(total[resource]), None
            )
            if used is not None:
                free = total - used[name] if _takes_pods(node) else Counter()
                cpus, memory = round(free["cpu"], 3), round(free["memory"] / GIB, 3)
                one = replace(one, free_cpus=cpus, free_memory=memory, free_gpus=int(free[resource]))
            stock.append(one)
        return stock

    def check(self) -> list[Finding]:
        findings, namespace = [], self._chosen.namespace
        try:
            missing = [f"{verb} {kind}" for kind in RIGHTS for verb in RIGHTS[kind] if not self._may(verb, kind)]
            findings.append(Finding("credentials", True, f"accepted for context {self._chosen.context}"))
            lacks = f"in {namespace} it may not {listed(missing)}: apply deploy/kubernetes-rbac.yaml"
            findings.append(Finding("rights", not missing, lacks if missing else f"all that it needs in {namespace}"))
            return findings if missing else [*findings, self._try_pod()]
        except ProviderError as error:
            return [*findings, Finding("pods" if findings else "credentials", False, str(error))]

    @cached_property
    def _chosen(self) -> KubernetesOptions:
        return KubernetesOptions.model_construct(**self.options)

    @cached_property
    def _api(self) -> Api:
        return Api(self.infra, self._chosen.kubeconfig, self._chosen.context)

    def _path(self, rest: str) -> str:
        return f"/api/v1/namespaces/{self._chosen.namespace}/{rest}"

    def _call(self, method: str, rest: str, body: Json | None = None, **more: Any) -> Json:
        return self._api.call(method, self._path(rest), body, **more)

    def _image(self, resources: Resources) -> str:
        named = resources.image_id if isinstance(resources.image_id, str) else ""
        return named.removeprefix("docker:") or self._chosen.image

    def _check_config(self, given: Json) -> None:
        if unknown := given.keys() - {"pod_config", "provision_timeout"}:
            raise Refused(f"config.kubernetes: remove {listed(unknown)}; it takes pod_config and provision_timeout.")
        if type(given.get("provision_timeout", 0)) is not int:
            raise Refused("config.kubernetes.provision_timeout: give whole seconds, or -1 to wait for ever.")
        if config := given.get("pod_config"):
            allowed = [*pods.HARMLESS, *self._chosen.allow_pod_config]
            pods.check_pod_config(config, allowed, self._chosen.pod_config, self.infra)

    def _gpus_of(self, node: Json) -> tuple[str, str, dict[str, str]] | None:
        """Their name, their resource, and the label that selects such nodes."""
        labels, has = node["metadata"].get("labels", {}), node["status"].get("allocatable", {})
        if not (resource := next((one for one in GPU_RESOURCES if has.get(one, "0") != "0"), None)):
            return None
        for name, selector in self._chosen.gpu_nodes.items():
            if selector.items() <= labels.items():
                return name, resource, selector
        if not (label := next((one for one in GPU_LABELS if labels.get(one)), None)):
            return self._chosen.gpu_name, resource, {}
        name, mib = labels[label], labels.get("nvidia.com/gpu.memory", "")
        size = f"-{math.ceil(int(mib) / 1024)}GB" if mib.isdigit() and "GB" not in name.upper() else ""
        return name + size, resource, {label: name}

    def _requested(self) -> defaultdict[str, Counter[str]]:
        """By node, as the scheduler counts: sidecars add to a pod's containers, and other init containers precede."""
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for pod in self._api.each("/api/v1/pods", fieldSelector="status.phase!=Succeeded,status.phase!=Failed"):
            spec, running, starting = pod["spec"], Counter[str](), Counter[str]()
            for container in [*spec["containers"], *spec.get("initContainers", [])]:
                asked = _amounts(container.get("resources", {}).get("requests", {}))
                if container in spec["containers"] or container.get("restartPolicy") == "Always":
                    running += asked
                else:
                    starting |= asked
            used[spec.get("nodeName", "")] += (running | starting) + _amounts(spec.get("overhead", {}))
        return used

    def _warnings(self) -> dict[str, str]:
        with suppress(ProviderError):
            events = self._api.each(self._path("events"), fieldSelector="type=Warning,reason!=FailedScheduling")
            failures = [event for event in events if event.get("reason", "").startswith("Failed")]
            return {event["involvedObject"].get("name", ""): event.get("message", "") for event in failures}
        return {}

    def _may(self, verb: str, kind: str) -> bool:
        namespace = "" if kind == "nodes" else self._chosen.namespace
        asked = {"spec": {"resourceAttributes": {"namespace": namespace, "verb": verb, "resource": kind}}}
        review = self._api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", asked)
        return review["status"]["allowed"]

    def _try_pod(self) -> Finding:
        name, url, deadline = f"skyweb-check-{secrets.token_hex(4)}", self.server_url(), time.monotonic() + TRIAL_WITHIN
        wanted = pods.trial_pod(name, url, self._chosen.image, self._chosen.pod_config)
        try:
            pod = self._call("POST", "pods", wanted, fieldValidation="Strict")
            while pod["status"]["phase"] != "Succeeded":
                if not (machine := pods.read_status(pod)).running or time.monotonic() > deadline:
                    return Finding("pods", False, f"A trial did not succeed. {machine.why}")
                time.sleep(0.5)
                pod = self._call("GET", f"pods/{name}")
        finally:
            self._call("DELETE", f"pods/{name}", ignore=[404])
        return Finding("pods", True, f"one ran {self._chosen.image}, and reached the server at {url}")


def _claim_name(volume: Volume) -> str:
    return volume.name if volume.existing else f"{volume.name}-{volume.key[:8]}"


def _holds(node: Stock, room: Room) -> bool:
    return node.cpus >= room.cpus and node.memory >= room.memory + pods.AGENT_MEMORY and node.gpus >= len(room.gpus)


def _takes_pods(node: Json) -> bool:
    conditions = {one["type"]: one["status"] for one in node["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and not node["spec"].get("unschedulable")


def _amounts(quantities: dict[str, str]) -> Any:
    from kubernetes.utils.quantity import parse_quantity

    return Counter({name: float(parse_quantity(text)) for name, text in quantities.items()})
