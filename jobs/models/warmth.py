"""Which workers have lately run which setups, so that placement can prefer them."""

import hashlib

from django.db import models

from pools.models import Worker
from skyweb.spec.values import TaskSpec


class Warmth(models.Model):
    """Says that a task with this `Task.setup_key` or `Task.workdir_key` began on the worker."""

    key = models.BigIntegerField()
    worker = models.ForeignKey(Worker, models.CASCADE, related_name="+", db_index=False)
    used_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["key", "worker"], name="one_warmth_per_key")]

    def __str__(self) -> str:
        return f"warmth {self.key} of worker {self.worker_id}"


def warmth_keys(owner_id: int, task: TaskSpec) -> dict[str, int]:
    """Returns a new Task's `setup_key` and `workdir_key`. A workdir counts by its path, since its files are edited."""
    if not task.setup:
        return {}
    sources = {"setup_key": task.setup, "workdir_key": task.git.url if task.git else task.workdir}
    return {name: _hash(f"{owner_id} {name} {text}") for name, text in sources.items() if text}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], signed=True)
