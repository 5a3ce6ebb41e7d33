"""The receipts that go with assignments: all that jobs/restoring needs to bring back a job that a backup lacks."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jobs.models import Allocation, Shape, Task
from pools.workers.receipts import columns_of, describe_pool, seal
from skyweb.base.db import sql
from skyweb.protocol import Desired, Receipt

MOST_SHAPES = 100  # Remembered for one connection, so that the common job costs no query.


class Issuer:
    """For one connection. Its allocations must have been through `assignments_for`, which loads their rows."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._requests: dict[int, Any] = {}  # By shape.

    def add_to(self, desired: Desired, allocations: Sequence[Allocation], submissions: dict[int, str]) -> None:
        """`submissions` holds those sealed so far, for any connection."""
        for allocation in allocations:
            with suppress(LookupError, ValueError):  # A damaged row, which its assignment has reported.
                if allocation.purpose == Allocation.Purpose.POOL_SETUP:
                    desired.receipts.append(Receipt(allocation.id, "", self._for_setup(allocation)))
                elif allocation.purpose == Allocation.Purpose.NODE and (task := allocation.task):
                    key = task.job.submission_id
                    if key not in submissions:
                        submissions[key] = self._for_submission(task)
                    desired.submissions[str(key)] = submissions[key]
                    desired.receipts.append(Receipt(allocation.id, str(key), self._for_node(allocation, task)))

    def _for_setup(self, setup: Allocation) -> str:
        assert setup.pool_version
        pool = describe_pool(setup.pool_version.pool, setup.pool_version_id)
        content = {"allocation": columns_of(setup)}
        return seal(self._key, content | {"pool": pool}) or seal(self._key, content)

    def _for_node(self, node: Allocation, task: Task) -> str:
        job = {"submission": task.job.submission_id, "rank": task.job.rank, "retry_of": task.job.retry_of_id}
        place = {"stage": task.stage, "attempt": task.attempt_count}
        return seal(self._key, {"allocation": columns_of(node), **job, **place})

    def _for_submission(self, task: Task) -> str:
        submission = task.job.submission
        tasks = [task]
        if len(submission.spec.tasks) > 1:
            tasks = sql.select(Task, "job_id = %s ORDER BY stage", task.job_id)
            sql.attach(tasks, "pool")
        if any(one.shape_id not in self._requests for one in tasks):
            shapes = sql.by_id(Shape, [one.shape_id for one in tasks])
            earlier = self._requests if len(self._requests) < MOST_SHAPES else {}
            self._requests = earlier | {shape.id: shape.request_json for shape in shapes.values()}
        content = {
            "submission": columns_of(submission),
            "shapes": [(one.pool_id, self._requests[one.shape_id]) for one in tasks],
            # This stage's pool comes back with the worker.
            "pools": [describe_pool(pool, None) for pool in {one.pool for one in tasks} if pool.id != task.pool_id],
        }
        shorter = content | {"submission": columns_of(submission) | {"yaml": "", "overrides_json": {}, "command": ""}}
        return seal(self._key, content) or seal(self._key, shorter)
