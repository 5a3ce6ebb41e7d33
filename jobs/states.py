"""The scheduler's task states, the reasons why an attempt or task ends, and the statuses that users see."""

from django.db import models


class Status(models.TextChoices):
    """The status of a job or task. The names are the same as in SkyPilot."""

    PENDING = "PENDING"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    RECOVERING = "RECOVERING"
    CANCELLING = "CANCELLING"
    SUCCEEDED = "SUCCEEDED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"
    FAILED_SETUP = "FAILED_SETUP"
    FAILED_PRECHECKS = "FAILED_PRECHECKS"
    FAILED_NO_RESOURCE = "FAILED_NO_RESOURCE"
    FAILED_CONTROLLER = "FAILED_CONTROLLER"


UNFINISHED = (Status.PENDING, Status.STARTING, Status.RUNNING, Status.RECOVERING, Status.CANCELLING)
WAITING = (Status.PENDING, Status.RECOVERING)
FAILURES = tuple(status for status in Status if status.startswith("FAILED"))
# The start of the `cancel_message` of a job that was cancelled because its dependency did not succeed.
DEPENDENCY_FAILED = "Not run, because job"


class TaskState(models.TextChoices):
    BLOCKED = "blocked"  # Waits for an earlier stage, a dependency, its array's limit, or its group's first task.
    QUEUED = "queued"
    ACTIVE = "active"  # The task has an attempt that has not ended.
    # The task is between attempts. It waits for a retry delay to pass or, if it is `exclusive` (its attempts must never
    # overlap), until its last attempt can no longer be running on a lost worker.
    RESTING = "resting"
    ENDED = "ended"


ALLOWED_TRANSITIONS = {
    TaskState.BLOCKED: {TaskState.QUEUED, TaskState.ACTIVE, TaskState.ENDED},
    TaskState.QUEUED: {TaskState.ACTIVE, TaskState.ENDED},
    TaskState.ACTIVE: {TaskState.QUEUED, TaskState.RESTING, TaskState.ENDED},
    TaskState.RESTING: {TaskState.QUEUED, TaskState.ACTIVE, TaskState.ENDED},
    TaskState.ENDED: set(),
}


class EndReason(models.TextChoices):
    SUCCEEDED = "succeeded"
    CANCELLED = "cancelled"
    RUN_FAILED = "run_failed"
    SETUP_FAILED = "setup_failed"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"
    TIME_LIMIT = "time_limit"
    IDLE_GPUS = "idle_gpus"
    BAD_FILES = "bad_files"
    LAUNCH_FAILED = "launch_failed"
    WORKER_LOST = "worker_lost"
    EVICTED = "evicted"
    OUTDATED = "outdated"  # `setup` found that the saved environments that it began with no longer apply.
    POOL_REMOVED = "pool_removed"
    NO_MACHINE = "no_machine"
    INTERNAL_ERROR = "internal_error"


FINAL_STATUS: dict[str, Status] = dict.fromkeys(EndReason, Status.FAILED) | {
    EndReason.SUCCEEDED: Status.SUCCEEDED,
    EndReason.CANCELLED: Status.CANCELLED,
    EndReason.SETUP_FAILED: Status.FAILED_SETUP,
    EndReason.BAD_FILES: Status.FAILED_SETUP,
    EndReason.LAUNCH_FAILED: Status.FAILED_SETUP,
    EndReason.OUTDATED: Status.FAILED_SETUP,
    EndReason.POOL_REMOVED: Status.FAILED_NO_RESOURCE,
    EndReason.NO_MACHINE: Status.FAILED_NO_RESOURCE,
    EndReason.INTERNAL_ERROR: Status.FAILED_CONTROLLER,
}
