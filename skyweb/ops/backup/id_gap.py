"""Which ids a restored database may give. Those given after its backup live on in logs, agents, machines and scripts.

Nothing records them, so the clock stands in: a restore starts each table at the deployment's age times a rate that
no server keeps up. Any later restore, of any backup, therefore starts above all that an earlier one has given.
"""

import time

from django.apps import apps
from django.db.models import BigAutoField, Min

from pools.models import Pool
from skyweb.ops.backup import tables

APPS = ("jobs", "pools", "users", "skycompat")  # A plugin may keep its own ids in smaller columns.
PER_JOB = ("jobs_submission", "jobs_job", "jobs_task", "jobs_attempt", "jobs_allocation", "jobs_event")
PER_JOB_RATE, OTHER_RATE = 10_000, 100  # Ids a second.
CLOCK_ERROR = 600


def skip_unknown(backed_up_at: float, but_for_jobs: bool = False) -> None:
    now = time.time()
    born_at = Pool.objects.aggregate(first=Min("created_at"))["first"].timestamp()
    for model in apps.get_models():
        name = model._meta.db_table
        is_ours = model._meta.app_label in APPS and isinstance(model._meta.pk, BigAutoField)
        if is_ours and not (but_for_jobs and name == "jobs_job"):
            rate = PER_JOB_RATE if name in PER_JOB else OTHER_RATE
            by_age = rate * (now - born_at + CLOCK_ERROR)
            # The larger only where someone has chosen higher ids, or a clock is wrong.
            by_backup = tables.last_id(name) + rate * abs(now - backed_up_at)
            tables.skip_ids(name, int(max(by_age, by_backup)))
