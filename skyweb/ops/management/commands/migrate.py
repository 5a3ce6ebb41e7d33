"""`skyweb manage migrate`: Django's command, with checks before it and the id counters kept."""

from typing import Any

from django.core.management.commands import migrate
from django.db import connection

from skyweb.base.db import schema
from skyweb.ops.backup import tables


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        schema.pending()  # Raises for a half-restored database, or a newer one, which Django would call up to date.
        # SQLite resets a table's id counter when a migration rebuilds the table. Ids of deleted rows would then be used
        # again, and so would the ids that a restore skipped.
        last_ids = {table: tables.last_id(table) for table in tables.names()} if connection.vendor == "sqlite" else {}
        try:
            super().handle(*args, **options)
        finally:
            for table in last_ids.keys() & tables.names():
                tables.skip_ids(table, last_ids[table])
