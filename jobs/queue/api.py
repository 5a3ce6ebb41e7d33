"""API routes for priorities, holds, limits, preemption and why a job waits."""

from typing import Annotated

from django.http import HttpRequest
from ninja import Query, Router
from pydantic import BeforeValidator, StrictBool, StrictFloat, StrictInt

from jobs.access import get_job
from jobs.api import ChoiceIn, JobsIn
from jobs.queue import actions, explain
from jobs.queue.access import visible_limits
from jobs.queue.actions import Changed
from jobs.queue.replies import LimitOut, limit_out
from pools import actions as pool_actions
from pools.access import get_pool
from pools.replies import PoolOut, pools_out
from skyweb.base.web.fields import Body, Id, Text
from skyweb.base.web.paging import ShortPaging, list_of
from users.access import caller_of

router = Router(tags=["queue"])


# A client that is generated from the schema may send a plain JobsIn, so the schema names both.
HoldBody = Annotated[ChoiceIn, BeforeValidator(lambda body: body, json_schema_input_type=ChoiceIn | JobsIn)]


class PriorityIn(ChoiceIn):
    priority: StrictInt


class LimitIn(Body):
    user: Text | None = None
    workspace: Text | None = None
    weight: StrictFloat | None = None
    max_gpus: StrictFloat | None = None
    max_jobs: StrictInt | None = None
    max_priority: StrictInt | None = None
    max_output_gib: StrictFloat | None = None


class PreemptionIn(Body):
    enabled: StrictBool


@router.post("/jobs/priority", response=Changed)
def set_priority(request: HttpRequest, body: PriorityIn) -> Changed:
    """Sets the priority of the chosen jobs that are waiting. Other jobs are skipped."""
    return actions.set_priority(caller_of(request), body.choice(), body.priority, body.dry_run)


@router.post("/jobs/hold", response=Changed)
def hold_jobs(request: HttpRequest, body: HoldBody) -> Changed:
    """Keeps the chosen jobs that are waiting from starting. Other jobs are skipped."""
    return actions.set_held(caller_of(request), body.choice(), True, body.dry_run)


@router.post("/jobs/release", response=Changed)
def release_jobs(request: HttpRequest, body: HoldBody) -> Changed:
    """Lets the chosen jobs start. Filters choose only held jobs."""
    return actions.set_held(caller_of(request), body.choice(), False, body.dry_run)


@router.get("/jobs/{int:job_id}/why", response=explain.Why)
def explain_wait(request: HttpRequest, job_id: Id) -> explain.Why:
    """Explains why a job waits.

    Gives its place in the queue among the jobs that you may see, up to 1,000, and what each of the first 200 workers
    lacks.
    """
    return explain.why(caller_of(request), get_job(caller_of(request), job_id))


@router.get("/limits", response=list_of("limits", LimitOut))
def list_limits(request: HttpRequest, paging: Query[ShortPaging]) -> object:
    """Lists the limits that apply to you. An admin sees all limits."""
    caller = caller_of(request)
    return paging.page("limits", [limit_out(limit, caller) for limit in visible_limits(caller)])


@router.patch("/limits", response=LimitOut)
def set_limits(request: HttpRequest, body: LimitIn) -> LimitOut:
    """Sets the limits of a user or a workspace. With neither, sets the defaults for each user.

    A field that is left out keeps its value, and null removes that limit.
    """
    values = body.model_dump(exclude_unset=True, exclude={"user", "workspace"})
    caller = caller_of(request)
    return limit_out(actions.set_limit(caller, body.user, body.workspace, values), caller)


@router.put("/pools/{pool}/preemption", response=PoolOut)
def set_preemption(request: HttpRequest, pool: Text, body: PreemptionIn) -> PoolOut:
    caller = caller_of(request)
    pool_actions.set_preemption(caller, get_pool(caller, pool), body.enabled)
    return pools_out(caller, [get_pool(caller, pool)])[0]
