"""`sky status`, and the lists of workspaces, infra, GPUs, volumes, storage and costs, in the client's formats."""

import math
from datetime import timedelta
from typing import Annotated, Any

from django.http import HttpRequest
from django.utils import timezone
from pydantic import BaseModel, Field

from jobs.access import visible_jobs
from jobs.models import JobCost, Storage
from jobs.storage import actions as storage_actions
from jobs.storage.api.volumes import volume_or_storage_out
from jobs.usage import meter
from pools.infra.availability import available, visible_infra
from pools.models import Volume
from skyweb.base.errors import Refused
from skyweb.base.web.fields import Text
from skyweb.skycompat.calls.fields import Count
from skyweb.skycompat.calls.queue import MAX_JOBS
from skyweb.skycompat.outcomes import Outcome
from skyweb.skycompat.signin import user_id
from skyweb.spec.values import split_infra
from users.access import caller_of, visible_workspaces

# A bucket URL's scheme -> the `sky` client's name for that storage service. Other schemes are just upper-cased.
STORES = {"gs": "GCS", "https": "AZURE", "cos": "IBM", "cw": "COREWEAVE"}
# Placeholder resources for each row of `sky cost-report`. The client must be able to look up a price for them by
# itself, and it prices these at zero.
FREE_RESOURCES = {"infra": "ssh/skyweb", "instance_type": "0CPU--0GB"}


class CloudsQuery(BaseModel):
    expand: bool = False


class GpusBody(BaseModel):
    name_filter: Text | None = None
    quantity_filter: Count | None = None
    region_filter: Text | None = None
    clouds: list[Text] | Text | None = None  # One cloud's name, or a list, which the client sends to mean all clouds.


class CostsBody(BaseModel):
    days: Annotated[int, Field(ge=0, le=36_500)] | None = None


def empty(request: HttpRequest) -> Outcome:
    """Answers `sky status` and `sky serve status`. skyweb has no clusters or services."""
    return Outcome([])


def workspaces(request: HttpRequest) -> Outcome:
    return Outcome({one.name: {"private": one.private} for one in visible_workspaces(caller_of(request))})


def infra(request: HttpRequest, query: CloudsQuery) -> Outcome:
    """Lists infra only as KIND/NAME. A bare `kubernetes` or `slurm` would make the client call unsupported routes."""
    return Outcome(["skyweb", *(str(one) for one in visible_infra(caller_of(request)) if query.expand)])


def gpus(request: HttpRequest, query: GpusBody) -> Outcome:
    """Lists the GPUs of pools and infra, as a mapping from each GPU model to a list of rows.

    A row is: [cloud, instance type, GPU model, GPU count, CPUs, GPU memory, memory, hourly price, hourly spot price,
    region].
    """
    found, rows = available(caller_of(request), query.name_filter or ""), list[list[Any]]()
    for pool in found.pools:
        rows.append(["pool", f"{pool.free_gpus:g} free", pool.gpu, pool.gpus, None, None, None, None, None, pool.pool])
    for node in found.nodes:
        kind, name = split_infra(node.infra)
        rows.append([kind, node.place, node.gpu, node.gpus, None, None, None, None, None, name])
    for one in found.rentals:
        machine = [one.instance_type, one.gpu, one.gpus, one.cpus, None, one.memory]
        rows.append([split_infra(one.infra).kind, *machine, one.hourly_cost, one.spot_hourly_cost, one.place])
    by_model: dict[str, list[list[Any]]] = {}
    for row in rows:
        is_on_cloud = not isinstance(query.clouds, str) or row[0] == query.clouds.lower()
        if is_on_cloud and row[3] >= (query.quantity_filter or 1) and query.region_filter in (None, row[9]):
            by_model.setdefault(row[2], []).append(row)
    return Outcome(by_model)


def gpu_counts(request: HttpRequest, query: GpusBody) -> Outcome:
    by_model = gpus(request, query).value
    pools = [row for rows in by_model.values() for row in rows if row[0] == "pool"]
    text = "\n".join(f"Pool {row[9]}: {row[2]}:{row[3]}, {row[1]}." for row in pools)
    return Outcome({model: sorted({row[3] for row in rows}) for model, rows in by_model.items()}, text)


def volumes(request: HttpRequest) -> Outcome:
    def row(volume: Any, out: dict[str, Any]) -> dict[str, Any]:
        return {
            "name": volume.name,
            "name_on_cloud": volume.name,
            # The `sky` client shows only volumes of these two types, so every skyweb volume is given one of them.
            "type": "k8s-pvc" if volume.type == Volume.Type.PVC else "k8s-hostpath",
            "launched_at": int(volume.created_at.timestamp()),
            "cloud": out["location"],
            "size": volume.size and str(math.ceil(volume.size)),
            "config": volume.config | {"host_path": out["path"] or "-"},
            "user_hash": user_id(volume.owner_id),
            "user_name": out["owner"],
            "workspace": out["workspace"],
            "status": out["status"],
            "usedby_pods": [],
            "usedby_clusters": [*(f"job {job_id}" for job_id in out["used_by"]), *out["used_by_pools"]],
            "error_message": out["error"],
        }

    return Outcome(
        [row(volume, volume_or_storage_out(volume)) for volume in storage_actions.visible(caller_of(request), Volume)]
    )


def storage(request: HttpRequest) -> Outcome:
    def row(stored: Any) -> dict[str, Any]:
        scheme, created_at = stored.url.partition(":")[0], int(stored.created_at.timestamp())
        store = [STORES.get(scheme, scheme.upper())]
        return {
            "name": stored.name,
            "launched_at": created_at,
            "store": store,
            "last_use": stored.url,
            "status": "READY",
        }

    return Outcome([row(stored) for stored in storage_actions.visible(caller_of(request), Storage)])


def costs(request: HttpRequest, query: CostsBody) -> Outcome:
    """Returns a row for each job that ran on machines with a price."""
    jobs, now = visible_jobs(caller_of(request)), timezone.now()
    if query.days:
        jobs = jobs.exclude(ended_at__lt=now - timedelta(days=query.days))
    meter.advance()
    priced = JobCost.objects.filter(job__in=jobs).select_related("job__owner", "job__workspace").order_by("-job")
    if priced.count() > MAX_JOBS:
        raise Refused(f"Over {MAX_JOBS:,} jobs have a cost. Pass fewer --days, or use `skyweb usage`.")
    rows = [
        {
            "name": f"{job.name}-{job.id}",
            "launched_at": int((job.started_at or job.submitted_at).timestamp()),
            "duration": job.duration(now),
            "num_nodes": 1,
            "resources": FREE_RESOURCES,
            "status": None if job.ended_at else "UP",
            "total_cost": cost,
            "user_name": job.owner.username,
            "workspace": job.workspace.name,
        }
        for job, cost in ((one.job, one.cost) for one in priced)
    ]
    return Outcome(rows)
