"""The abilities that the server builds or grants. An ability is a string that a worker has and a task can require.

Agents report the others, such as `containers`. The strings are stored in workers and shapes, so they cannot change.
"""

from collections.abc import Iterable

IN_IMAGE = "in-image"  # The agent itself runs in the task's container image, as in a Kubernetes pod.
_JOB_POOL, _VOLUME = "own:", "volume:"


def image_ability(image: str) -> str:
    """A worker has this ability if it was started from `image`. See also `Room.lacks`."""
    return f"image:{image}"


def volume_ability(worker_id: int) -> str:
    """Only the hand-joined worker with this id has the ability, so it pins a task to that worker's volumes."""
    return f"{_VOLUME}{worker_id}"


def job_pool_ability(version_number: int, alternative: int) -> str:
    """Reserves a job pool's machine for the task and the `resources` alternative that it was created for."""
    return f"{_JOB_POOL}{version_number}:{alternative}"


def stage_of(requires: Iterable[str]) -> int:
    """The index of the task that the `job_pool_ability` in `requires` is for. Version N of a job pool is task N - 1."""
    return next(int(ability.split(":")[1]) for ability in requires if ability.startswith(_JOB_POOL)) - 1


def is_granted(ability: str) -> bool:
    """Whether only the server may give a worker this ability. An agent that claimed it could take other jobs' work."""
    return ability.startswith((_JOB_POOL, _VOLUME, IN_IMAGE))
