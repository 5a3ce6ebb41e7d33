"""The filters that a job list and the actions on many jobs accept."""

import re
from datetime import datetime

from ninja import Schema
from pydantic import Field

from jobs.models import Submission
from jobs.states import UNFINISHED, Status
from skyweb.base.errors import BadParameter, Refused
from skyweb.base.web.fields import Text

ID_PATTERN = r"#?([Aa]?)(\d{1,17})"


class Filters(Schema):
    status: list[Text] = Field(default=[], description="Repeat it, or separate with commas.", max_length=20)
    name: Text | None = None
    search: Text | None = Field(default=None, description="Part of a name, or a job's or an array's id.")
    user: Text | None = None
    pool: Text | None = None
    workspace: Text | None = None
    label: Text | None = Field(default=None, description="KEY=VALUE, or KEY alone.")
    array: Text | None = Field(default=None, description="An array id, such as A12.")
    error_key: Text | None = Field(default=None, description="With `array`: one group of its failures by error.")
    failed_on: Text | None = Field(default=None, description="With `array`: the jobs that failed on this worker.")
    submitted_after: datetime | None = None
    submitted_before: datetime | None = None
    skip_finished: bool = False


def refuse_empty(name: str, values: list[str]) -> None:
    """An empty filter often comes from an unset variable. Ignoring it would select more jobs than were meant."""
    if not any(value.replace(",", "").strip() for value in values):
        raise BadParameter(f"{name}: it is empty. Give it a value, or leave it out.")


def searched_id(text: str) -> tuple[bool, int | None]:
    """Returns whether a search is for an existing array, as `A5` is, and the id that it gives, as `12` and `#12` do."""
    if not (found := re.fullmatch(ID_PATTERN, text.strip())):
        return False, None
    if found[1] and not Submission.objects.filter(id=int(found[2]), is_array=True).exists():
        return False, None
    return bool(found[1]), int(found[2])


def statuses_of(filters: Filters) -> set[str] | None:
    """Returns the statuses that the filters allow, or None for all."""
    asked = {word.strip().upper() for words in filters.status for word in words.split(",") if word.strip()}
    if unknown := asked - set(Status):
        raise Refused(f"status: {min(unknown)!r} is not one of {', '.join(Status)}.")
    if filters.skip_finished:
        return (asked or set(Status)) & set(UNFINISHED)
    return asked or None
