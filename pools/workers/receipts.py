"""Receipts: database rows that a worker stores, and returns to a server restored from a backup that lacks them.

A receipt is encrypted and signed, so a worker can neither read nor forge it. It holds each row as columns by name, so
it can still be read after a migration.
"""

import base64
import json
import zlib
from datetime import datetime, timedelta
from functools import cache
from typing import Any, TypeVar

from cryptography.fernet import Fernet, InvalidToken
from django.db.models import Model, Q

from pools.models import Deployment, ForeignMachine, Pool, PoolEvent, PoolVersion, Worker
from users.models import Role, User, Workspace

Row = TypeVar("Row", bound=Model)
Columns = dict[str, Any]

MAX_LENGTH = 400_000  # Characters. An allocation's receipt and its submission's must fit in one message.
COMPRESS_ABOVE = 1000  # Bytes.
# How long after a restore receipts are accepted. It is limited because anyone with a backup has the key, and could
# forge them.
ACCEPTED_FOR = timedelta(days=7)
WORKER_COLUMNS = (
    *("id", "pool_id", "name", "number", "created_at", "infra", "on_server", "token_digest", "version_id", "abilities"),
    *("host", "plan", "machine_name", "offer", "alternative", "spot", "hourly_cost", "made_at", "joined_at"),
)
# What an apply or a rollback changes along with the version: in the pool, and in the versions that are in use.
VERSION_COLUMNS = ("version_id", "version_since", "serving_version_id", "infra", "health_check", "health_interval")
REPLACED_COLUMNS = ("fate", "serves_up_to", "health_check", "health_interval")
ABANDONED = PoolVersion.Fate.ABANDONED


def seal(key: str, content: dict[str, Any]) -> str:
    """Returns the receipt, or an empty string if it would be longer than MAX_LENGTH."""
    data = json.dumps(content, default=str, separators=(",", ":")).encode()
    text = _cipher(key).encrypt(zlib.compress(data, 1) if len(data) > COMPRESS_ABOVE else data).decode()
    return text if len(text) <= MAX_LENGTH else ""


def accepted_key(now: datetime) -> str:
    """The key for reading receipts. Empty unless the server was recently restored, or is still catching up."""
    accepting = Q(restored_at__gt=now - ACCEPTED_FOR) | Q(catching_up_since__isnull=False)
    return Deployment.objects.filter(accepting).values_list("receipt_key", flat=True).first() or ""


def unseal(key: str, text: str) -> dict[str, Any]:
    """Returns a receipt's content, or an empty dict if it was not sealed with this key."""
    if not key:
        return {}
    try:
        data = _cipher(key).decrypt(text.encode(errors="replace"))
    except InvalidToken:
        return {}
    return json.loads(data if data.startswith(b"{") else zlib.decompress(data))


def columns_of(row: Model) -> Columns:
    """The row's columns by name. To save space, a column is left out if it has its default and that is empty or 0."""
    values = row.__dict__
    return {name: values[name] for name, default in _defaults(type(row)).items() if values[name] != default}


def row_from(model: type[Row], columns: Columns) -> Row:
    """Builds an unsaved row from the result of `columns_of`.

    If the row refers to a user or workspace that the backup lacks, a placeholder is created. An optional reference to
    a missing pool or version becomes null.
    """
    row = model()
    fields: list[Any] = [field for field in model._meta.concrete_fields if field.attname in columns]
    for field in fields:
        value = field.to_python(columns[field.attname])
        other = field.related_model
        if other in (User, Workspace) and value and not other.objects.filter(id=value).exists():
            _create_placeholder(other, value)
        elif other in (Pool, PoolVersion) and field.null and not other.objects.filter(id=value or 0).exists():
            value = None
        setattr(row, field.attname, value)
    return row


def describe_pool(pool: Pool, version_id: int | None) -> dict[str, Any]:
    """The pool's row and its versions in use (for a job pool, all versions), in the form that `restore_pool` takes."""
    wanted = Q() if pool.job_id else Q(id__in=[version_id, pool.version_id, pool.serving_version_id])
    versions = pool.versions.filter(wanted) if pool.job_id or pool.version_id else ()
    described: dict[str, Any] = {"row": columns_of(pool), "versions": [columns_of(version) for version in versions]}
    if pool.highest_version > 1:
        described["abandoned"] = list(pool.versions.filter(fate=ABANDONED).values_list("id", flat=True))
    return described


def restore_pool(described: dict[str, Any]) -> None:
    """Adds the pool if it was made after the backup, and the applies and rollbacks that came after it."""
    columns = described["row"]
    if is_new := not Pool.objects.filter(id=columns["id"]).exists():
        pool = row_from(Pool, columns)
        if Pool.objects.filter(name=pool.name, removed_at=None).exists():
            pool.name = f"{pool.name[:40]}-{pool.id}"
        pool.save(force_insert=True)
        PoolEvent.objects.create(pool=pool, message="Made after the backup, and brought back by a worker.")
    pools = Pool.objects.filter(id=columns["id"])
    for version in sorted(described["versions"], key=lambda one: one["number"]):
        if not PoolVersion.objects.filter(pool=columns["id"], number=version["number"]).exists():
            row_from(PoolVersion, version).save(force_insert=True)
            pools.filter(highest_version__lt=version["number"]).update(highest_version=version["number"])
            if "version_since" not in columns:  # It is a job pool, or an earlier release applied its file.
                pools.filter(version__number__lt=version["number"], version_since=None).update(
                    version=version["id"], infra=version.get("infra", "")
                )
    if is_new:
        pools.update(version=columns.get("version_id"), serving_version=columns.get("serving_version_id"))
    if "version_since" in columns:
        _restore_current_version(pools.get(), described)


def _restore_current_version(pool: Pool, described: dict[str, Any]) -> None:
    """Workers report in any order, and some hold old receipts, so the latest change of version wins."""
    known = row_from(Pool, {name: described["row"][name] for name in VERSION_COLUMNS if name in described["row"]})
    assert known.version_since
    if known.version_id and not (pool.version_since and pool.version_since >= known.version_since):
        if pool.version_id != known.version_id:
            PoolEvent.objects.create(pool=pool, message=f"Changed to {known.version} after the backup.")
        for name in VERSION_COLUMNS:
            setattr(pool, name, getattr(known, name))
        pool.highest_version = max(pool.highest_version, described["row"].get("highest_version", 0))
        pool.save()
        for columns in described["versions"]:
            row = row_from(PoolVersion, columns)
            pool.versions.filter(id=row.id).update(**{name: getattr(row, name) for name in REPLACED_COLUMNS})
    if pool.version:
        abandoned = Q(id__in=described.get("abandoned", ())) | Q(number__gt=pool.version.number)
        pool.versions.filter(abandoned).exclude(id=pool.version.id).update(fate=ABANDONED, serves_up_to=None)


def for_workers(key: str, workers: list[Worker]) -> dict[int, str]:
    """A receipt of each worker's row, by worker id. It includes the pool too, unless that would exceed MAX_LENGTH."""
    describe = cache(describe_pool)
    receipts = {}
    for worker in workers:
        content = {"worker": {name: getattr(worker, name) for name in WORKER_COLUMNS}}
        pool = describe(worker.pool, worker.version_id)
        receipts[worker.id] = seal(key, content | {"pool": pool}) or seal(key, content)
    return receipts


def restore_worker(receipt: str, token_digest: str, now: datetime) -> Worker | None:
    """Recreates a worker that joined after the backup was made. Returns None if the receipt cannot be used.

    Of a worker that the backup has, it restores only the pool's version.
    """
    content = unseal(accepted_key(now), receipt)
    if content.get("worker", {}).get("token_digest") != token_digest:
        return None
    known = Worker.objects.filter(id=content["worker"]["id"]).first()
    if known and known.token_digest == token_digest and "version_since" in content.get("pool", {}).get("row", ()):
        restore_pool(content["pool"])
    if known and (known.token_digest or not known.inherited):
        return None
    if "pool" in content:
        restore_pool(content["pool"])
    worker = row_from(Worker, content["worker"])
    if not Pool.objects.filter(id=worker.pool_id, removed_at=None).exists() or (worker.infra and not worker.version_id):
        return None
    if Worker.objects.filter(pool=worker.pool_id, name=worker.name).exclude(state=Worker.State.GONE).exists():
        worker.name = f"{worker.name[:80]}-{worker.id}"
    if worker.infra:
        worker.machine_state, worker.made_at = Worker.MachineState.UP, worker.made_at or worker.created_at
    # Assume READY for now. The worker's journal will show whether the pool's setup has run.
    worker.state, worker.unreported = Worker.State.READY, True
    worker.save()
    ForeignMachine.objects.filter(name=worker.machine_name).delete()
    message = f"Worker {worker} had joined after the backup, and is back."
    PoolEvent.objects.create(pool_id=worker.pool_id, worker=worker, message=message)
    return worker


def _create_placeholder(model: type[Model], key: int) -> None:
    """Creates an inactive user or a private workspace with no members, so that nobody gains access."""
    if model is User:
        User.objects.create(id=key, username=f"restored-{key}", role=Role.USER, is_active=False)
    else:
        Workspace.objects.create(id=key, name=f"restored-{key}", private=True)


@cache
def _cipher(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(bytes.fromhex(key)))


@cache
def _defaults(model: type[Model]) -> dict[str, Any]:
    """The value at which `columns_of` leaves out each column: its default, if that is empty or 0.

    Other defaults become NotImplemented, which equals no value, because a later release may change them.
    """
    defaults = {field.attname: field.get_default() for field in model._meta.concrete_fields}
    return {name: NotImplemented if default else default for name, default in defaults.items()}
