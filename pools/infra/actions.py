"""Adds, checks and removes infra, and maps cloud and GPU names to pools."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.db.models import Q
from django.utils import timezone

from pools import actions
from pools.access import refuse_job_pool
from pools.infra import stock
from pools.models import LOCAL, ForeignMachine, Infra, Pool, PoolVersion, Worker
from pools.providers.base import Finding, ProviderError, placed_workers
from pools.providers.registry import class_of, credentials_of, provider_for, require_kind, require_library
from pools.workers import server_files
from skyweb.base.database import writing
from skyweb.base.errors import Conflict, NotFound, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import SpecError, split_infra
from skyweb.spec.yaml_tree import Loader, read_source
from users import audit
from users.access import Caller
from users.encryption import seal

INFRA_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
MAX_MAPPED_NAMES = 50


@dataclass(frozen=True)
class Option:
    """An option of one kind of infra. The CLI's flags and the page's form are generated from these."""

    name: str
    type: str  # A JSON Schema type, such as "string" or "array".
    help: str
    default: Any
    required: bool
    secret: bool
    file: bool  # Whether the value is the contents of a file.


def save_infra(caller: Caller, kind: str, name: str, options: dict[str, Any], replace: bool = True) -> Infra:
    """Adds an infra, or replaces the options of the infra with that name. Omitted credentials keep their values."""
    caller.require_admin("set up infra")
    if not replace and Infra.objects.filter(kind=kind, name=name).exists():
        raise Conflict(
            f"name: {kind}/{name} exists. Edit it on the Infra page, or add `--replace`: options that are left out"
            " then go back to their defaults."
        )
    options = checked_options(kind, name, options)
    credentials = {one.name: options.pop(one.name) for one in options_of(kind) if one.secret and one.name in options}
    with writing():
        infra = Infra.objects.filter(name=name).first() or Infra(kind=kind, name=name)
        infra.options, infra.sealed_options = options, seal(credentials) if credentials else ""
        infra.stock, infra.stock_at, infra.stock_error = None, None, ""
        infra.save()
        # Forget foreign machines on hosts that the infra no longer has, since those hosts will never be listed again.
        if hosts := class_of(kind)(str(infra), options).hosts():
            ForeignMachine.objects.filter(infra=str(infra)).exclude(host__in=hosts).delete()
        audit.record(caller, "infra.save", str(infra))
    server_files.hide()  # The options may name a key file.
    return infra


def checked_options(kind: str, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Validates the name and options, and returns the options to store, including credentials. Raises Refused."""
    require_library(kind)
    if not INFRA_NAME.fullmatch(name) or name == LOCAL:
        raise Refused(f"name: {name!r} cannot name an infra. Use up to 63 letters, digits and `-_.`, and not `local`.")
    if other := Infra.objects.filter(name__iexact=name).exclude(kind=kind, name=name).first():
        raise Conflict(f"name: {name} is taken by {other}. Choose another.")
    if not isinstance(options := options or {}, dict):
        raise Refused("options: must be a mapping.")
    if current := Infra.objects.filter(name=name).first():
        with suppress(Refused):
            options = credentials_of(current) | options
    for option in options_of(kind):
        if option.type == "object" and isinstance(text := options.get(option.name), str):
            try:
                options = options | {option.name: _read_mapping(text, option.name, "")}
            except SpecError as error:
                raise Refused(str(error)) from None
    options = class_of(kind).clean(options)
    provider = class_of(kind)(f"{kind}/{name}", options)
    hosts, field = provider.hosts(), "regions" if provider.elastic else "hosts"
    if hosts and (affected := list(placed_workers().filter(infra=f"{kind}/{name}").exclude(host__in=hosts))):
        raise Conflict(
            f"{field}: {listed(sorted({worker.host for worker in affected}))} cannot be dropped while it has worker"
            f" {listed(affected)}. Shrink the pool and remove that worker first."
        )
    return options


def options_of(kind: str) -> list[Option]:
    schema, found = require_kind(kind).declared.model_json_schema(), []
    for name, given in schema["properties"].items():
        one = given | next(iter(given.get("anyOf", [])), {})
        flags = (bool(flag) for flag in (name in schema.get("required", []), one.get("secret"), one.get("file")))
        found.append(Option(name, one.get("type", "string"), one.get("description", ""), one.get("default"), *flags))
    return found


def map_pool(caller: Caller, pool: Pool, names: Sequence[str]) -> list[str]:
    """Sets `Pool.stands_for`: the infra pins and GPU names that route a job to the pool."""
    caller.require_admin("map clouds and GPU names to a pool")
    refuse_job_pool(pool)
    if len(names) > MAX_MAPPED_NAMES:
        raise Refused(f"names: a pool stands for at most {MAX_MAPPED_NAMES}.")
    if bad := [name for name in names if not re.fullmatch(r"[A-Za-z0-9][\w./-]{0,99}", name.strip())]:
        raise Refused(
            f"names: {bad[0][:100]!r} is neither a pin, like gcp or aws/us-east-1, nor a GPU's name, like A100."
        )
    mapped = sorted({re.sub("^k8s(?=/|$)", "kubernetes", name.strip().lower().rstrip("/")) for name in names})
    with writing():
        Pool.objects.filter(id=pool.id).update(stands_for=mapped)
        actions.record_event(
            caller, pool, "pool.map", f"It now stands for {listed(mapped, MAX_MAPPED_NAMES) or 'nothing else'}."
        )
    return mapped


def import_node_pools(
    caller: Caller, source: str | bytes, file: str, name: str | None = None, extra: dict[str, Any] | None = None
) -> list[Infra]:
    """Saves each entry of SkyPilot's ssh_node_pools.yaml as an SSH infra, or only the entry `name`."""
    caller.require_admin("set up infra")
    found = read_node_pools(source, file)
    if not found or (name and name not in found):
        raise Refused(
            f"{file} has no {f'entry {name!r}' if name else 'entries'}. Write `NAME:`, and `hosts:` under it."
        )
    saved = []
    with writing():
        for key in [name] if name else found:
            if not isinstance(found[key], dict):
                raise Refused(f"{file}: {key}: must be a mapping with `hosts:` in it.")
            try:
                saved.append(save_infra(caller, "ssh", key, found[key] | (extra or {})))
            except Refused as error:
                raise type(error)(f"{file}: {key}: {error}") from None
    return saved


def check_infra(caller: Caller, name: str) -> list[Finding]:
    caller.require_admin("check infra")
    provider = provider_for(name if name == LOCAL else str(get_infra(name)))
    try:
        with stock.check_slot(), stock.wrap_errors(provider):
            findings = provider.check()
    except ProviderError as error:
        return [Finding(provider.infra, False, str(error))]
    stock.refresh(Infra.objects.filter(name=split_infra(provider.infra).name))
    return findings


def remove_infra(caller: Caller, name: str) -> None:
    caller.require_admin("remove infra")
    with writing():
        infra = get_infra(name)
        require_unused(infra)
        # Any machines still recorded on this infra belong to purged workers. Mark them gone, or the provisioner would
        # keep trying to delete them through an infra that no longer exists.
        left = Worker.objects.filter(infra=str(infra)).exclude(machine_state=Worker.MachineState.GONE)
        left.update(machine_state=Worker.MachineState.GONE, gone_at=timezone.now())
        ForeignMachine.objects.filter(infra=str(infra)).delete()
        infra.delete()
        audit.record(caller, "infra.remove", str(infra))


def require_unused(infra: Infra) -> None:
    # A pool that is moving to another infra still counts: if the move fails, it creates workers of its
    # `serving_version` on this infra again.
    pools = {*Pool.objects.filter(Q(infra=str(infra)) | Q(serving_version__infra=str(infra)), removed_at=None)}
    pools |= {worker.pool for worker in placed_workers().filter(infra=str(infra))}
    versions = PoolVersion.objects.filter(pool__removed_at=None, pool__job_id__isnull=False).select_related("pool")
    pools |= {one.pool for one in versions if any(source["infra"] == str(infra) for source in one.sources)}
    if pools:
        raise Conflict(f"Pool {listed(sorted(map(str, pools)))} is on {infra}. Bring it down first.")


def get_infra(name: str) -> Infra:
    if infra := Infra.objects.filter(name=split_infra(name).name or name).first():
        return infra
    raise NotFound(f"No infra named {name!r} has been added. `skyweb infra list` shows what has.")


def read_node_pools(source: str | bytes, file: str) -> dict[str, Any]:
    return _read_mapping(source, file, ", with a name for each set of hosts")


def _read_mapping(source: str | bytes, file: str, shape_hint: str) -> dict[str, Any]:
    loader = Loader(read_source(source, file), file)
    documents = loader.documents()
    for first, second in loader.repeats:
        raise Refused(f"{file}: lines {first.line} and {second.line} give the same key. Keep one.")
    found = documents[0].plain() if documents else {}
    if not isinstance(found, dict) or len(documents) > 1:
        raise Refused(f"{file} must be one mapping{shape_hint}.")
    return found
