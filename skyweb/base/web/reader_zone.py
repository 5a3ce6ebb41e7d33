"""Makes the reader's time zone the current one while a page is handled. zone.js puts it in a cookie."""

from functools import cache
from zoneinfo import available_timezones

from django.http import HttpRequest
from django.utils import timezone

COOKIE = "skyweb_zone"
_zones = cache(available_timezones)


def reader_zone(request: HttpRequest) -> timezone.override:
    name = request.COOKIES.get(COOKIE)
    return timezone.override(name if name and name in _zones() else None)
