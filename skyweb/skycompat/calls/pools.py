"""`sky jobs pool apply`, `status`, `logs` and `down`."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from django.http import HttpRequest
from pydantic import BaseModel, Field

from jobs.routing.shapes import part_of
from pools import actions
from pools.access import get_pool, visible_pools
from pools.apply import apply_pool, resize_pool
from pools.models import DEFAULT_POOL, Pool, Worker, WorkerStatus
from pools.removal import losses
from pools.replies import PoolOut, PoolStatus, WorkerOut, pools_out
from skyweb.base.database import writing
from skyweb.base.errors import Refused
from skyweb.base.web.fields import Text
from skyweb.base.wording import count, listed
from skyweb.skycompat import signin, task_files, uploads
from skyweb.skycompat.calls import downloads
from skyweb.skycompat.calls.fields import Count, WithFiles
from skyweb.skycompat.calls.jobs import with_warnings
from skyweb.skycompat.logs import Source
from skyweb.skycompat.outcomes import Outcome
from users.access import Caller, caller_of

# skyweb's pool status -> the `sky` client's. One status that the client does not know would make its listing fail.
POOL_STATUSES: dict[str, str] = {
    PoolStatus.READY: "READY",
    PoolStatus.SHUTTING_DOWN: "SHUTTING_DOWN",
    PoolStatus.FAILED: "FAILED",
    PoolStatus.STARTING: "REPLICA_INIT",
}
WORKER_STATUSES = (
    WorkerStatus.PROVISIONING,
    WorkerStatus.STARTING,
    WorkerStatus.READY,
    WorkerStatus.SHUTTING_DOWN,
    WorkerStatus.FAILED,
)
Target = Literal["replica", "controller"]  # "replica" is a worker's setup log, and "controller" the pool's events.


class ApplyBody(WithFiles):
    pool_name: Text
    mode: Text = "rolling"
    task: str | None = None
    workers: Count | None = None


class PoolsBody(BaseModel):
    pool_names: Annotated[list[Text], Field(max_length=1000)] | Text | None = None
    all: bool = False
    purge: bool = False

    @property
    def patterns(self) -> list[str]:
        return [self.pool_names] if isinstance(self.pool_names, str) else self.pool_names or []


class LogsBody(BaseModel):
    pool_name: Text
    target: Target
    worker_id: Count | None = None
    follow: bool = True
    tail: Count | None = None


class DownloadLogsBody(BaseModel):
    pool_name: Text
    targets: list[Target] | Target | None = None
    worker_ids: Annotated[list[Count], Field(max_length=1000)] | None = None
    tail: Count | None = None


def apply(request: HttpRequest, body: ApplyBody) -> Outcome:
    caller, name = caller_of(request), body.pool_name
    if body.task is not None:
        file = task_files.restore(body.task, signin.credential_of(request))
        files = uploads.import_zip(caller, body.file_mounts_blob_id, file.paths)
        options: dict[str, Any] = {"mode": body.mode, "workspace": body.workspace, "workers": body.workers}
        _, warnings = apply_pool(caller, name, file.yaml, task_files.FILE, uploads=files, **options)
    elif body.workers is not None:
        warnings = resize_pool(caller, get_pool(caller, name), body.workers)
    else:
        raise Refused("Give a pool's file, or --workers to resize the pool.")
    return Outcome(
        text=with_warnings(f"Pool {name} is applied. `sky jobs pool status {name}` shows its workers.", warnings)
    )


def status(request: HttpRequest, body: PoolsBody) -> Outcome:
    caller = caller_of(request)
    pools = _matching(caller, body.patterns or ["*"])
    live = Worker.objects.filter(pool__in=pools).exclude(state=Worker.State.GONE)
    created_at = {
        (pool, number): at.timestamp() for pool, number, at in live.values_list("pool", "number", "created_at")
    }
    return Outcome([_pool(pool, out, created_at) for pool, out in zip(pools, pools_out(caller, pools), strict=True)])


def down(request: HttpRequest, body: PoolsBody) -> Outcome:
    caller = caller_of(request)
    caller.require_member("bring pools down")
    if body.all:
        pools = [
            one for one in _matching(caller, ["*"]) if caller.may_change(one.owner_id) and one.name != DEFAULT_POOL
        ]
    else:
        pools = [
            one for pattern in body.patterns for one in _matching(caller, [pattern]) or [get_pool(caller, pattern)]
        ]
    warnings = "".join(f"Warning: {loss}\n" for pool in pools for loss in losses.of_pool(caller, pool))
    with writing():  # One transaction, so that no pool is brought down if any is refused.
        for pool in pools:
            actions.bring_down(caller, pool, purge=body.purge)
    done = f"Bringing down pool {listed(pools, 100)}." if pools else "You have no pool to bring down."
    return Outcome(text=warnings + done)


def logs(request: HttpRequest, body: LogsBody) -> Outcome:
    is_setup = body.target == "replica"
    source = Source(pool=body.pool_name, worker=str(body.worker_id) * is_setup, events=not is_setup, tail=body.tail)
    source.require_readable(caller_of(request))
    return Outcome(log=source, follow=body.follow)


def download_logs(request: HttpRequest, body: DownloadLogsBody) -> Outcome:
    caller = caller_of(request)
    pool, targets, files = get_pool(caller, body.pool_name), body.targets or ["controller", "replica"], {}
    if "controller" in targets:
        files["controller.log"] = Source(pool=pool.name, events=True, tail=body.tail)
    if "replica" in targets:
        for number in body.worker_ids or pool.workers.exclude(state=Worker.State.GONE).values_list("number", flat=True):
            files[f"replica-{number}.log"] = source = Source(pool=pool.name, worker=str(number), tail=body.tail)
            source.require_readable(caller)
    folder = downloads.folder_name("pool", pool.name)
    return downloads.prepare(folder, files, folder)


def _matching(caller: Caller, patterns: list[str]) -> list[Pool]:
    pools = visible_pools(caller).filter(job_id=None)  # Job pools are hidden from users.
    return [pool for pool in pools if any(fnmatchcase(pool.name, pattern) for pattern in patterns)]


def _pool(pool: Pool, out: PoolOut, created_at: dict[tuple[int, int], float]) -> dict[str, Any]:
    fixed = pool.min_workers == pool.max_workers
    size = count(pool.max_workers, "worker") if fixed else f"{pool.min_workers} to {pool.max_workers} workers"
    return {
        "name": pool.name,
        "status": POOL_STATUSES.get(out["status"], "NO_REPLICA"),
        "uptime": int(pool.created_at.timestamp()),
        "policy": size if pool.infra else "joined by hand",
        "requested_resources_str": str(part_of(pool.version.spec.tasks[0], named_pool=True)) if pool.version else "-",
        "version": out["version"],
        "active_versions": sorted({worker["version"] for worker in out["workers"] if worker["version"]}),
        "endpoint": None,
        "load_balancing_policy": None,
        "replica_info": [_worker(pool, one, created_at.get((pool.id, one["number"]))) for one in out["workers"]],
    }


def _worker(pool: Pool, worker: WorkerOut, created_at: float | None) -> dict[str, Any]:
    models = [gpu["name"] for gpu in worker["gpus"]]
    gpus = "".join(f", {model}:{models.count(model)}" for model in dict.fromkeys(models))
    return {
        "replica_id": worker["number"],
        "name": worker["name"],
        "status": worker["status"] if worker["status"] in WORKER_STATUSES else "NOT_READY",
        "status_detail": worker["detail"],
        "version": worker["version"] or "-",
        "launched_at": created_at and int(created_at),
        "infra": pool.infra or worker["name"],
        "resources_str": f"{count(worker['cpus'], 'CPU')}, {worker['memory']:.3g} GiB{gpus}",
        "used_by": worker["used_by"],
        "handle": None,
    }
