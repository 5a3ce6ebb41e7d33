"""Chooses the runtime for an allocation."""

from skyweb.agent.runtime.base import Runtime, RuntimeContext
from skyweb.agent.runtime.container import ContainerRuntime
from skyweb.agent.runtime.home import Bind
from skyweb.agent.runtime.host import HostRuntime
from skyweb.agent.runtime.sandbox import SandboxRuntime


def create_runtime(context: RuntimeContext, data_binds: list[Bind], image_id: str) -> Runtime:
    """`data_binds` and `image_id` come from the data process. A job with nothing to mount needs no sandbox."""
    binds = context.home.binds(data_binds)
    if context.home.in_container:
        return ContainerRuntime(context, binds, image_id)
    return SandboxRuntime(context, binds) if binds else HostRuntime(context)
