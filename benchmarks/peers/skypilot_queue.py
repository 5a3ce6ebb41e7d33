"""Runs in SkyPilot's environment: creates one waiting job, and copies its rows until there are argv[1] jobs."""

import sqlite3
import sys
from pathlib import Path

from sky.jobs import state
from sky.utils.common_utils import get_user_hash

first = state.set_job_info_without_job_id("waiting", "default", "sky jobs launch", None, None, get_user_hash())
state.set_pending(first, 0, "waiting", "1x[CPU:1]", "{}")
with sqlite3.connect(Path.home() / ".sky/spot_jobs.db", timeout=60) as database:
    database.row_factory = sqlite3.Row
    for table in ("job_info", "spot"):
        row = dict(database.execute(f"SELECT * FROM {table}").fetchone())
        ids = row.keys() & {"job_id", "spot_job_id"}
        copies = [row | dict.fromkeys(ids, first + number) for number in range(1, int(sys.argv[1]))]
        database.executemany(f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in row)})", copies)
