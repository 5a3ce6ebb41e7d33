"""Creates a volume: a folder on a pool's workers, or a claim in a Kubernetes cluster."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from django.utils import timezone

from pools.access import get_pool_to_launch_in, get_worker
from pools.models import DEFAULT_POOL, Infra, Volume, Worker
from pools.providers.base import ProviderError
from pools.providers.registry import provider_for
from pools.volumes import rules
from pools.workers import server_machine
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, Forbidden, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import split_infra
from users import audit
from users.access import Caller, get_workspace, visible_workspaces
from users.models import DEFAULT_WORKSPACE


@dataclass(frozen=True)
class NewVolume:
    name: str
    type: str | None = None
    workspace: str | None = None
    pool: str | None = None
    worker: str | None = None
    path: str | None = None
    infra: str | None = None
    size: float | None = None
    use_existing: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


def create_volume(caller: Caller, new: NewVolume) -> Volume:
    """Creates a volume, or returns the existing one if it has the same name and settings."""
    caller.require_member("create volumes")
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,51}[a-z0-9])?", new.name):
        raise Refused("name: use up to 53 small letters, digits, . and -, with a letter or digit at each end.")
    kind = new.type or ("k8s-pvc" if new.infra else "shared" if new.path and not new.worker else "folder")
    if kind not in Volume.Type.values:
        raise Refused(f"type: use {listed(Volume.Type.values).replace(' and ', ' or ')}.")
    inapplicable = (
        ("pool", "worker", "path") if kind == Volume.Type.PVC else ("infra", "size", "use_existing", "config")
    )
    for key in (*inapplicable, *["worker"] * (kind == Volume.Type.SHARED)):
        if getattr(new, key):
            raise Refused(f"{key}: a volume of type {kind} has none. Leave it out.")
    pool = None if kind == Volume.Type.PVC else get_pool_to_launch_in(caller, new.pool or DEFAULT_POOL)
    pool_workspace = pool.workspace.name if pool and pool.name != DEFAULT_POOL else None
    fallback = visible_workspaces(caller)[0].name if caller.job_workspace_id else DEFAULT_WORKSPACE
    workspace = get_workspace(caller, new.workspace or pool_workspace or fallback)
    if pool_workspace not in (None, workspace.name):
        raise Refused(f"workspace: pool {pool} belongs to {pool_workspace}, not to {workspace}.")
    volume = Volume(name=new.name, workspace=workspace, owner=caller.user, type=kind, pool=pool, labels=new.labels)
    (_place_in_pool if pool else _place_in_cluster)(caller, volume, new)
    with writing(wake=None):
        if earlier := Volume.objects.filter(workspace=workspace, name=new.name, removed_at=None).first():
            same = (
                "type",
                "pool",
                "worker",
                "infra",
                "size",
                "config",
                "labels",
                "existing",
                *["path"] * volume.existing,
            )
            if earlier.cleanup_job or any(getattr(earlier, key) != getattr(volume, key) for key in same):
                raise Conflict(f"name: workspace {workspace} has another volume {earlier}. Delete it, or rename this.")
            volume = earlier
        else:
            volume.save()
            audit.record(caller, "volume.create", f"{volume} on {rules.location_of(volume)}, at {volume.path}")
    try:
        call_volume_provider(volume, "make_volume")
    except Refused:
        if not earlier:
            with writing(wake=None):
                Volume.objects.filter(id=volume.id).update(removed_at=timezone.now())
        raise
    return volume


def call_volume_provider(volume: Volume, method: Literal["make_volume", "remove_volume"]) -> None:
    """Creates or deletes a Kubernetes volume's claim. Does nothing for a folder."""
    if volume.infra:
        try:
            getattr(provider_for(volume.infra), method)(volume)
        except ProviderError as error:
            raise Conflict(f"infra: {volume.infra}: {error}") from None


def _place_in_pool(caller: Caller, volume: Volume, new: NewVolume) -> None:
    pool = volume.pool
    assert pool
    if pool.down_requested_at:
        raise Conflict(f"pool: {pool} is being brought down.")
    if pool.name == DEFAULT_POOL and not volume.workspace.allows_infra("local"):
        raise Forbidden(f"pool: workspace {volume.workspace} may not use local infra, which includes `default`.")
    volume.path, volume.existing = f"volumes/{volume.key}", bool(new.path)
    if new.path or volume.type == Volume.Type.SHARED:
        if not rules.may_name_path(caller, pool):
            raise Forbidden("path: only an admin, or the owner of a pool whose machines joined by hand, may name one.")
        volume.path = posixpath.normpath("/" + (new.path or "").strip().lstrip("/"))
        if not (new.path or "").strip().startswith("/") or volume.path == "/" or not volume.path.isprintable():
            raise Refused("path: give the absolute path of a folder, such as /mnt/shared.")
    if volume.type == Volume.Type.FOLDER:
        workers = list(pool.workers.filter(infra="").exclude(state=Worker.State.GONE)[:2])
        if pool.infra:
            raise Refused(f"pool: a folder is lost when a worker of {pool} is replaced. Give a path that all share.")
        if not new.worker and len(workers) != 1:
            raise Refused(f"worker: name the one that will hold the volume. `skyweb pool status {pool}` lists them.")
        volume.worker = get_worker(pool, new.worker) if new.worker else workers[0]
        if rules.is_lost(volume):
            raise Refused(f"worker: {volume.worker} is gone.")
        if volume.worker.removal_requested_at:
            raise Conflict(f"worker: {volume.worker} is being removed.")
        if volume.worker.admins_only and not caller.is_admin:
            raise Forbidden(server_machine.refusal())


def _place_in_cluster(caller: Caller, volume: Volume, new: NewVolume) -> None:
    kind, name = split_infra(new.infra or "k8s")
    rows = Infra.objects.filter(kind="kubernetes") if kind.lower() in ("k8s", "kubernetes") else []
    found = [str(row) for row in rows if name in ("", row.name) and volume.workspace.allows_infra(str(row))]
    if len(found) != 1:
        raise Refused("infra: name one Kubernetes infra that the workspace may use, as k8s/NAME. See `skyweb infra`.")
    if new.use_existing:
        caller.require_admin("use a claim that skyweb did not make")
    elif not new.size:
        raise Refused("size: a new claim needs one, such as 100Gi.")
    volume.infra, volume.path = found[0], f"/skyweb-volumes/{volume.name}"
    volume.size, volume.existing, volume.config = new.size, new.use_existing, new.config
