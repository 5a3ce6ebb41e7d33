from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST, require_safe

from jobs.usage import prices, report
from pools.access import visible_pools
from skyweb.base.web.pages import back, cleaned
from users.access import caller_of

MOST_ROWS, MOST_BARS = 200, 125
STEPS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "month": timedelta(days=28)}


class QuestionForm(forms.Form):
    by = forms.CharField(label="Group by", max_length=255, widget=forms.TextInput({"list": "groupings"}))
    since = forms.CharField(max_length=255, widget=forms.TextInput({"placeholder": "2026-01-31 or 30d"}))
    until = forms.CharField(required=False, max_length=255, widget=forms.TextInput({"placeholder": "Now"}))
    user = forms.CharField(required=False, max_length=255)
    workspace = forms.CharField(required=False, max_length=255)
    pool = forms.CharField(required=False, max_length=255)
    label = forms.CharField(required=False, max_length=255, widget=forms.TextInput({"placeholder": "KEY=VALUE"}))


class PriceForm(forms.Form):
    pool = forms.CharField(max_length=255)
    hourly = forms.FloatField(required=False, min_value=0, max_value=prices.MOST_HOURLY)
    per_gpu = forms.BooleanField(required=False)


@require_safe
def show(request: HttpRequest) -> HttpResponse:
    caller = caller_of(request)
    form = QuestionForm({"by": "user", "since": "30d"} | {key: text for key, text in request.GET.items() if text})
    question = report.Question(**cleaned(form))
    found = report.report(caller, question)
    span = found["until"] - found["since"]
    step = next((name for name, length in STEPS.items() if span <= MOST_BARS * length), "month")
    series = report.report(caller, question.model_copy(update={"by": step}), fresh=False)
    measures = {"cost": "Cost", "gpu_hours": "GPU-hours", "cpu_hours": "CPU-hours"}
    context = {
        "form": form,
        "csv_query": urlencode(question.model_dump(exclude_defaults=True)),
        "report": found,
        "rows": found["rows"][:MOST_ROWS],
        "charts": [_chart(series, step, name, title) for name, title in measures.items() if dict(found["total"])[name]],
        "step": step,
        "prices": prices.current_prices(caller),
        "pools": visible_pools(caller) if caller.is_admin else None,
    }
    return render(request, "jobs/usage/usage.html", context)


@require_POST
def set_price(request: HttpRequest) -> HttpResponse:
    price = prices.set_price(caller_of(request), prices.PriceIn(**cleaned(PriceForm(request.POST))))
    messages.success(request, f"Changed the price of {price['applies_to']}, from now on.")
    return back(request, "usage")


def _chart(series: report.Report, step: str, measure: str, title: str) -> dict[str, Any]:
    """Bars in a box 100 wide and 100 high, each with its idle part on top."""
    since, until = series["since"], series["until"]
    moments = [since + index * STEPS[step] for index in range((until - since) // STEPS[step])]
    names = sorted({f"{at:{report.PERIODS[step]}}" for at in (since, *moments, until - report.HOUR)})
    rows: dict[Any, Any] = {row["group"][step]: row for row in series["rows"]}
    peak, width = max((row[measure] or 0 for row in rows.values()), default=0), 100 / len(names)
    bars = [
        {"name": name, "value": value, "idle": idle, "x": (index + 0.1) * width}
        | {"top": 100 - 100 * value / peak, "busy_top": 100 - 100 * (value - idle) / peak}
        for index, name in enumerate(names)
        if name in rows and (value := rows[name][measure])
        for idle in [rows[name][f"idle_{measure}"]]
    ]
    amounts = {"total": dict(series["total"])[measure], "peak": peak, "unit": "$" * (measure == "cost")}
    return {"title": title, "bars": bars, "width": 0.8 * width, "first": names[0], "last": names[-1], **amounts}
