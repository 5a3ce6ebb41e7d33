"""Adds ended jobs to the tallies, so that counting a list never reads the history.

A job never changes once it has ended, and is marked in the transaction that adds it. So the tallies and the unmarked
jobs always sum to the truth, however late this runs, and moving a job costs the scheduler nothing.
"""

from collections import Counter, defaultdict

from django.db.models import Count, QuerySet
from django.db.models.functions import Coalesce

from jobs.access import among
from jobs.models import Job, NameList, Tally
from jobs.states import UNFINISHED, Status
from skyweb.base.database import writing
from skyweb.base.db import sql
from users.access import Caller, visible_workspaces
from users.models import User

ROUND = 500  # Jobs in one transaction. Fewer are left for later, since counting them costs a list little.

_ENDED = [status for status in Status if status not in UNFINISHED]
# No filter can name a key that has an equals sign, and it would be taken for another.
_LABELS = "JOIN (SELECT * FROM jobs_label WHERE key = replace(key, '=', '')) AS label USING (submission_id)"
_FACETS = {  # The value that a job has for each, and what must be joined to know it.
    Tally.Facet.ALL: ("''", ""),
    Tally.Facet.NAME: ("name", ""),
    Tally.Facet.ARRAY: (
        "CAST(submission_id AS text)",
        "JOIN jobs_submission one ON one.id = submission_id AND is_array",
    ),
    Tally.Facet.KEY: ("label.key", _LABELS),
    Tally.Facet.LABEL: ("label.key || '=' || label.value", _LABELS),
    Tally.Facet.MONTH: ("substr(CAST(submitted_at AS text), 1, 7)", ""),
}
_ALIKE = "status, workspace_id, owner_id, pool_id"
_ADD = f"""INSERT INTO jobs_tally AS was (facet, value, {_ALIKE}, jobs, oldest, newest)
    SELECT %s, {{}}, job.status, job.workspace_id, job.owner_id, job.pool_id,
        count(*), min(submission_id), max(submission_id)
    FROM jobs_job job {{}} WHERE job.id IN %s GROUP BY 2, 3, 4, 5, 6
    ON CONFLICT (facet, value, {_ALIKE}) DO UPDATE SET jobs = was.jobs + excluded.jobs,
        oldest = CASE WHEN was.oldest < excluded.oldest THEN was.oldest ELSE excluded.oldest END,
        newest = CASE WHEN was.newest > excluded.newest THEN was.newest ELSE excluded.newest END"""
_NEW_NAMES = """SELECT DISTINCT name FROM jobs_job WHERE id IN %s
    AND (SELECT 1 FROM jobs_tally WHERE facet = 'name' AND value = name LIMIT 1) IS NULL"""
_WAITING = "SELECT id FROM jobs_job WHERE NOT tallied AND status IN %s ORDER BY status, submission_id LIMIT %s"


def status_counts(jobs: QuerySet[Job]) -> Counter[str]:
    """It reads every one, so it is for jobs that were named. A `Selection` counts any others."""
    return Counter(dict(jobs.order_by().values_list(Coalesce("status", "status")).annotate(Count("id"))))


def array_counts(submission_ids: list[int]) -> dict[int, dict[str, int]]:
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    tallies = Tally.objects.filter(facet=Tally.Facet.ARRAY, value__in=[str(one) for one in submission_ids])
    # Naming every status leads to the index of the jobs that are not tallied.
    others = Job.objects.filter(status__in=Status.values, submission__in=submission_ids, tallied=False)
    sums = others.values_list("status", "submission").annotate(jobs=Count("*"))
    for status, submission_id, jobs in sums.union(tallies.values_list("status", "newest", "jobs"), all=True):
        counts[submission_id][status] += jobs
    return {submission_id: dict(own) for submission_id, own in counts.items()}


def job_owners(caller: Caller) -> QuerySet[User]:
    """Of the jobs that the caller may see."""
    visible = among("workspace", visible_workspaces(caller))
    tallied = Tally.objects.filter(visible, facet=Tally.Facet.ALL).values("owner")
    others = Job.objects.filter(visible, tallied=False).values_list(Coalesce("owner", "owner"))
    return User.objects.filter(id__in=tallied.union(others))


def advance(size: int = ROUND) -> bool:
    """One round, if that many jobs wait for one."""
    with writing(wake=None):
        job_ids = [job_id for (job_id,) in sql.values(_WAITING, _ENDED, size)]
        if len(job_ids) < size:
            return False
        add(job_ids)
        sql.values("UPDATE jobs_job SET tallied = TRUE WHERE id IN %s", job_ids)
    return True


def add(job_ids: list[int]) -> None:
    if names := "\n".join(name for (name,) in sql.values(_NEW_NAMES, job_ids)):
        NameList.objects.create(names=names, lowered=names.lower())
    for facet, source in _FACETS.items():
        sql.values(_ADD.format(*source), facet.value, job_ids)
