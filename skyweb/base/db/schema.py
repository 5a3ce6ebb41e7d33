"""Checks that the database has exactly the migrations that this release expects."""

import logging
import os
import pkgutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connection
from django.db.backends.signals import connection_created

from skyweb import __version__
from skyweb.base import restore_state
from skyweb.base.hooks import Hook
from skyweb.base.wording import listed

logger = logging.getLogger(__name__)
Migration = tuple[str, str]  # The app's label and the migration's name.


@Hook
def has_files_to_convert() -> bool:
    """Whether the home has files that `migrate` has yet to convert. The jobs app implements this."""
    raise NotImplementedError


def guard() -> None:
    """Checks the migrations on the first database connection, and exits with an error if they do not match.

    This call does not block. If the database is down, the check runs once it is reachable, before any other query.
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
    if has_files_to_convert():
        raise ImproperlyConfigured(
            f"{settings.HOME} has uploads or outputs of an earlier release. Run `skyweb manage migrate` on this"
            " machine, which converts them."
        )


def pending() -> set[Migration]:
    """Returns the unapplied migrations. Raises if the database is newer than this release, or half restored."""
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
    """Returns this release's migrations that are not in `done`, and those in `done` that this release does not have.

    Apps that are not installed are ignored.
    """
    done = {(label, name) for label, name in done if label in apps.app_configs}
    files = {
        (app.label, module.name)
        for app in apps.get_app_configs()
        for module in pkgutil.iter_modules([str(Path(app.path, "migrations"))])
    }
    if files == done:  # The usual case. Comparing file names avoids the time and memory of importing the migrations.
        return set(), set()

    from django.db.migrations.loader import MigrationLoader

    known = MigrationLoader(None).disk_migrations
    squashed = {(label, name) for migration in known.values() for label, name in migration.replaces}
    return known.keys() - done, done - known.keys() - squashed


def names(migrations: Iterable[Migration]) -> str:
    return listed(map(".".join, sorted(migrations)), limit=3)
