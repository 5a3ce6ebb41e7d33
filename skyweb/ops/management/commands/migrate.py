"""`skyweb manage migrate`: Django's command, but it checks the database first and preserves SQLite's id counters."""

from typing import Any

from django.core.management.commands import migrate
from django.db import connection

from skyweb.base.db import schema
from skyweb.ops.backup import tables


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        # Raises if the database is half restored, or newer than this release, which Django would report as up to date.
        schema.pending()
        # SQLite resets a table's id counter when a migration rebuilds the table. Ids of deleted rows would then be used
        # again, and so would the ids that a restore skipped.
        last_ids = {table: tables.last_id(table) for table in tables.names()} if connection.vendor == "sqlite" else {}
        try:
            super().handle(*args, **options)
        finally:
            for table in last_ids.keys() & tables.names():
                tables.skip_ids(table, last_ids[table])
