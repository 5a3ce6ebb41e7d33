"""What the dashboard and the admin ask before they act on jobs.

The jobs of a busy array change by the second, so a question whose counts had to stay the same would be asked for ever.
Each question sends back the ids that it counted instead, and the answer reaches only those.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from django.db.models import QuerySet

from jobs.access import parse_target, visible_jobs
from jobs.actions.id_ranges import as_ranges, id_filter
from jobs.actions.shown import Shown
from jobs.actions.tries import JobsBySubmission, as_targets
from jobs.models import Job
from jobs.states import WAITING, Status
from jobs.views.actions import describe_jobs
from skyweb.base.web.confirmation import Question
from skyweb.base.wording import listed
from users.access import Caller
from users.models import User

MAX_NAMED = 10
FRESH_START = "A retry from nothing has a new task id, and uses no saved output and no finished stage."


class Row(NamedTuple):
    id: int
    status: str
    owner_id: int
    submission_id: int


def rows_of(jobs: QuerySet[Job]) -> list[Row]:
    return sorted(map(Row._make, jobs.values_list("id", "status", "owner", "submission")))


def about(
    caller: Caller, shown: Shown, rows: list[Row], verb: str, losses: Sequence[str] = (), **fields: str
) -> Question:
    """Asks whether to act on the rows. `verb` has a place for its object, as in "Start {} afresh"."""
    ids = [row.id for row in rows]
    owners = Counter(row.owner_id for row in rows)
    names = dict(User.objects.filter(id__in=owners).values_list("id", "username"))
    whose = [f"{names[owner]} ({jobs:,})" if len(owners) > 1 else names[owner] for owner, jobs in owners.most_common()]
    notes = [f"{describe_jobs(ids).capitalize()} belong{'s' * (len(ids) == 1)} to {listed(whose, MAX_NAMED)}."]
    if shown.filters:
        notes.append(f"This covers only the jobs that match {shown.filters}.")
    if shown.ticked is None:
        notes.append(f"It covers {'' if caller.is_admin else 'your own jobs on '}every page of the list.")
    button = verb.format(f"{len(ids):,} job{'s' * (len(ids) > 1)}")
    return Question(f"{verb.format(_subject(shown))}?", button, losses, notes, {"counted": as_ranges(ids), **fields})


def about_cancel(caller: Caller, shown: Shown, rows: list[Row], dependents: JobsBySubmission) -> Question:
    running = [row.id for row in rows if row.status not in WAITING]
    losses = [
        *_counted(len(rows) - len(running), "is waiting", "are waiting"),
        *_counted(len(running), "is running, and will be stopped", "are running, and will be stopped"),
        *_describe_dependents(caller, dependents),
    ]
    return about(caller, shown, rows, "Cancel {}", losses, running=as_ranges(running), dependents=as_ranges(dependents))


def about_retry(caller: Caller, shown: Shown, rows: list[Row], fresh: bool) -> Question:
    succeeded, cancelled = (sum(row.status == one for row in rows) for one in (Status.SUCCEEDED, Status.CANCELLED))
    start = "start from nothing" if fresh else "go on from any saved output"
    losses = [
        *_counted(len(rows) - succeeded - cancelled, f"failed, and will {start}"),
        *_counted(cancelled, f"was cancelled, and will {start}", f"were cancelled, and will {start}"),
        *_counted(succeeded, "succeeded, and will run again from nothing"),
        *[FRESH_START] * bool(fresh or succeeded),
    ]
    return about(caller, shown, rows, "Start {} afresh" if fresh else "Retry {}", losses)


def _subject(shown: Shown) -> str:
    if shown.ticked is None:
        return "all the jobs that match"
    if len(shown.ticked) > 1:
        return "the ticked jobs"
    is_array, number = parse_target(shown.ticked[0])
    return f"these jobs of A{number}" if is_array else f"job {number}"


def _counted(jobs: int, of_one: str, of_several: str = "") -> list[str]:
    return [f"1 job {of_one}." if jobs == 1 else f"{jobs:,} jobs {of_several or of_one}."] * bool(jobs)


def _describe_dependents(caller: Caller, dependents: JobsBySubmission) -> list[str]:
    firsts = visible_jobs(caller).filter(id_filter(sorted(ids[0] for ids in dependents.values())))
    owners = dict(firsts.order_by("id").values_list("submission", "owner__username"))
    names = []
    for submission, owner in list(owners.items())[:MAX_NAMED]:
        ids = dependents[submission]
        is_array = as_targets({submission: ids}) != ids
        names.append(f"{f'A{submission}' if is_array else describe_jobs(ids)} of {owner}")
    names += [f"those of {len(owners) - MAX_NAMED:,} more launches"] * (len(owners) > MAX_NAMED)
    jobs, cancelled = sum(len(dependents[one]) for one in owners), "will be cancelled too"
    sentences = _counted(
        jobs, *(f"that {verb} on this {cancelled}: {listed(names, MAX_NAMED + 1)}" for verb in ("depends", "depend"))
    )
    return sentences + [f"Dependent jobs that you cannot see {cancelled}."] * (len(owners) < len(dependents))
