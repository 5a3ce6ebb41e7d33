import sqlite3
from contextlib import closing

import pytest

GAP = 10**9


@pytest.mark.slow
def test_a_migration_that_rebuilds_a_sqlite_table_keeps_the_id_gap_of_a_restore(deployment):
    deployment.env.pop("SKYWEB_DATABASE_URL", None)
    deployment.cli("manage", "migrate", check=True)
    deployment.cli("manage", "migrate", "pools", "0003", check=True)
    with closing(sqlite3.connect(next(deployment.home.glob("*.sqlite3")), isolation_level=None)) as database:
        database.execute("DELETE FROM sqlite_sequence WHERE name = 'pools_worker'")
        database.execute("INSERT INTO sqlite_sequence VALUES ('pools_worker', ?)", [GAP])
        deployment.cli("manage", "migrate", check=True)
        assert database.execute("SELECT seq FROM sqlite_sequence WHERE name = 'pools_worker'").fetchall() == [(GAP,)]
