"""The REST routes for usage reports and prices."""

from django.http import HttpRequest, HttpResponse
from ninja import Query, Router

from jobs.usage import prices, report
from skyweb.base.web.openapi import CSV, returns
from skyweb.base.web.paging import ShortPaging, list_of
from users.access import caller_of

router = Router(tags=["usage"])
CSV_HEADERS = {"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": 'attachment; filename="usage.csv"'}


@router.get("/usage", response=report.Report)
def show_usage(request: HttpRequest, question: Query[report.Question]) -> report.Report:
    """Reports GPU-hours, CPU-hours and cost, including idle time, for the workspaces that you can see."""
    return report.report(caller_of(request), question)


@router.get("/usage.csv", openapi_extra=returns(CSV))
def export_usage(request: HttpRequest, question: Query[report.Question]) -> HttpResponse:
    return HttpResponse(report.as_csv(report.report(caller_of(request), question)), headers=CSV_HEADERS)


@router.get("/prices", response=list_of("prices", prices.PriceOut))
def list_prices(request: HttpRequest, paging: Query[ShortPaging]) -> object:
    return paging.page("prices", prices.current_prices(caller_of(request)))


@router.post("/prices", response=prices.PriceOut)
def set_price(request: HttpRequest, body: prices.PriceIn) -> prices.PriceOut:
    """Sets the price of machines that have no cloud price, from now on. Past costs do not change."""
    return prices.set_price(caller_of(request), body)
