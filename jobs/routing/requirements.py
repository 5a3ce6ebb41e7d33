"""The abilities that a task requires of a worker, and the check that a pool allows its Docker `run_options`."""

from collections.abc import Iterator

from pools.models import Pool
from pools.workers.abilities import image_ability
from skyweb.agent.runtime.sudo.calls import plainly_needed
from skyweb.base.errors import Forbidden
from skyweb.spec.containers import first_risky, image_of
from skyweb.spec.values import Resources, TaskSpec


def abilities_for(task: TaskSpec, resources: Resources) -> tuple[str, ...]:
    return tuple(sorted(set(_abilities(task, resources))))


def check_run_options(task: TaskSpec, pool: Pool) -> None:
    settings = pool.version.spec.pool if pool.version else None
    if (option := first_risky(task.run_options)) and not (settings and settings.any_run_options):
        raise Forbidden(
            f"config.docker.run_options: {option} could give the job control of a worker's machine, and pool {pool}"
            " does not allow that. Remove it, or have an admin set config.skyweb.any_run_options in the pool's file."
        )


def _abilities(task: TaskSpec, resources: Resources) -> Iterator[str]:
    if image := image_of(resources):
        yield image_ability(image)
    elif resources.image_id:
        yield "machine-image"
    if not image and (task.host_names or any(path.startswith("/") for path in task.destinations)):
        yield "mounts"
    if not image:
        yield from plainly_needed(task.setup) | plainly_needed(task.run)
    if task.git:
        yield "git"
    for bucket in task.buckets:
        yield "rclone"
        if bucket.mode != "COPY" and not bucket.erase:
            yield "fuse"
