"""Serves the agent's bundle, which a machine downloads in order to join."""

from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from skyweb.agent.bundle import build


@login_not_required
@require_safe
def download(request: HttpRequest) -> HttpResponse:
    """The bundle contains only skyweb's public code, so no token is required."""
    return HttpResponse(build(), content_type="application/zip")
