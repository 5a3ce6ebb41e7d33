"""Code shared by Kubernetes and Slurm, where a worker gets part of a node and may wait in the cluster's queue."""

import math
from collections.abc import Iterable, Sequence

from pydantic import Field

from pools.capacity import Room, gpu_matches
from pools.providers.base import Offer, Options, Stock
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from skyweb.protocol import Gpu
from skyweb.spec.values import Accelerator, Resources

# A `sh` script that restarts the agent whenever it crashes. Its arguments are the worker folder, a Python, the join
# token's file, and then the agent's flags. On SIGTERM it stops the agent before the jobs, so that the agent cannot
# report them as failed, and the server recovers them as lost.
RESTART_LOOP = """\
folder=$1 python=$2 token=$3; shift 3
export SKYWEB_MACHINE="$folder"
finish() { trap '' TERM; "$python" -I "$folder/agent.pyz" --stop-all "--dir=$folder"; exit "$1"; }
trap 'finish 143' TERM
while :; do
  SKYWEB_JOIN_TOKEN=`cat "$token"` "$python" -I "$folder/agent.pyz" "--dir=$folder" "$@" &
  wait $!
  case $? in 2 | 3) finish 3 ;; 126 | 127) exit 126 ;; esac
  sleep 1
done
"""


class ClusterOptions(Options):
    gpu_name: str = Field(
        "GPU", pattern=r"^[\w .-]+$", description="The GPU model to assume where the cluster names none."
    )


def room_for(resources: Resources, gpu: str, abilities: Iterable[str]) -> Room:
    """Returns a worker's size. The defaults are one CPU, and 2 GiB of memory per CPU plus 4 GiB per GPU."""
    gpus = math.ceil(resources.accelerator.count) if resources.accelerator else 0
    cpus = resources.cpus or 1
    memory = resources.memory or 2 * cpus + 4 * gpus
    return Room(0, cpus, memory, [Gpu(index, gpu) for index in range(gpus)], abilities=tuple(sorted(abilities)))


def agent_flags(url: str, offer: Offer) -> list[str]:
    room = offer.room
    gpus = f"{room.gpus[0].name}:{len(room.gpus)}" if room.gpus else ""
    return [f"--url={url}", "--allow-http", f"--cpus={room.cpus}", f"--memory={room.memory}", f"--gpus={gpus}"]


def require_stock(stock: Sequence[Stock] | None, infra: str) -> Sequence[Stock]:
    if stock is None:
        raise Refused(f"The GPUs of {infra} are not known yet. `skyweb gpus` counts them, or says why it cannot.")
    return stock


def stock_with_gpu(wanted: Accelerator, stock: Iterable[Stock], where: str) -> list[Stock]:
    """Returns the stock that has the wanted GPU model, with entries that have enough free GPUs first.

    Raises Refused if no entry has that model.
    """
    with_gpus = [one for one in stock if one.gpus]
    if found := [one for one in with_gpus if gpu_matches(wanted, one.gpu, None)]:
        return sorted(found, key=lambda one: (one.free_gpus or 0) < wanted.count)
    known = listed(sorted({one.gpu for one in with_gpus})) or "none"
    raise Refused(f"{where} has no GPU like {wanted.label or 'that'}; it has {known}. `skyweb gpus` recounts them.")


def last_line(output: str) -> str:
    return (output.strip().splitlines() or [""])[-1].strip()[:500]
