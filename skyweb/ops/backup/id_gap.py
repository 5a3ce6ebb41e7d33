"""Makes a restored database skip every id that the old server may have assigned after the backup.

Those ids still appear in logs, agents, machines and scripts, but the backup cannot list them. So each table's next id
becomes the installation's age in seconds times a rate of ids a second that no server sustains. As that number only
grows, a later restore, of any backup, also starts above every id that was assigned after an earlier restore.
"""

import time

from django.apps import apps
from django.db.models import BigAutoField, Min

from pools.models import Pool
from skyweb.ops.backup import tables

# Plugins are left out, since their id columns may be too small for such large ids.
APPS = ("jobs", "pools", "users", "skycompat")
PER_JOB = ("jobs_submission", "jobs_job", "jobs_task", "jobs_attempt", "jobs_allocation", "jobs_event")
PER_JOB_RATE, OTHER_RATE = 10_000, 100  # Ids a second, above what any server sustains.
CLOCK_ERROR = 600  # Seconds added to the installation's age, in case this machine's clock is behind.


def skip_unknown(backed_up_at: float, except_job_ids: bool = False) -> None:
    now = time.time()
    created_at = Pool.objects.aggregate(first=Min("created_at"))["first"].timestamp()
    for model in apps.get_models():
        name = model._meta.db_table
        is_ours = model._meta.app_label in APPS and isinstance(model._meta.pk, BigAutoField)
        if is_ours and not (except_job_ids and name == "jobs_job"):
            rate = PER_JOB_RATE if name in PER_JOB else OTHER_RATE
            by_age = rate * (now - created_at + CLOCK_ERROR)
            # This exceeds `by_age` only if ids were set higher by hand, as with --next-job-id, or a clock is wrong.
            by_backup = tables.last_id(name) + rate * abs(now - backed_up_at)
            tables.skip_ids(name, int(max(by_age, by_backup)))
