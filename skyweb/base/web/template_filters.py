"""Template filters for statuses, times and amounts. Every template has them without `{% load %}`."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from django import template
from django.urls import get_script_prefix
from django.utils import timezone
from django.utils.html import escape, format_html
from django.utils.safestring import mark_safe

from skyweb.base.scheduler_status import SchedulerStatus
from skyweb.durations import format_duration, format_rate, format_time_left

register = template.Library()

NO_VALUE = "–"
MARKUP = r"<(?P<tag>pre|code|time|title|textarea|select)\b.*?</(?P=tag)>|<[^>]*>"
CODE_OR_TIME = re.compile(
    MARKUP + r"|`(?P<code>[^`<\n]+)`|(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?) UTC", flags=re.DOTALL
)
# A tone is a CSS class that sets a badge's colour and icon. Each is listed with the status prefixes that use it.
TONES = {
    "good": ("SUCCEEDED", "READY", "ACTIVE"),
    "busy": ("RUNNING",),
    "wait": ("PENDING", "STARTING", "PROVISIONING"),
    "warn": ("RECOVERING", "CANCELLING", "DRAINING", "SHUTTING_DOWN", "NOT_READY", "EVICTED", "WORKER_LOST"),
    "bad": ("FAILED", "LOST"),
}


@register.filter
def tone(status: str) -> str:
    return next((name for name, prefixes in TONES.items() if status.upper().startswith(prefixes)), "off")


@register.filter
def status_words(status: str) -> str:
    return status.replace("_", " ").capitalize()


@register.filter
def badge(status: str, explicit_tone: str = "") -> str:
    """Renders a coloured badge: `{{ job.status|badge }}`, or with a key of TONES, `{{ "Expired"|badge:"warn" }}`."""
    return format_html('<span class="badge {}">{}</span>', explicit_tone or tone(status), status_words(status))


@register.filter
def local_time(moment: datetime | None) -> str:
    """A <time> element, which app.js rewrites in the browser's time zone and language."""
    if not moment:
        return NO_VALUE
    text = f"{timezone.localtime(moment):%Y-%m-%d %H:%M:%S %Z}"
    return format_html('<time datetime="{}">{}</time>', _iso_time(moment), text)


@register.filter
def ago(moment: datetime | None) -> str:
    """Renders a relative time, such as `5m ago` or `in 3d`, with the local time as its tooltip."""
    if not moment:
        return NO_VALUE
    seconds = (timezone.now() - moment).total_seconds()
    span = duration(abs(seconds)).split()[0]
    words = "just now" if abs(seconds) < 60 else f"{span} ago" if seconds > 0 else f"in {span}"
    return format_html('<time datetime="{}" data-relative>{}</time>', _iso_time(moment), words)


@register.filter
def duration(seconds: float | None) -> str:
    return format_duration(seconds) if seconds else NO_VALUE


register.filter("rate", format_rate)
register.filter("time_left", format_time_left)


@register.filter
def number(value: float | None) -> str:
    """Formats a number with commas and at most two decimals, such as `1,200` or `0.5`."""
    return f"{value or 0:,.2f}".rstrip("0").rstrip(".")


@register.filter
def with_code(message: object) -> str:
    """Escapes a message. It renders the text between backticks as <code>, and a time in UTC with `local_time`."""
    return mark_safe(html_with_code(escape(message)))


def html_with_code(html: str) -> str:
    """Does what `with_code` does to the text of a whole page, for Django admin, whose templates are not ours."""
    return CODE_OR_TIME.sub(_code_or_time, html)


@register.filter
def section(path: str) -> str:
    """A path up to its first segment inside skyweb: `/jobs/` for `/jobs/12/`."""
    return path[: path.find("/", len(get_script_prefix())) + 1] or path


@register.simple_tag
def scheduler_is_alive() -> bool:
    return SchedulerStatus.read().alive


def _code_or_time(found: re.Match[str]) -> str:
    with suppress(ValueError, OverflowError):
        if found["time"]:
            return local_time(datetime.fromisoformat(found["time"]).replace(tzinfo=UTC))
    return f"<code>{found['code']}</code>" if found["code"] else found[0]


def _iso_time(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")
