"""Plain SQL that runs in every scheduler pass."""

from jobs.states import UNFINISHED
from skyweb.base.db import sql

_DUE = """SELECT 'storage', id FROM jobs_storage WHERE removed_at IS NULL
        AND (cleanup_job IS NOT NULL OR (NOT persistent AND error = ''))
        AND NOT EXISTS (SELECT 1 FROM jobs_use JOIN jobs_job ON jobs_job.submission_id = jobs_use.submission_id
            WHERE storage_id = jobs_storage.id AND status IN %s)
    UNION ALL SELECT 'volume', id FROM pools_volume WHERE removed_at IS NULL AND cleanup_job IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM jobs_job WHERE id = cleanup_job AND status IN %s)
    UNION ALL SELECT 'found', id FROM pools_volume WHERE removed_at IS NULL AND found_on_id IS NOT NULL
        AND EXISTS (SELECT 1 FROM pools_worker WHERE id = found_on_id AND state <> 'gone')
        AND (EXISTS (SELECT 1 FROM pools_worker WHERE id = pools_volume.worker_id AND state = 'gone')
            OR EXISTS (SELECT 1 FROM pools_pool WHERE id = pools_volume.pool_id AND removed_at IS NOT NULL))
    UNION ALL SELECT 'moved', id FROM pools_volume WHERE redirected_up_to IS NOT NULL"""


def due_items() -> list[tuple[str, int]]:
    """Returns ("storage" or "volume", id) for each item whose deletion needs its next step.

    Either the job that deletes its data has ended, or it is non-persistent storage that no unfinished job uses.
    Also returns ("found", id) for each lost volume whose files a live worker has, and ("moved", id) for each whose jobs
    have not all followed it there.
    """
    return sql.values(_DUE, UNFINISHED, UNFINISHED)
