"""The page that shows the server's settings to admins."""

from django.http import HttpRequest, HttpResponse

from users import server_settings
from users.access import caller_of
from users.web.action_forms import render_forms_page


def show_settings(request: HttpRequest) -> HttpResponse:
    caller_of(request).require_admin("see the server's settings")
    return render_forms_page(request, "settings", [], groups=server_settings.effective())
