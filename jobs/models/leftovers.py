"""What retention has removed, for those who come to read it."""

from collections.abc import Collection

from django.db.models import F, Sum
from django.utils import timezone

from jobs.models import Inventory, Leftover
from skyweb.base.errors import Removed

SUBJECTS = {  # By inventory.
    "logs": "The log of job {} was",
    "samples": "The charts of job {} were",
    "outputs": "The output of job {} was",
    "setup logs": "This worker's setup log was",
}


def notices(key: int, *inventories: str) -> dict[str, str]:
    """A sentence for each of the inventories in which that job's or worker's leftover is gone."""
    found = Leftover.objects.filter(key=key, inventory__in=inventories).exclude(removed_at=None)
    return {
        inventory: f"{SUBJECTS[inventory].format(key)} removed on {at:%Y-%m-%d}, by this server's retention limits."
        for inventory, at in found.values_list("inventory", "removed_at")
    }


def require_kept(key: int, inventory: str) -> None:
    if notice := notices(key, inventory).get(inventory):
        raise Removed(notice)


def strike(inventory: str, keys: Collection[int], with_notice: bool) -> None:
    """Call it inside `writing`. Striking twice changes nothing."""
    kept = Leftover.objects.filter(inventory=inventory, key__in=keys, removed_at=None).exclude(ended_at=None)
    Inventory.objects.filter(name=inventory).update(size=F("size") - kept.aggregate(all=Sum("size", default=0))["all"])
    kept.update(removed_at=timezone.now()) if with_notice else kept.delete()
