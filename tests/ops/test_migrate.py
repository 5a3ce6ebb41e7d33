"""`skyweb manage migrate`, on databases of its own."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.harness import Deployment

GAP = 10**9
MIGRATE_STEP_BY_STEP = """
from django.core.management import call_command
from django.core.management.commands import migrate
call_command(migrate.Command(), verbosity=0)
"""
# Leaves out the names that a database or Django makes up, and values that are random or are times.
DESCRIBE = """
import json, re
from django.apps import apps
from django.db import connection, models
from skyweb.base.db import schema
from skyweb.ops.backup import tables

def describe(model):
    table, look = model._meta.db_table, connection.introspection
    named = {one.name for one in (*model._meta.indexes, *model._meta.constraints)}
    with connection.cursor() as cursor:
        columns = sorted(map(repr, look.get_table_description(cursor, table)))
        found = look.get_constraints(cursor, table).items()
        constraints = sorted(repr([name * (name in named), sorted(one.items())]) for name, one in found)
    if connection.vendor == "sqlite":
        indexes = tables.run("SELECT sql FROM sqlite_master WHERE type = 'index' AND tbl_name = %s", table)
    else:
        indexes = tables.run("SELECT indexdef FROM pg_indexes WHERE tablename = %s", table)
    indexes = sorted(re.sub(r"INDEX \\S+", "INDEX", text) for (text,) in indexes if text)
    fields = model._meta.concrete_fields
    varying = [one for one in fields if isinstance(one, models.DateTimeField) or one.get_default() != one.get_default()]
    rows = model._base_manager.order_by("pk").values(*(one.attname for one in fields if one not in varying))
    return [columns, constraints, indexes, list(map(repr, rows)), tables.last_id(table)]

found = {model._meta.db_table: describe(model) for model in apps.get_models(include_auto_created=True)}
print(json.dumps(found | {"tables": sorted(tables.names()), "migrations": sorted(schema.applied())}))
"""


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_new_database_is_what_the_migrations_would_have_made():
    described = []
    for create in ('from django.core.management import call_command; call_command("migrate")', MIGRATE_STEP_BY_STEP):
        with Deployment(fresh=True) as deployment:
            printed = deployment.cli(
                "manage", "shell", "-v0", "-c", f"exec({create + DESCRIBE!r}, {{}})", check=True
            ).stdout
        assert ("Created the tables." in printed) == (create != MIGRATE_STEP_BY_STEP)
        described.append(json.loads(printed.splitlines()[-1]))
    # Django's own migration gives that table, which skyweb never uses, a wider id than its model has.
    for table in (described[0] | described[1]).keys() - {"auth_group_permissions"}:
        assert described[0][table] == described[1][table], table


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
