"""The page that counts the jobs which match the job list's filters, and acts on them once the user confirms."""

from functools import partial
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods

from jobs.actions.cancel import Cancelled, cancel
from jobs.actions.matching import Matching
from jobs.queue.actions import Changed, set_held, set_priority
from jobs.queue.views import PriorityForm
from jobs.views.job_list import FILTERS, PERIODS, ListQuery, filters_of
from skyweb.base.errors import NotFound
from skyweb.base.web.forms import clean_or_refuse
from skyweb.spec.limits import MAX_PRIORITY
from users.access import Caller, caller_of

WORDS = {  # For each action: its button, and the start of the message that reports it.
    "cancel": ("Cancel", "Cancelling"),
    "hold": ("Hold", "Holding"),
    "release": ("Release", "Released"),
    "priority": ("Set the priority of", "Set the priority of"),
}


@require_http_methods(["GET", "HEAD", "POST"])
def act(request: HttpRequest, verb: str) -> HttpResponse:
    caller, query = caller_of(request), clean_or_refuse(ListQuery(request))
    filters = filters_of(query)
    # The list shows everyone's jobs, but a member may change only their own.
    whose: dict[str, Any] = {} if filters.user else {"all_users" if caller.is_admin else "all": True}
    matching = partial(Matching, **filters.model_dump(exclude_unset=True), **whose)
    given = {name: query[name] for name in (*FILTERS, "status", "since") if query[name]}
    list_url = reverse("jobs", query=given)
    button, done = WORDS[verb]

    if request.method == "POST":
        priority = clean_or_refuse(PriorityForm(request.POST))["priority"] if verb == "priority" else 0
        count = len(_call(caller, verb, matching(counted=request.POST.get("counted", "")), priority).job_ids)
        messages.success(request, f"{done} {count:,} job{'s' * (count != 1)}.")
        return redirect(list_url)

    context = {"verb": verb, "button": button, "list_url": list_url, "own_only": "all" in whose}
    context["filters"] = given | ({"since": PERIODS[query["since"]][0]} if query["since"] else {})
    try:
        # No user's limit forbids the lowest priority, so it only counts the jobs.
        found = _call(caller, verb, matching(), -MAX_PRIORITY, dry_run=True)
        assert found.matched
        context |= {"count": len(found.job_ids), "users": list(found.matched.users.items()), "found": found}
    except NotFound as error:
        context["no_match"] = str(error)
    return render(request, "jobs/matching.html", context)


def _call(caller: Caller, verb: str, matching: Matching, priority: int, dry_run: bool = False) -> Cancelled | Changed:
    if verb == "cancel":
        return cancel(caller, matching, dry_run)
    if verb == "priority":
        return set_priority(caller, matching, priority, dry_run)
    return set_held(caller, matching, verb == "hold", dry_run)
