"""`skyweb manage migrate`: Django's command, but it checks the database, keeps SQLite's ids and converts old files."""

import contextlib
import sys
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError
from django.core.management.commands import migrate
from django.db import Error, connection

from jobs import upgrade
from skyweb.base.db import schema
from skyweb.base.errors import Refused
from skyweb.ops.backup import new_tables, tables
from skyweb.ops.backup.create import exclusive_lock


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        # Raises if the database is half restored, or newer than this release, which Django would report as up to date.
        schema.pending()
        is_plain = not any(options[name] for name in ("app_label", "plan", "check_unapplied", "fake", "prune"))
        if is_plain and not connection.introspection.table_names():
            new_tables.create()
            if options["verbosity"]:
                self.stdout.write("Created the tables.")
        # SQLite resets a table's id counter when a migration rebuilds the table. Ids of deleted rows would then be used
        # again, and so would the ids that a restore skipped.
        last_ids = {table: tables.last_id(table) for table in tables.names()} if connection.vendor == "sqlite" else {}
        try:
            super().handle(*args, **options)
        finally:
            for table in last_ids.keys() & tables.names():
                tables.skip_ids(table, last_ids[table])
        if options["check_unapplied"] and upgrade.is_due():
            sys.exit(1)
        if not (options["plan"] or options["check_unapplied"] or schema.pending()):
            convert_files(self)


def convert_files(command: BaseCommand) -> None:
    def say(line: str) -> None:
        command.stdout.write(line)
        command.stdout.flush()

    # The conversion deletes files that a backup may be about to copy.
    busy = f"A backup or another `migrate` is running in {settings.HOME}. Run `skyweb manage migrate` after it."
    try:
        with exclusive_lock(settings.HOME, busy) if upgrade.is_due() else contextlib.nullcontext():
            upgrade.convert(say, command.stderr.write)
    except Refused as error:
        raise CommandError(error) from error
    except Error as error:
        raise CommandError(f"Cannot use the database: {error}. Mend that, and run `skyweb manage migrate`.") from error
