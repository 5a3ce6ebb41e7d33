"""Plain SQL for loading a page of jobs and for updating the tallies."""

from django.db.models.expressions import RawSQL

from jobs.models import Job, Submission, Tally
from jobs.states import UNFINISHED, Status
from skyweb.base.db import sql

_ENDED = [status for status in Status if status not in UNFINISHED]
# Skip label keys that contain "=". A label filter is split at its first "=", so it can never name such a key, and the
# tally's KEY=VALUE would be ambiguous.
_LABELS = "JOIN (SELECT * FROM jobs_label WHERE key = replace(key, '=', '')) AS label USING (submission_id)"
_FACETS = {  # For each facet: the SQL expression for a job's value, and the join that it needs.
    Tally.Facet.ALL: ("''", ""),
    Tally.Facet.NAME: ("name", ""),
    Tally.Facet.ARRAY: (
        "CAST(one.id AS text)",
        "JOIN jobs_submission one ON one.id = coalesce(member_of_id, submission_id) AND is_array",
    ),
    Tally.Facet.KEY: ("label.key", _LABELS),
    Tally.Facet.LABEL: ("label.key || '=' || label.value", _LABELS),
    Tally.Facet.MONTH: ("substr(CAST(submitted_at AS text), 1, 7)", ""),
}
_GROUP_COLUMNS = "status, workspace_id, owner_id, pool_id, superseded"
_ADD = f"""INSERT INTO jobs_tally AS was (facet, value, {_GROUP_COLUMNS}, jobs, oldest, newest)
    SELECT %s, {{}}, job.status, job.workspace_id, job.owner_id, job.pool_id, %s,
        count(*), min(submission_id), max(submission_id)
    FROM jobs_job job {{}} WHERE job.id IN %s GROUP BY 2, 3, 4, 5, 6
    ON CONFLICT (facet, value, {_GROUP_COLUMNS}) DO UPDATE SET jobs = was.jobs + excluded.jobs,
        oldest = CASE WHEN was.oldest < excluded.oldest THEN was.oldest ELSE excluded.oldest END,
        newest = CASE WHEN was.newest > excluded.newest THEN was.newest ELSE excluded.newest END"""
_NEW_NAMES = """SELECT DISTINCT name FROM jobs_job WHERE id IN %s
    AND (SELECT 1 FROM jobs_tally WHERE facet = 'name' AND value = name AND NOT superseded LIMIT 1) IS NULL"""
_UNTALLIED = "SELECT id FROM jobs_job WHERE NOT tallied AND status IN %s ORDER BY status, submission_id LIMIT %s"


def load_jobs(job_ids: list[int], defer: tuple[str, ...] = Submission.DISPLAY_ONLY_FIELDS) -> list[Job]:
    """Loads the jobs in the given order, with the related rows that a list shows.

    The fields of `Submission` in `defer` are not loaded. Each relation has its own query, because a join would build a
    new owner, workspace and pool object for every job.
    """
    found = sql.by_id(Job, job_ids)
    jobs = [found[job_id] for job_id in job_ids if job_id in found]
    sql.attach(jobs, "submission", defer=defer)
    for relation in ("owner", "workspace", "pool", "queued_as"):
        sql.attach(jobs, relation)
    return jobs


def unix_time(column: str) -> RawSQL:
    """Selects a job's time as a number, which is several times as fast to read as a datetime."""
    return RawSQL(sql.unix_time_of(f"jobs_job.{column}"), ())


def untallied_ended_ids(limit: int) -> list[int]:
    return [job_id for (job_id,) in sql.values(_UNTALLIED, _ENDED, limit)]


def new_names(job_ids: list[int]) -> list[str]:
    """Returns those of the jobs' names that are not yet in any tally."""
    return [name for (name,) in sql.values(_NEW_NAMES, job_ids)]


def add_to_tallies(job_ids: list[int], superseded: bool = False) -> None:
    for facet, source in _FACETS.items():
        sql.values(_ADD.format(*source), facet.value, superseded, job_ids)


def mark_tallied(job_ids: list[int]) -> None:
    sql.values("UPDATE jobs_job SET tallied = TRUE WHERE id IN %s", job_ids)
