"""The options of a `kubernetes` infra."""

from typing import Any, Self

import yaml
from pydantic import Field, model_validator

from pools.providers.base import SecretFile
from pools.providers.clusters import ClusterOptions


class KubernetesOptions(ClusterOptions):
    kubeconfig: SecretFile = Field(description="The output of `kubectl config view --minify --flatten`.")
    context: str = Field("", description="Default: the kubeconfig's current context.")
    namespace: str = Field("", pattern=r"^[a-z0-9-]{0,63}$", description="Default: the context's namespace.")
    image: str = Field("python:3.12", description="The default image. Its Python also runs the agent in other images.")
    pod_config: dict[str, Any] = Field({}, description="Merged into every pod. It overrides a task file's pod_config.")
    allow_pod_config: list[str] = Field(
        [], description="Another pod_config path that task files may set, such as spec.tolerations."
    )
    autoscales: bool = Field(
        False, description="The cluster adds nodes, so accept jobs that no current node could hold."
    )
    gpu_nodes: dict[str, dict[str, str]] = Field(
        {}, description="The node labels for each GPU model, such as {L4: {pool: l4}}."
    )

    @model_validator(mode="after")
    def _fill_context_and_namespace(self) -> Self:
        self.context, namespace = _read_context(self.kubeconfig, self.context)
        self.namespace = self.namespace or namespace
        return self


def _read_context(kubeconfig: str, name: str) -> tuple[str, str]:
    """Returns the name and namespace of the named context, or of the current context if `name` is empty.

    Errors never quote the kubeconfig's text, because it holds credentials.
    """
    try:
        config = yaml.safe_load(kubeconfig)
        name = name or config.get("current-context", "")
        contexts = {one["name"]: one["context"].get("namespace") or "default" for one in config["contexts"]}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("this is no kubeconfig; `kubectl config view --minify --flatten` prints one") from None
    if name not in contexts:
        raise ValueError(f"the kubeconfig has no context {name!r}; give --context one of {list(contexts)[:10]}")
    return name, contexts[name]
