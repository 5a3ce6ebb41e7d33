"""The button for a pool's preemption."""

from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_POST

from pools import actions as pool_actions
from pools.access import get_pool
from skyweb.base.web.pages import redirect_back
from users.access import caller_of


@require_POST
def set_preemption(request: HttpRequest, pool: str) -> HttpResponse:
    caller = caller_of(request)
    pool_actions.set_preemption(caller, get_pool(caller, pool), request.POST.get("preemption") == "on")
    return redirect_back(request, "pool", pool)
