"""From what a task file asks for to the shape by which the queue knows it."""

import hashlib
import json
from dataclasses import replace

from jobs.models import Shape
from jobs.planner.request import Part, Request
from jobs.routing import queries
from jobs.routing.requirements import abilities_for
from pools.capacity import Need, need_of
from skyweb.base.db.json_dedup import pack
from skyweb.base.db.json_values import to_json
from skyweb.spec.values import Resources, TaskSpec


def part_of(task: TaskSpec, named_pool: bool, also: tuple[str, ...] = ()) -> Part:
    needs = (replace(_need(each, named_pool), requires=abilities_for(task, each) + also) for each in task.resources)
    return Part(tuple(needs), task.ordered, task.num_nodes, task.time_limit, task.preemptible)


def shape_of(pool_id: int, request: Request) -> Shape:
    """Call it inside `writing`."""
    data = to_json(request)
    digest = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
    known = queries.shape_with_digest(pool_id, digest)
    return known or Shape.objects.create(pool_id=pool_id, digest=digest, request_json=pack(data))


def _need(resources: Resources, named_pool: bool) -> Need:
    if resources.cpus or resources.memory or resources.accelerator:
        return need_of(resources)
    return Need(whole_worker=True) if named_pool else Need(cpus=1.0)
