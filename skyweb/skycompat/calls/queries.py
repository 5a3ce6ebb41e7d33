"""Plain SQL for `sky jobs queue`, which can list thousands of jobs."""

from jobs.models import Task
from skyweb.base.db import sql


def load_tasks(job_ids: list[int]) -> list[Task]:
    """Loads these jobs' tasks with their pools, ordered by job and stage."""
    tasks = sql.select(Task, "job_id IN %s ORDER BY job_id, stage", job_ids)
    sql.attach(tasks, "pool")
    return tasks
