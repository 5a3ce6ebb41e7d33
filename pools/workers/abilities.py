"""Abilities whose strings the server composes, such as `image:NAME`. A worker has abilities, and a task requires them.

Agents report the others, such as `containers`. The strings are stored in workers and shapes, so they cannot change.
"""

from collections.abc import Iterable

IN_IMAGE = "in-image"  # The agent itself runs in the task's container image, as in a Kubernetes pod.
_JOB_POOL, _VOLUME = "own:", "volume:"


def image_ability(image: str) -> str:
    """A worker has this ability if it was started from `image`. See also `Room.lacks`."""
    return f"image:{image}"


def volume_ability(worker_id: int) -> str:
    """An ability that only this hand-joined worker has. A task requires it to run where its `folder` volume is."""
    return f"{_VOLUME}{worker_id}"


def holder_of(ability: str) -> int | None:
    """The id of the worker that has this `volume_ability`. None for any other kind of ability."""
    return int(ability.removeprefix(_VOLUME)) if ability.startswith(_VOLUME) else None


def job_pool_ability(version_number: int, alternative: int) -> str:
    """An ability that reserves a job pool's worker for the task and `resources` alternative that it was created for."""
    return f"{_JOB_POOL}{version_number}:{alternative}"


def stage_of(requires: Iterable[str]) -> int:
    """The index, within its job, of the task that the `job_pool_ability` in `requires` is for.

    A job pool has one version for each task of its job, and version N is for the task with index N - 1.
    """
    return next(int(ability.split(":")[1]) for ability in requires if ability.startswith(_JOB_POOL)) - 1


def is_granted(ability: str) -> bool:
    """Whether only the server may give this ability. If agents could report it, they could get other workers' jobs."""
    return ability.startswith((_JOB_POOL, _VOLUME, IN_IMAGE))
