"""Foreign machines: those that have this deployment's name prefix, but that another copy of the server may be using.

A worker's row is committed before its machine is requested, and is never deleted. So a machine that no row names was
created by another copy: the server that was backed up, a server restored from it, or this server before a rollback.
"""

from collections.abc import Collection

from django.db.models import QuerySet
from django.utils import timezone

from pools.models import ForeignMachine, Worker
from pools.provisioning import queries
from skyweb.base.database import writing
from skyweb.base.errors import NotFound
from users import audit
from users.access import Caller


def record_unused(infra: str, host: str, unused: Collection[str]) -> set[str]:
    """Updates the host's `ForeignMachine` rows. `unused` must name all of its machines that no worker uses.

    Returns the machines to delete: this server's own orphans, and foreign machines whose removal an admin requested.
    """
    numbers = [number for name in unused if (number := name.rpartition("-")[2]).isdecimal() and len(number) < 19]
    ours = queries.machine_names(id__in=numbers, inherited=False).keys() & unused if numbers else set()
    prefix, recorded = queries.name_prefix(), ForeignMachine.objects.filter(infra=infra, host=host)
    found = {name for name in unused if name.startswith(prefix)} - ours
    requests = dict(recorded.values_list("name", "removal_requested_at"))
    if found != requests.keys():
        with writing(wake=None):
            recorded.exclude(name__in=found).delete()
            new = [ForeignMachine(infra=infra, host=host, name=name) for name in found - requests.keys()]
            ForeignMachine.objects.bulk_create(new, ignore_conflicts=True)
    return ours | {name for name in found if requests.get(name)}


def record_removed(infra: str, host: str, name: str) -> None:
    with writing(wake=None):
        ForeignMachine.objects.filter(infra=infra, host=host, name=name).delete()


def hosts_with_removals() -> set[tuple[str, str]]:
    return set(ForeignMachine.objects.exclude(removal_requested_at=None).values_list("infra", "host"))


def visible(caller: Caller) -> QuerySet[ForeignMachine]:
    return ForeignMachine.objects.order_by("id") if caller.is_admin else ForeignMachine.objects.none()


def request_removal(caller: Caller, name: str) -> None:
    """The admin confirms that no other server needs the machine. The provisioner then deletes it, with its jobs."""
    caller.require_admin("remove another server's machines")
    with writing(wake=None):
        if not ForeignMachine.objects.filter(name=name).update(removal_requested_at=timezone.now()):
            raise NotFound(f"No foreign machine is named {name!r}. `skyweb infra list` shows those that are.")
        audit.record(caller, "machine.remove", name)


def mark_all_inherited() -> None:
    """After a restore, sets `Worker.inherited`, so that no machine is deleted until its agent connects here."""
    made = Worker.objects.exclude(infra="").exclude(machine_state=Worker.MachineState.GONE)
    made.update(inherited=True)
    # Workers that had not joined by the time of the backup are marked gone. Any that joined later is recreated from its
    # receipt when its agent connects.
    unjoined = made.filter(token_digest=None)
    unjoined.update(state=Worker.State.GONE, machine_state=Worker.MachineState.GONE, gone_at=timezone.now())
