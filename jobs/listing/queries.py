from jobs.models import Job, Submission
from skyweb.base.db import sql


def load_jobs(job_ids: list[int], defer: tuple[str, ...] = Submission.FOR_PEOPLE) -> list[Job]:
    """With the rows that a list shows. A join would build an owner, a workspace and a pool anew for every job."""
    found = sql.by_id(Job, job_ids)
    jobs = [found[job_id] for job_id in job_ids if job_id in found]
    sql.attach(jobs, "submission", defer=defer)
    for relation in ("owner", "workspace", "pool", "queued_as"):
        sql.attach(jobs, relation)
    return jobs
