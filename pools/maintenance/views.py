"""The routes that drain and undrain, and what the pages show of drains."""

from functools import partial

from django.contrib import messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.utils.functional import SimpleLazyObject
from django.views.decorators.http import require_POST

from pools.access import get_pool, get_worker, visible_pools
from pools.maintenance import actions
from pools.maintenance.coverage import Scope
from pools.maintenance.forms import drain_form
from pools.maintenance.replies import DrainOut, drain_status, drains_out, load_drains
from pools.models import Drain, Pool, Worker, WorkerStatus
from skyweb.base.web.pages import redirect_back
from users.access import Caller, caller_of

MAX_BANNERS = 3
DRAINED_STATUSES = (WorkerStatus.DRAINING, WorkerStatus.DRAINED)


@require_POST
def drain(request: HttpRequest, pool: str | None = None, worker: str | None = None) -> HttpResponse:
    drain_form(request, _scope(request, pool, worker)).submit_or_refuse()
    return redirect_back(request, "pools")


@require_POST
def undrain(request: HttpRequest, pool: str | None = None, worker: str | None = None) -> HttpResponse:
    messages.success(request, actions.undrain(caller_of(request), _scope(request, pool, worker)))
    return redirect_back(request, "pools")


def context(request: HttpRequest) -> dict[str, object]:
    """A context processor. `drain_banners` has the drains of whole pools that the user can see."""
    return {"drain_banners": SimpleLazyObject(partial(_banners, request))}


def page_context(caller: Caller, scope: Scope) -> dict[str, object]:
    """The context for templates/pools/maintenance/notices.html, on the page of a worker, a pool or all pools."""
    drains = load_drains()
    shown = drains.covering(scope)
    if isinstance(scope, Pool):
        shown += [drain for drain in drains.rows if drain.worker_id and drain.pool_id == scope.id]
    may_see = shown and (scope or caller.is_admin)
    return {
        "drains": drains_out(shown),
        "is_drained": isinstance(scope, Worker) and bool(scope.drained_at) and scope.status in DRAINED_STATUSES,
        "own_drain": drains.own(scope),
        "drain_status": drain_status(caller, scope) if may_see else None,
        "drain_banners": (),  # The page's own notices say more.
    }


def _banners(request: HttpRequest) -> list[DrainOut]:
    pools = visible_pools(caller_of(request))
    drains = Drain.objects.filter(Q(pool=None) | Q(pool__in=pools.values("id")), worker=None).select_related("pool")
    return drains_out(sorted(drains, key=lambda drain: (bool(drain.pool_id), drain.starts_at))[:MAX_BANNERS])


def _scope(request: HttpRequest, pool: str | None, worker: str | None) -> Scope:
    found = get_pool(caller_of(request), pool) if pool else None
    return get_worker(found, worker) if found and worker else found
