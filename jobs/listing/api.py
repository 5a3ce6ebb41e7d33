"""The REST route that describes an array."""

from django.http import HttpRequest
from django.utils import timezone
from ninja import Router

from jobs.listing.array_detail import ArrayDetail, array_detail
from skyweb.base.web.fields import Text
from users.access import caller_of

router = Router(tags=["jobs"])


@router.get("/arrays/{array}", response=ArrayDetail)
def show_array(request: HttpRequest, array: Text) -> ArrayDetail:
    """Takes an array's id, such as A12. Each rank counts as its latest try."""
    return array_detail(caller_of(request), array, timezone.now())
