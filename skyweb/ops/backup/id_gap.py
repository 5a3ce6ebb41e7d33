"""Makes a restored database skip every id that the old server may have assigned after the backup.

Those ids still appear in logs, agents, machines and scripts, but the backup cannot list them. So each table continues
from the deployment's age times a rate that no server sustains. A later restore, of any backup, therefore starts above
every id that an earlier restore assigned.
"""

import time

from django.apps import apps
from django.db.models import BigAutoField, Min

from pools.models import Pool
from skyweb.ops.backup import tables

APPS = ("jobs", "pools", "users", "skycompat")  # Not plugins, whose id columns may be too small for the gap.
PER_JOB = ("jobs_submission", "jobs_job", "jobs_task", "jobs_attempt", "jobs_allocation", "jobs_event")
PER_JOB_RATE, OTHER_RATE = 10_000, 100  # Ids a second.
CLOCK_ERROR = 600  # Seconds by which the clock may be behind.


def skip_unknown(backed_up_at: float, except_job_ids: bool = False) -> None:
    now = time.time()
    created_at = Pool.objects.aggregate(first=Min("created_at"))["first"].timestamp()
    for model in apps.get_models():
        name = model._meta.db_table
        is_ours = model._meta.app_label in APPS and isinstance(model._meta.pk, BigAutoField)
        if is_ours and not (except_job_ids and name == "jobs_job"):
            rate = PER_JOB_RATE if name in PER_JOB else OTHER_RATE
            by_age = rate * (now - created_at + CLOCK_ERROR)
            # This exceeds `by_age` only if someone has chosen higher ids, or a clock is wrong.
            by_backup = tables.last_id(name) + rate * abs(now - backed_up_at)
            tables.skip_ids(name, int(max(by_age, by_backup)))
