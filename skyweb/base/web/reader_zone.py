"""Makes the reader's time zone the current one while a page is handled. zone.js puts it in a cookie."""

from collections.abc import Callable
from functools import cache
from zoneinfo import available_timezones

from django.http import HttpRequest, HttpResponse
from django.utils import timezone

COOKIE = "skyweb_zone"
_zones = cache(available_timezones)


def in_reader_zone(respond: Callable[[HttpRequest], HttpResponse], request: HttpRequest) -> HttpResponse:
    name = request.COOKIES.get(COOKIE)
    with timezone.override(name if name and name in _zones() else None):
        return respond(request)
