"""The usage page, with its table, charts and price form."""

import json
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs.models import Price
from jobs.usage import prices, report
from pools.access import get_pool, visible_pools
from skyweb.base.errors import Refused
from skyweb.base.web.forms import add_refusal, clean_or_refuse
from skyweb.base.web.paging import page_of
from users.access import caller_of
from users.web.action_forms import EditForm

ROWS_PER_PAGE, MAX_BARS = 200, 125
# A chart has one bar per hour, day or month: the shortest of these that needs at most MAX_BARS bars.
STEPS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "month": timedelta(days=28)}


class ReportForm(forms.Form):
    by = forms.CharField(label="Group by", max_length=255, widget=forms.TextInput({"list": "groupings"}))
    since = forms.CharField(max_length=255, widget=forms.TextInput({"placeholder": "2026-01-31 or 30d"}))
    until = forms.CharField(required=False, max_length=255, widget=forms.TextInput({"placeholder": "Now"}))
    user = forms.CharField(required=False, max_length=255)
    workspace = forms.CharField(required=False, max_length=255)
    pool = forms.CharField(required=False, max_length=255)
    label = forms.CharField(required=False, max_length=255, widget=forms.TextInput({"placeholder": "KEY=VALUE"}))
    time_zone = forms.CharField(max_length=255)


class PoolChoice(forms.Form):
    pool = forms.CharField(max_length=255)


class PriceForm(EditForm):
    key, title, button = "price", "Price", "Save"
    hourly = forms.FloatField(
        label="US dollars an hour",
        required=False,
        min_value=0,
        max_value=prices.MAX_HOURLY,
        help_text="A new price applies from now on. Leave the field empty to remove the pool’s own price.",
    )
    per_gpu = forms.BooleanField(label="For each GPU, instead of each worker", required=False)

    def prepare(self) -> None:
        price = Price.objects.filter(pool=self.subject).order_by("id").last() or Price()
        self.initial = {"hourly": price.hourly, "per_gpu": price.per_gpu}

    def edited_fields(self) -> list[str]:
        """An amount means nothing without its unit, so an edit of either conflicts with a newer change of the other."""
        return list(self.fields) if super().edited_fields() else []

    def save(self, **edits: Any) -> str:
        price = prices.set_price(self.caller, prices.PriceIn(pool=self.subject.name, **edits))
        return f"Changed the price of {price['applies_to']}, from now on."


@require_safe
def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    defaults = {"by": "user", "since": "30d", "time_zone": timezone.get_current_timezone_name()}
    form = ReportForm(defaults | {key: text for key, text in request.GET.items() if text})
    context = {"form": form, "prices": prices.current_prices(caller)}
    context["pools"] = visible_pools(caller) if caller.is_admin else None
    try:
        if form.is_valid():
            context |= _results(request, report.Question(**form.cleaned_data))
    except Refused as refusal:
        add_refusal(form, refusal)
    return render(request, "jobs/usage/usage.html", context)


def set_price(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    caller.require_admin("set prices")
    form = PriceForm(request, get_pool(caller, clean_or_refuse(PoolChoice(request.GET))["pool"]))
    if form.submit():
        return redirect(reverse("usage", fragment="prices"))
    return render(request, "jobs/usage/price.html", {"forms": [form], "pool": form.subject})


def _results(request: HttpRequest, question: report.Question) -> dict[str, Any]:
    caller = caller_of(request)
    found = report.report(caller, question)
    span = found["until"] - found["since"]
    step = next((name for name, length in STEPS.items() if span <= MAX_BARS * length), "month")
    series = report.report(caller, question.model_copy(update={"by": step}), fresh=False)
    measures = {"cost": "Cost", "gpu_hours": "GPU-hours", "cpu_hours": "CPU-hours"}
    return {
        "csv_query": urlencode(question.model_dump(exclude_defaults=True)),
        "report": found,
        "page": page_of(request, found["rows"], ROWS_PER_PAGE),
        "charts": [_chart(series, step, name, title) for name, title in measures.items() if dict(found["total"])[name]],
        "step": step,
        "periods": report.PERIODS,
    }


def _chart(series: report.Report, step: str, measure: str, title: str) -> dict[str, Any]:
    """The data for a bar chart of one `measure`, such as "cost".

    `series` is a report grouped by `step`: "hour", "day" or "month". Periods with no usage get no bar.
    """
    rows: list[Any] = series["rows"]
    zone = ZoneInfo(series["time_zone"])
    bars = [
        {"name": row["group"][step], "value": row[measure], "idle": row[f"idle_{measure}"]}
        | _period_bounds(row["group"][step], step, zone)
        for row in rows
        if row[measure]
    ]
    first, last = (report.period_of(at, step, zone) for at in (series["since"], series["until"] - report.HOUR))
    axis = {"start": _period_bounds(first, step, zone)["start"], "end": _period_bounds(last, step, zone)["end"]}
    unit = "$" if measure == "cost" else ""
    return {
        "title": title,
        "unit": unit,
        "bars": bars,
        "total": dict(series["total"])[measure],
        "peak": max((bar["value"] for bar in bars), default=0),
        "series_json": json.dumps({**axis, "unit": unit, "bars": bars}, separators=(",", ":")),
    }


def _period_bounds(name: str, step: str, zone: ZoneInfo) -> dict[str, float]:
    """The start and end, as Unix times, of the hour, day or month in `name`, such as "2026-01" for a month."""
    start = report.start_of(name, zone)
    end = (start + timedelta(days=31)).replace(day=1) if step == "month" else start + STEPS[step]
    return {"start": start.timestamp(), "end": end.timestamp()}
