"""The infra page, and the routes of its forms and buttons."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from pools.access import get_pool, visible_pools
from pools.infra import actions
from pools.infra.api import listing
from pools.infra.availability import available
from pools.infra.forms import EditInfra, MapNames, NewInfra
from pools.models import ForeignMachine, Infra
from pools.providers.registry import kinds
from pools.provisioning import foreign
from skyweb.base.errors import NotFound
from skyweb.base.web.confirmation import Question, confirm
from skyweb.base.wording import listed
from users.access import Caller, caller_of


def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    context = {
        "infra": listing(caller).infra,
        "foreign_machines": foreign.visible(caller),
        # Providers may be slow, so the page first shows cached stock. Only the htmx request that the page then sends
        # fetches fresh stock.
        "available": available(caller, refresh="HX-Request" in request.headers),
        "kinds": kinds(),
        "pools": [(pool, MapNames(request, pool) if caller.is_admin else None) for pool in visible_pools(caller)],
    }
    return render(request, "pools/infra/list.html", context)


def edit(request: HttpRequest, kind: str = "", name: str = "") -> HttpResponse:
    caller_of(request).require_admin("set up infra")
    form = EditInfra(request, actions.get_infra(name)) if name else NewInfra(request, kind)
    return redirect("infra") if form.submit() else render(request, "pools/infra/form.html", {"form": form})


@require_POST
def check(request: HttpRequest, name: str) -> HttpResponse:
    for finding in actions.check_infra(caller_of(request), name):
        level = messages.SUCCESS if finding.ok else messages.ERROR
        messages.add_message(request, level, f"{name}, {finding.subject}: {finding.detail}")
    return redirect("infra")


@require_POST
def remove(request: HttpRequest, name: str) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("remove infra")
    confirm(request, ask_to_remove(caller, actions.get_infra(name)))
    actions.remove_infra(caller, name)
    messages.success(request, f"Removed {name}.")
    return redirect("infra")


@require_POST
def remove_foreign_machine(request: HttpRequest, name: str) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("remove another server's machines")
    if not (machine := foreign.visible(caller).filter(name=name).first()):
        raise NotFound(f"Machine {name} is no longer listed as foreign.")
    confirm(request, ask_to_remove_machine(caller, machine))
    foreign.request_removal(caller, name)
    messages.success(request, f"Machine {name} is being removed.")
    return redirect("infra")


@require_POST
def map_pool(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("map clouds and GPU names to a pool")
    MapNames(request, get_pool(caller, request.POST.get("pool", ""))).submit_or_refuse()
    return redirect("infra")


def ask_to_remove(caller: Caller, infra: Infra) -> Question:
    actions.require_unused(infra)
    lost = [f"Its options{' and its stored credentials' if infra.sealed_options else ''} are forgotten."]
    if machines := listed(foreign.visible(caller).filter(infra=str(infra))):
        lost.append(f"So are its foreign machines, which go on running: {machines}.")
    return Question(f"Remove infra {infra}?", "Remove", lost)


def ask_to_remove_machine(caller: Caller, machine: ForeignMachine) -> Question:
    lost = "It is deleted with its files, and whatever runs on it is killed. Another server may still be using it."
    return Question(f"Remove machine {machine} of {machine.infra}?", "Remove", [lost])
