"""Retention's records of what each job and worker has left behind. See jobs/retention/job_data.py."""

from collections.abc import Collection

from django.db import models
from django.db.models import F, Q, QuerySet, Sum
from django.utils import timezone

from skyweb.base.errors import Removed

NOTICE_SUBJECTS = {  # Inventory name -> the start of the message that tells users that retention has removed the data.
    "logs": "The log of job {} was",
    "samples": "The charts of job {} were",
    "outputs": "The output of job {} was",
    "setup logs": "This worker's setup log was",
}


class Inventory(models.Model):
    """The running total for one kind of data, such as logs, so that retention need not measure it all again."""

    name = models.CharField(max_length=20, primary_key=True)
    last_key = models.PositiveBigIntegerField(
        default=0, help_text="The id of the last job or worker that was recorded."
    )
    size = models.BigIntegerField(default=0, help_text="Bytes of recorded data that have not been removed.")

    def __str__(self) -> str:
        return self.name


class Leftover(models.Model):
    """One job's or worker's data in one inventory. `key` is the job or worker id.

    After the data is removed, the row may be kept so that readers can be told when that happened.
    """

    inventory = models.ForeignKey(Inventory, models.CASCADE, related_name="leftovers", db_index=False)
    key = models.PositiveBigIntegerField()
    ended_at = models.DateTimeField(null=True, blank=True, help_text="Empty while the data may still grow.")
    size = models.PositiveBigIntegerField(default=0)
    removed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["key", "inventory"], name="one_leftover_per_key")]
        indexes = [
            models.Index(fields=["inventory", "ended_at", "key"], condition=Q(removed_at=None), name="leftovers")
        ]

    def __str__(self) -> str:
        return f"{self.inventory_id} of {self.key}"


def removal_notices(key: int, *inventories: str) -> dict[str, str]:
    """Returns a message, by inventory, for each kind of this job's or worker's data that retention has removed."""
    found = Leftover.objects.filter(key=key, inventory__in=inventories).exclude(removed_at=None)
    return {
        name: f"{NOTICE_SUBJECTS[name].format(key)} removed on {at:%Y-%m-%d}, by this server's retention limits."
        for name, at in found.values_list("inventory", "removed_at")
    }


def require_not_removed(key: int, inventory: str) -> None:
    if notice := removal_notices(key, inventory).get(inventory):
        raise Removed(notice)


def mark_removed(inventory: str, keys: Collection[int], with_notice: bool) -> None:
    """Records that these jobs' or workers' data is removed, and subtracts its size from the inventory's total.

    With `with_notice`, the Leftover rows are kept so that users can be told of the removal. Otherwise they are deleted.
    Repeating the call changes nothing. Call it inside a `writing()` transaction, so that the rows and the total change
    together.
    """
    present = _subtract(inventory, keys)
    present.update(removed_at=timezone.now()) if with_notice else present.exclude(ended_at=None).delete()


def mark_changed(inventory: str, keys: Collection[int]) -> None:
    """Makes retention measure these jobs' data again. Call it inside the `writing()` transaction that changes it."""
    if not (found := Inventory.objects.filter(name=inventory).first()):
        return
    _subtract(inventory, keys).update(ended_at=None)
    # A job whose data was removed keeps its row, and with it the notice. Retention has yet to reach the higher keys.
    unmeasured = [Leftover(inventory=found, key=key) for key in keys if key <= found.last_key]
    Leftover.objects.bulk_create(unmeasured, ignore_conflicts=True)


def _subtract(inventory: str, keys: Collection[int]) -> QuerySet[Leftover]:
    """Takes the sizes of these keys out of the inventory's total, and returns their rows."""
    present = Leftover.objects.filter(inventory=inventory, key__in=keys, removed_at=None)
    counted = present.exclude(ended_at=None).aggregate(all=Sum("size", default=0))["all"]
    Inventory.objects.filter(name=inventory).update(size=F("size") - counted)
    return present
