"""Whether the database's tables are those that this release expects."""

import logging
import os
import pkgutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connection
from django.db.backends.signals import connection_created

from skyweb import __version__
from skyweb.base import restore_state
from skyweb.base.wording import listed

logger = logging.getLogger(__name__)
Migration = tuple[str, str]  # An app's label, and a name.


def guard() -> None:
    """Ends the process, saying why, as soon as its first connection finds a database that is older or newer.

    It waits for nothing, so a database that is down at the start is checked when it is back, before any other use.
    """

    def check(**_: object) -> None:
        try:
            require_current()
        except ImproperlyConfigured as error:
            logger.critical("%s", error)
            os._exit(1)
        restore_state.mark_serving()
        connection_created.disconnect(check)

    def connect() -> None:
        with suppress(Error):
            connection.ensure_connection()
        connection.close()

    connection_created.connect(check, weak=False)
    threading.Thread(target=connect, daemon=True).start()


def require_current() -> None:
    if lacking := pending():
        raise ImproperlyConfigured(
            f"The database lacks {len(lacking)} of the migrations of skyweb {__version__}. Run `skyweb manage migrate`,"
            " with the same SKYWEB_HOME and SKYWEB_DATABASE_URL."
        )


def pending() -> set[Migration]:
    """What `migrate` would apply. Raises for a database that is newer than this release, or half restored."""
    restore_state.require_finished()
    lacking, unknown = compare(applied())
    if unknown:
        raise ImproperlyConfigured(
            f"The database is newer than skyweb {__version__}: it has {names(unknown)}."
            " Install the release that migrated it, or restore a backup from before the upgrade."
        )
    return lacking


def applied() -> set[Migration]:
    if "django_migrations" not in connection.introspection.table_names():
        return set()
    with connection.cursor() as cursor:
        cursor.execute("SELECT app, name FROM django_migrations")
        return set(cursor.fetchall())


def compare(done: set[Migration]) -> tuple[set[Migration], set[Migration]]:
    """The migrations that are not among those done, and the done ones that no installed app of their label knows."""
    done = {(label, name) for label, name in done if label in apps.app_configs}
    files = {
        (app.label, module.name)
        for app in apps.get_app_configs()
        for module in pkgutil.iter_modules([str(Path(app.path, "migrations"))])
    }
    if files == done:  # The usual case, told without the time and memory that importing them takes.
        return set(), set()

    from django.db.migrations.loader import MigrationLoader

    known = MigrationLoader(None).disk_migrations
    squashed = {(label, name) for migration in known.values() for label, name in migration.replaces}
    return known.keys() - done, done - known.keys() - squashed


def names(migrations: Iterable[Migration]) -> str:
    return listed(map(".".join, sorted(migrations)), limit=3)
