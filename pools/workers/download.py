"""The agent, as the one file that a machine fetches to join."""

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from skyweb.agent.bundle import build


@login_not_required
@require_safe
def download(request: HttpRequest) -> HttpResponse:
    """It holds nothing but our published code, so it needs no token."""
    return HttpResponse(build(), content_type="application/zip")
