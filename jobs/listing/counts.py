"""Adds ended jobs to the tallies, so that counting a list never reads the history.

A job never changes once it has ended, and is marked in the transaction that adds it. So the tallies and the unmarked
jobs always sum to the truth, however late this runs, and moving a job costs the scheduler nothing.
"""

from jobs.models import NameList, Tally
from jobs.states import UNFINISHED, Status
from skyweb.base.database import writing
from skyweb.base.db import sql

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
