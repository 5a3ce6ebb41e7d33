"""The usage page, with its table, charts and price form."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST, require_safe

from jobs.usage import prices, report
from pools.access import visible_pools
from skyweb.base.web.forms import clean_or_refuse
from skyweb.base.web.pages import redirect_back
from users.access import caller_of

MAX_ROWS, MAX_BARS = 200, 125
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


class PriceForm(forms.Form):
    pool = forms.CharField(max_length=255)
    hourly = forms.FloatField(required=False, min_value=0, max_value=prices.MAX_HOURLY)
    per_gpu = forms.BooleanField(required=False)


@require_safe
def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    form = ReportForm({"by": "user", "since": "30d"} | {key: text for key, text in request.GET.items() if text})
    question = report.Question(**clean_or_refuse(form))
    found = report.report(caller, question)
    span = found["until"] - found["since"]
    step = next((name for name, length in STEPS.items() if span <= MAX_BARS * length), "month")
    series = report.report(caller, question.model_copy(update={"by": step}), fresh=False)
    measures = {"cost": "Cost", "gpu_hours": "GPU-hours", "cpu_hours": "CPU-hours"}
    context = {
        "form": form,
        "csv_query": urlencode(question.model_dump(exclude_defaults=True)),
        "report": found,
        "rows": found["rows"][:MAX_ROWS],
        "charts": [_chart(series, step, name, title) for name, title in measures.items() if dict(found["total"])[name]],
        "step": step,
        "prices": prices.current_prices(caller),
        "pools": visible_pools(caller) if caller.is_admin else None,
    }
    return render(request, "jobs/usage/usage.html", context)


@require_POST
def set_price(request: HttpRequest) -> HttpResponse:
    price = prices.set_price(caller_of(request), prices.PriceIn(**clean_or_refuse(PriceForm(request.POST))))
    messages.success(request, f"Changed the price of {price['applies_to']}, from now on.")
    return redirect_back(request, "usage")


def _chart(series: report.Report, step: str, measure: str, title: str) -> dict[str, Any]:
    """The data for a bar chart of one `measure`, such as "cost".

    `series` is a report grouped by `step`: "hour", "day" or "month". Periods with no usage get no bar.
    """
    rows: list[Any] = series["rows"]
    bars = [
        {"name": row["group"][step], "value": row[measure], "idle": row[f"idle_{measure}"]}
        | _period_bounds(row["group"][step], step)
        for row in rows
        if row[measure]
    ]
    first, last = (f"{at:{report.PERIODS[step]}}" for at in (series["since"], series["until"] - report.HOUR))
    axis = {"start": _period_bounds(first, step)["start"], "end": _period_bounds(last, step)["end"]}
    unit = "$" if measure == "cost" else ""
    return {
        "title": title,
        "unit": unit,
        "bars": bars,
        "total": dict(series["total"])[measure],
        "peak": max((bar["value"] for bar in bars), default=0),
        "series_json": json.dumps({**axis, "unit": unit, "bars": bars}, separators=(",", ":")),
    }


def _period_bounds(name: str, step: str) -> dict[str, float]:
    """The start and end, as Unix times, of the hour, day or month in `name`, such as "2026-01" for a month."""
    start = datetime.strptime(name, report.PERIODS[step]).replace(tzinfo=UTC)
    end = (start + timedelta(days=31)).replace(day=1) if step == "month" else start + STEPS[step]
    return {"start": start.timestamp(), "end": end.timestamp()}
