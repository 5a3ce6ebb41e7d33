from ninja import Router

from jobs.api import jobs
from jobs.logs import api as logs_api
from jobs.logs import api_parts
from jobs.notifications import api as notifications_api
from jobs.queue import api as queue_api
from jobs.schedules import api as schedules_api
from jobs.storage.api import commits, outputs, uploads, volumes
from jobs.usage import api as usage_api

router = Router()
for part in (
    jobs,
    queue_api,
    schedules_api,
    notifications_api,
    usage_api,
    logs_api,
    api_parts,
    outputs,
    volumes,
    uploads,
    commits,
):
    router.add_router("", part.router)
