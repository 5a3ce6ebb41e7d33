"""Retention sources for the data that jobs and workers leave behind: logs, samples, outputs and events.

Each job's data is measured once, after the job ends, and recorded as a `Leftover`. The `Inventory` holds the total
size. So a round of retention reads only jobs that are new, unfinished or old enough to delete. Files are deleted before
their `Leftover` is marked as removed, so the next round completes a deletion that a crash interrupted.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from django.db.models import Count, F, Q, QuerySet
from django.utils import timezone

from jobs.log_stores import registry as log_stores
from jobs.logs import files as log_files
from jobs.models import Allocation, Event, Inventory, Job, Leftover, Snapshot, Submission, UnsavedOutput
from jobs.models.retention import NOTICE_SUBJECTS, mark_changed, mark_removed
from jobs.monitoring import samples
from jobs.outputs import space
from jobs.retention.sources import BATCH, ROW_BYTES, Item, RetentionSource
from jobs.states import UNFINISHED
from jobs.storage import chunks
from jobs.storage.chunks import Scope
from pools.models import Worker
from skyweb.base.database import writing
from skyweb.base.db import bulk
from skyweb.protocol import LIVE


class InventorySource(RetentionSource):
    """A retention source whose sizes are recorded in an `Inventory`. Its keys are ids of `model`: jobs or workers."""

    model: Any = Job

    def __init__(self, name: str) -> None:
        self.name = name

    def measure(self, keys: Collection[int]) -> dict[int, int]:
        """Returns the size in bytes of the data of each job or worker in `keys`, by id."""
        raise NotImplementedError

    def erase(self, keys: list[int]) -> None:
        raise NotImplementedError

    def ended(self, keys: list[int]) -> dict[int, datetime]:
        """Returns, by id, the end time of each job in `keys` whose data can no longer grow.

        A job with a live allocation is left out: a callback, or a node on a lost worker, may write after the job ends.
        """
        live = Allocation.objects.filter(job__in=keys).values_list("job", "observed")
        busy = {job_id for job_id, observed in live if observed in LIVE}
        return {key: at for key, at in Job.objects.filter(id__in=set(keys) - busy).values_list("id", "ended_at") if at}

    def needed(self) -> set[int]:
        """Returns the ids of jobs whose data must be kept at any age, because an unfinished job depends on them."""
        unfinished = Job.objects.filter(status__in=UNFINISHED).values("submission")
        return set(Submission.after.through.objects.filter(submission__in=unfinished).values_list("job", flat=True))

    def refresh(self) -> Iterator[None]:
        with writing(wake=None):
            last = Inventory.objects.get_or_create(name=self.name)[0].last_key
        growing = list(self._remaining().filter(ended_at=None).values_list("key", flat=True))
        for start in range(0, len(growing), BATCH):
            if ended := self.ended(growing[start : start + BATCH]):
                self._record(list(ended), ended)
            yield
        while keys := list(self.model.objects.filter(id__gt=last).order_by("id").values_list("id", flat=True)[:BATCH]):
            self._record(keys, self.ended(keys))
            last = keys[-1]
            yield

    def size(self) -> int:
        return Inventory.objects.get(name=self.name).size

    def oldest(self) -> Iterator[Item]:
        needed = self.needed()
        remaining = self._remaining().order_by("ended_at", "key").values_list("ended_at", "key", "size")
        rest = remaining.filter(ended_at__isnull=False)
        while page := list(map(Item._make, rest[:BATCH])):
            yield from (item for item in page if item.key not in needed)
            rest = remaining.filter(ended_at__gte=page[-1].at).exclude(ended_at=page[-1].at, key__lte=page[-1].key)

    def remove(self, items: Sequence[Item]) -> Sequence[Item]:
        # Check again: `oldest()` may have checked minutes ago, and a job launched since then may need this data.
        needed = self.needed()
        keys = [item.key for item in items if item.key not in needed]
        self.erase(keys)
        with writing(wake=None):
            mark_removed(self.name, keys, with_notice=self.name in NOTICE_SUBJECTS)
        return [item for item in items if item.key not in needed]

    def _remaining(self) -> QuerySet[Leftover]:
        return Leftover.objects.filter(inventory=self.name, removed_at=None)

    def _record(self, keys: list[int], ended: dict[int, datetime]) -> None:
        sizes = self.measure(ended)
        with writing(wake=None):
            inventory = Inventory.objects.get(name=self.name)
            entries = inventory.leftovers.filter(key__in=keys)
            # `manage.py prune` may be running at the same time, and may have recorded some of these keys.
            growing = {entry.key: entry.id for entry in entries if not entry.ended_at}
            Leftover.objects.filter(id__in=growing.values()).delete()
            new = [
                Leftover(inventory=inventory, key=key, ended_at=ended.get(key), size=sizes.get(key, 0))
                for key in keys
                if (key in growing or key > inventory.last_key) and (sizes.get(key) or key not in ended)
            ]
            bulk.insert(new)
            inventory.size, inventory.last_key = (
                F("size") + sum(one.size for one in new),
                max(inventory.last_key, *keys),
            )
            inventory.save()


class AllocationFiles(InventorySource):
    suffixes: tuple[str, ...]

    def allocations(self, keys: Collection[int]) -> QuerySet[Any, Any]:
        return Allocation.objects.filter(job__in=keys).values_list("job", "id")

    def measure(self, keys: Collection[int]) -> dict[int, int]:
        sizes = Counter[int]()
        for key, path in self._files(keys):
            with suppress(FileNotFoundError):
                sizes[key] += path.stat().st_size
        return sizes

    def erase(self, keys: list[int]) -> None:
        for _, path in self._files(keys):
            path.unlink(missing_ok=True)

    def _files(self, keys: Collection[int]) -> list[tuple[int, Path]]:
        return [
            (key, log_files.path_of(one, suffix)) for key, one in self.allocations(keys) for suffix in self.suffixes
        ]


class JobLogs(AllocationFiles):
    suffixes = (".log",)

    def needed(self) -> set[int]:
        return super().needed() | log_stores.unsent_jobs()


class Samples(AllocationFiles):
    suffixes = (samples.SUFFIX,)


class SetupLogs(AllocationFiles):
    model, suffixes = Worker, (".log", samples.SUFFIX)

    def ended(self, keys: list[int]) -> dict[int, datetime]:
        return dict(Worker.objects.filter(id__in=keys, state=Worker.State.GONE).values_list("id", "last_seen"))

    def needed(self) -> set[int]:
        return set()

    def allocations(self, keys: Collection[int]) -> QuerySet[Any, Any]:
        setups = Allocation.objects.filter(purpose=Allocation.Purpose.POOL_SETUP, worker__in=keys)
        return setups.values_list("worker", "id")


class Outputs(InventorySource):
    """Jobs' outputs. A chunk that the tries of a lineage share counts for the latest of them, which goes last."""

    def measure(self, keys: Collection[int]) -> dict[int, int]:
        lineages = Snapshot.objects.filter(task__job__in=keys).values("lineage")
        roots: dict[int, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for row in Snapshot.objects.filter(lineage__in=lineages).annotate(job=F("task__job")).order_by("-job"):
            roots[row.lineage][row.job] |= row.roots
        sizes: dict[int, int] = {}
        for lineage, by_job in roots.items():
            sizes.update(zip(by_job, chunks.own_sizes(Scope.of_outputs(lineage), by_job.values()), strict=True))
        # A job of size 0 would not be recorded, and its snapshots would keep the shared chunks for ever.
        return {key: max(1, sizes[key]) for key in keys if key in sizes}

    def erase(self, keys: list[int]) -> None:
        for key in keys:
            space.erase(key)

    def needed(self) -> set[int]:
        """Adds the earlier tries of unfinished retries, and the jobs whose last save is still on a worker."""
        lineages = Job.objects.filter(status__in=UNFINISHED, origin__isnull=False).values("origin")
        unsaved = UnsavedOutput.objects.kept().values_list("job", flat=True)
        return super().needed() | _tries_in(lineages) | set(unsaved)

    def _record(self, keys: list[int], ended: dict[int, datetime]) -> None:
        super()._record(keys, ended)
        lineages = Job.objects.filter(id__in=ended, origin__isnull=False).values("origin")
        if earlier := [key for key in _tries_in(lineages) if key < max(keys) and key not in ended]:
            with writing(wake=None):
                mark_changed(self.name, earlier)
            super()._record(earlier, self.ended(earlier))


class Events(InventorySource):
    """Jobs' events. Deleting a job's events leaves one event that says they were removed."""

    def measure(self, keys: Collection[int]) -> dict[int, int]:
        return dict(Event.objects.filter(job__in=keys).values_list("job").annotate(size=Count("id") * ROW_BYTES))

    def erase(self, keys: list[int]) -> None:
        message, now = "Its earlier events were removed, by this server's retention limits.", timezone.now()
        with writing(wake=None):
            Event.objects.filter(job__in=keys).delete()
            bulk.insert([Event(job_id=key, at=now, message=message) for key in keys])


def _tries_in(lineages: QuerySet[Any, Any]) -> set[int]:
    return set(Job.objects.filter(Q(id__in=lineages) | Q(origin__in=lineages)).values_list("id", flat=True))
