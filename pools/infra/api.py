"""The REST API for infra, foreign machines and available GPUs."""

from collections import Counter
from datetime import datetime
from typing import Any

from django.http import HttpRequest
from ninja import Field, Query, Router, Schema, Status

from pools.access import get_pool, visible_pools
from pools.infra import actions
from pools.infra.availability import Availability, available, visible_infra
from pools.models import LOCAL
from pools.providers.base import Finding, placed_workers
from pools.providers.registry import class_of, kinds, provider_for
from pools.provisioning import foreign
from skyweb.base.web.fields import Body, Name, Text
from skyweb.base.web.paging import ShortPaging
from skyweb.spec.values import split_infra
from users.access import Caller, caller_of, visible_workspaces

router = Router(tags=["infra"])


class InfraIn(Body):
    kind: Text
    options: dict[str, Any] = Field(description="See /infra-kinds. An omitted credential keeps its value.")
    replace: bool = Field(True, description="If false, a name that is taken is refused.")


class NodePoolsIn(Body):
    yaml: str = Field(description="The text of an ssh_node_pools.yaml.")
    file_name: Text = "ssh_node_pools.yaml"
    name: Name | None = Field(None, description="Import only the entry with this name.")
    options: dict[str, Any] = Field({}, description="Added to each entry.")


class InfraOut(Schema):
    infra: str = Field(description="KIND/NAME or `local`, as written in a pool file.")
    name: str
    hosts: int
    workers: int
    max_workers: int | None
    pools: list[str]
    options: dict[str, Any] | None = Field(description="Null except for admins. Credentials are never included.")


class ForeignMachineOut(Schema):
    name: str
    infra: str
    host: str
    found_at: datetime
    removal_requested_at: datetime | None


class InfraList(Schema):
    infra: list[InfraOut]
    stands_for: dict[str, list[str]] = Field(description="The clouds and GPU names mapped to each pool.")
    foreign_machines: list[ForeignMachineOut] = Field(
        description="Machines that another copy of this server may be using. Only admins see them."
    )
    next: str | None = None


class StandsFor(Body):
    names: list[Text]


class InfraCheck(Schema):
    infra: str
    ok: bool
    findings: list[Finding]


@router.get("/infra", response=InfraList)
def list_infra(request: HttpRequest, paging: Query[ShortPaging]) -> InfraList:
    whole = listing(caller_of(request))
    return whole.model_copy(update=paging.page("infra", whole.infra))


@router.post("/infra", response={201: InfraList})
def import_node_pools(request: HttpRequest, body: NodePoolsIn) -> Status[InfraList]:
    """Sets up SSH infra from SkyPilot's ssh_node_pools.yaml. If any entry is invalid, none is saved.

    An entry replaces the options of an infra that has its name.
    """
    saved = actions.import_node_pools(caller_of(request), body.yaml, body.file_name, body.name, body.options)
    return Status(201, listing(caller_of(request), list(map(str, saved))))


@router.put("/infra/{name}", response=InfraOut)
def set_infra(request: HttpRequest, name: Text, body: InfraIn) -> InfraOut:
    """Adds the infra, or replaces its options: those that are left out go back to their defaults."""
    saved = actions.save_infra(caller_of(request), body.kind, name, body.options, body.replace)
    return listing(caller_of(request), [str(saved)]).infra[0]


@router.post("/infra/{name}/check", response=InfraCheck)
def check_infra(request: HttpRequest, name: Text) -> InfraCheck:
    """Tests the infra's credentials and permissions, and whether workers could reach the server. Creates nothing."""
    findings = actions.check_infra(caller_of(request), name)
    label = name if name == LOCAL else str(actions.get_infra(name))
    return InfraCheck(infra=label, ok=all(finding.ok for finding in findings), findings=findings)


@router.delete("/infra/{name}", response={204: None})
def remove_infra(request: HttpRequest, name: Text) -> Status[None]:
    actions.remove_infra(caller_of(request), name)
    return Status(204, None)


@router.delete("/foreign-machines/{name}", response={202: None})
def remove_foreign_machine(request: HttpRequest, name: Text) -> Status[None]:
    """Deletes the machine, which kills whatever runs on it. It stays listed until it is gone."""
    foreign.request_removal(caller_of(request), name)
    return Status(202, None)


@router.get("/infra-kinds", response=dict[str, list[actions.Option]])
def list_infra_kinds(request: HttpRequest) -> dict[str, list[actions.Option]]:
    """The options that each kind of infra takes."""
    return {kind: actions.options_of(kind) for kind in kinds()}


@router.put("/pools/{pool}/stands-for", response=StandsFor)
def map_pool(request: HttpRequest, pool: Text, body: StandsFor) -> StandsFor:
    """A job that names one of these clouds goes to the pool. Each of these GPU names matches any GPU in the pool."""
    caller = caller_of(request)
    caller.require_admin("map clouds and GPU names to a pool")
    return StandsFor(names=actions.map_pool(caller, get_pool(caller, pool), body.names))


@router.get("/gpus", response=Availability)
def list_gpus(request: HttpRequest, gpu: Text = "") -> Availability:
    """First refreshes each cluster's count of free GPUs if it is over 10 s old, and waits up to 5 s for that."""
    return available(caller_of(request), gpu.strip()[:100])


def listing(caller: Caller, names: list[str] | None = None) -> InfraList:
    """The infra that the caller may see, or only those in `names`."""
    pools = list(visible_pools(caller))
    workers = Counter(
        placed_workers().filter(pool__workspace__in=visible_workspaces(caller)).values_list("infra", flat=True)
    )
    # These providers get no credentials, so that an infra whose credentials cannot be decrypted is still listed.
    providers = [provider_for(LOCAL), *(class_of(row.kind)(str(row), row.options) for row in visible_infra(caller))]
    return InfraList(
        infra=[
            InfraOut(
                infra=provider.infra,
                name=split_infra(provider.infra).name or provider.infra,
                hosts=0 if provider.elastic else len(provider.hosts()),
                workers=workers[provider.infra],
                max_workers=provider.max_workers if provider.elastic else None,
                pools=[pool.name for pool in pools if pool.infra == provider.infra],
                options=provider.options if caller.is_admin else None,
            )
            for provider in providers
            if names is None or provider.infra in names
        ],
        stands_for={pool.name: pool.stands_for for pool in pools if pool.stands_for},
        foreign_machines=[ForeignMachineOut.from_orm(machine) for machine in foreign.visible(caller)],
    )
