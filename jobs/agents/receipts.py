"""Makes the receipts that are sent with assignments. jobs/restore uses them to recreate jobs that a backup lacks."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jobs.agents import queries
from jobs.agents.assignments import task_ids_of
from jobs.models import Allocation, Job, Task
from pools.workers.receipts import columns_of, describe_pool, seal
from skyweb.protocol import Desired, Receipt

# The limit for each connection. The cache saves a query when sealing the receipt of a single-task job.
MAX_CACHED_SHAPES = 100
MAX_EARLIER_TRIES = 100


class ReceiptIssuer:
    """Encrypts the rows of each assignment that is sent on one agent's socket, for the agent's journal."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._request_by_shape: dict[int, Any] = {}

    def add_receipts(self, desired: Desired, allocations: Sequence[Allocation], submissions: dict[int, str]) -> None:
        """Adds the allocations' receipts to `desired`. Call `assignments_for` first, which loads their related rows.

        `submissions` caches the receipts of submissions by id. Connections share it, so each is encrypted only once.
        """
        for allocation in allocations:
            with suppress(LookupError, ValueError):  # Skip a damaged row. `assignments_for` has logged the error.
                if allocation.purpose == Allocation.Purpose.POOL_SETUP:
                    desired.receipts.append(Receipt(allocation.id, "", self._seal_setup(allocation)))
                elif allocation.purpose == Allocation.Purpose.NODE and (task := allocation.task):
                    key = task.job.submission_id
                    if key not in submissions:
                        submissions[key] = self._seal_submission(task)
                    desired.submissions[str(key)] = submissions[key]
                    desired.receipts.append(Receipt(allocation.id, str(key), self._seal_node(allocation, task)))

    def _seal_setup(self, setup: Allocation) -> str:
        assert setup.pool_version
        pool = describe_pool(setup.pool_version.pool, setup.pool_version_id)
        content = {"allocation": columns_of(setup)}
        # `seal` returns "" if the receipt would be too large. In that case, leave the pool out.
        return seal(self._key, content | {"pool": pool}) or seal(self._key, content)

    def _seal_node(self, node: Allocation, task: Task) -> str:
        job = {"submission": task.job.submission_id, "rank": task.job.rank, "retry_of": task.job.retry_of_id}
        place = {"stage": task.stage, "attempt": task.attempt_count}
        if task.outdated_attempt:
            place["outdated_attempt"] = task.outdated_attempt
        content: dict[str, Any] = {"allocation": columns_of(node), **job, **place}
        # An edited rerun has a `retry_of` too, but no earlier tries.
        if task.job.retry_of_id and (tries := _earlier_tries(task.job_id)):
            content |= {"earlier_tries": tries, "origin": task.job.origin_id, "member_of": task.job.member_of_id}
            if task.job.origin_id and (whole := seal(self._key, content | {"task_ids": task_ids_of(task.job)})):
                return whole
        return seal(self._key, content)

    def _seal_submission(self, task: Task) -> str:
        submission = task.job.submission
        tasks = queries.tasks_of_job(task.job_id) if len(submission.spec.tasks) > 1 else [task]
        if any(one.shape_id not in self._request_by_shape for one in tasks):
            earlier = self._request_by_shape if len(self._request_by_shape) < MAX_CACHED_SHAPES else {}
            self._request_by_shape = earlier | {shape.id: shape.request_json for shape in queries.shapes_of(tasks)}
        content = {
            "submission": columns_of(submission),
            "shapes": [(one.pool_id, self._request_by_shape[one.shape_id]) for one in tasks],
            # The pools of the job's other tasks. This task's own pool is already in the worker's receipt.
            "pools": [describe_pool(pool, None) for pool in {one.pool for one in tasks} if pool.id != task.pool_id],
        }
        # If the receipt is too large to seal, it leaves out the fields that only record how the job was launched.
        shorter = content | {"submission": columns_of(submission) | {"yaml": "", "overrides_json": {}, "command": ""}}
        return seal(self._key, content) or seal(self._key, shorter)


def _earlier_tries(job_id: int) -> list[int]:
    return list(Job.objects.filter(latest_try=job_id).order_by("-id").values_list("id", flat=True)[:MAX_EARLIER_TRIES])
