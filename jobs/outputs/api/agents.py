"""The routes with which agents save and restore outputs. skyweb/protocol.py has their messages."""

import json
from dataclasses import asdict
from typing import Any, TypeVar

from django.conf import settings
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from ninja import Router, Status

from jobs.models import Allocation
from jobs.outputs import holds, saving, space, status, unsaved
from jobs.outputs.gangs import saves as gangs
from jobs.storage import chunks
from jobs.storage.api import chunks as chunk_routes
from jobs.storage.api.uploads import WorkerToken
from jobs.storage.chunks import Scope
from skyweb import protocol
from skyweb.base.errors import Refused
from skyweb.base.web.fields import Id
from skyweb.snapshots.transfer import MAX_PUT_BYTES

Message = TypeVar("Message")
ROUTE = "/agent/outputs/{int:allocation}"
MADE_ROOM = "Its older snapshots were deleted, because the server's disk is nearly full."

router = Router()
for_agents: dict[str, Any] = {"auth": WorkerToken(), "include_in_schema": False}


@router.get(ROUTE, **for_agents)
def output_terms(request: HttpRequest, allocation: Id) -> dict[str, object]:
    node = node_of(request, allocation)
    return asdict(gangs.terms(node) if gangs.is_gang(node) else saving.terms(node))


@router.post(ROUTE, response={204: None}, **for_agents)
def save_output(request: HttpRequest, allocation: Id) -> Status[None]:
    node, save = node_of(request, allocation), message_of(request, protocol.Save)
    # A late save may not know that its script succeeded, if the worker's disk was too full for a note of that.
    # A script that was killed because its bucket's mount died has this cause too, but another exit code.
    if save.is_last and node.cause == protocol.Cause.UNSAVED and node.exit_code == 0:
        save.kind, save.whole, save.has_succeeded = protocol.SnapshotKind.FINAL, "", True
    if gangs.is_gang(node):
        gangs.save(node, save)
    else:
        saving.publish(node, save.digest, save.kind, save.whole, is_result=save.is_last and save.has_succeeded)
    if save.is_last:
        unsaved.on_last_save(node)
    return Status(204, None)


@router.post(f"{ROUTE}/round", **for_agents)
def poll_round(request: HttpRequest, allocation: Id) -> dict[str, object]:
    return asdict(gangs.poll(node_of(request, allocation), message_of(request, protocol.RoundPoll)))


@router.post(f"{ROUTE}/status", **for_agents)
def report_save(request: HttpRequest, allocation: Id) -> dict[str, object]:
    return asdict(status.report(node_of(request, allocation), message_of(request, protocol.SaveStatus)))


@router.post(f"{ROUTE}/chunks/missing", **for_agents)
def missing_output_chunks(request: HttpRequest, allocation: Id) -> HttpResponse:
    return chunk_routes.missing(request, _sending(node_of(request, allocation)))


@router.put(f"{ROUTE}/chunks", **for_agents)
def receive_output_chunks(request: HttpRequest, allocation: Id) -> HttpResponse:
    node = node_of(request, allocation)
    scope, task = _sending(node), saving.task_of(node)
    if chunks.is_short_of_space(settings.OUTPUT_DIR, MAX_PUT_BYTES) and space.make_room(task):
        status.notice(task, MADE_ROOM)
    return chunk_routes.receive(request, scope)


@router.post(f"{ROUTE}/chunks/read", **for_agents)
def restore_output_chunks(request: HttpRequest, allocation: Id) -> StreamingHttpResponse:
    return chunk_routes.read(request, Scope.of_outputs(saving.task_of(node_of(request, allocation)).job.lineage))


def node_of(request: HttpRequest, allocation: int) -> Allocation:
    return saving.node_on(request.auth, allocation)  # type: ignore[attr-defined]


def message_of(request: HttpRequest, kind: type[Message]) -> Message:
    try:
        return protocol.build(kind, json.loads(request.body))
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Refused(f"The {kind.__name__} is malformed.") from None


def _sending(node: Allocation) -> Scope:
    lineage = saving.task_of(node).job.lineage
    holds.sending(lineage, node.id)
    return Scope.of_outputs(lineage)
