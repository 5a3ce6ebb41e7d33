"""Serves static files from the installed packages, so that there is no collectstatic step."""

from django.contrib.auth.decorators import login_not_required
from django.contrib.staticfiles import views
from django.http import FileResponse, HttpRequest, HttpResponse, HttpResponseBase
from django.views.decorators.http import require_safe


@login_not_required
@require_safe
def serve(request: HttpRequest, name: str) -> HttpResponseBase:
    response: HttpResponseBase = views.serve(request, name, insecure=True)
    if isinstance(response, FileResponse) and response.file_to_stream:
        # ASGI cannot stream from a synchronous file, and static files are small enough to read whole.
        with response.file_to_stream as file:
            response = HttpResponse(file.read(), headers=dict(response.headers))
    response["Cache-Control"] = "no-cache"  # Browsers revalidate each time, and get 304 until an upgrade.
    return response
