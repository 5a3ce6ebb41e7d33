"""Restores a backup into an empty home and an empty database, which may be SQLite or PostgreSQL."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.core.management.commands import migrate
from django.db import DataError, IntegrityError, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.utils import timezone

from jobs.restore import catch_up
from pools.models import Worker
from skyweb.base import restore_state
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from skyweb.ops.backup import file_format, id_gap, new_tables, tables
from skyweb.ops.backup.create import STAGING_FOLDER, exclusive_lock
from skyweb.ops.backup.file_format import Header


def restore(path: Path, drop_unknown: bool = False, next_job_id: int | None = None) -> Header:
    """Creates the tables as the backup's release had them, loads the rows, and then migrates to this release.

    If any row fails to load, the database is left unchanged.
    """
    folders = [settings.LOG_DIR, settings.UPLOAD_DIR, settings.OUTPUT_DIR]
    with _idle_home(), _staging() as staged:
        is_repeat = restore_state.database_is_unfinished()
        _require_idle_database(and_empty=not is_repeat)
        if restore_state.files_are_unfinished():
            _empty(folders)
        header = file_format.unpack(path, staged)
        folders = [] if header.database_only else folders
        if used := [folder for folder in folders if _entries(folder)]:
            raise Refused(f"{used[0]} holds files. Set SKYWEB_HOME to a new folder.")
        restore_state.mark_begun(with_files=bool(folders))
        # SQLite can alter tables in a transaction only if foreign key checks were turned off before it began.
        with connection.constraint_checks_disabled(), transaction.atomic():
            try:
                _create_tables(header)
                _load(header, staged / "tables", drop_unknown)
                _skip_used_ids(header)  # Before the migrations below, since they add rows that must not reuse ids.
            except BaseException:
                if not is_repeat:
                    restore_state.mark_finished()
                raise
        for folder in folders:
            for entry in _entries(staged / folder.name):
                shutil.move(entry, folder)
        _install_keys(staged / "keys")
        connection.close()  # The next connection turns SQLite's write-ahead log on again.
        # Use Django's `migrate` command, because skyweb's own refuses to run during a restore.
        call_command(migrate.Command(), verbosity=0, interactive=False, skip_checks=True)
        _prepare_to_serve(header, next_job_id)
        os.sync()
        # Clears `downtime_id`, so that a second restore of this backup assumes that data was lost since, and skips ids.
        restore_state.mark_serving()
    return header


def _prepare_to_serve(header: Header, next_job_id: int | None) -> None:
    """Advances the id counters, and begins the catch-up with workers.

    This runs after the migrations, because SQLite forgets a table's last id when a migration rebuilds the table.
    """
    with transaction.atomic():
        _skip_used_ids(header)
        tables.skip_ids("jobs_job", (next_job_id or 1) - 1)
        Worker.objects.update(connected=False)  # No job is placed on a worker until it reconnects.
        # If the backup's `downtime_id` is still current, no server has run since the backup, so nothing was lost.
        if not header.downtime or header.downtime != restore_state.downtime_id():
            restore_state.mark_restored(header.worker_folder)
            id_gap.skip_unknown(header.made_at, except_job_ids=next_job_id is not None)
            catch_up.begin(timezone.now())


def _skip_used_ids(header: Header) -> None:
    for name in tables.names() & header.tables.keys():
        tables.skip_ids(name, header.tables[name].last_id)


@contextmanager
def _idle_home() -> Iterator[None]:
    if os.geteuid() == 0 and settings.HOME.stat().st_uid != 0:
        raise Refused(f"Run this as the user who owns {settings.HOME}, or the server cannot read what it restores.")
    with ExitStack() as locks:
        for lock in (settings.HOME, settings.HOME / "up.lock", settings.HOME / "scheduler.lock"):
            if lock.exists():
                busy = f"{settings.HOME} is in use. Stop skyweb there, or use another home."
                locks.enter_context(exclusive_lock(lock, busy))
        yield


@contextmanager
def _staging() -> Iterator[Path]:
    shutil.rmtree(staged := settings.HOME / STAGING_FOLDER, ignore_errors=True)  # Left by a killed restore.
    staged.mkdir(mode=0o700)
    try:
        yield staged
    finally:
        shutil.rmtree(staged)


def _require_idle_database(and_empty: bool) -> None:
    """Refuses a database that has other connections or, with `and_empty`, one that holds data.

    A database with skyweb's tables but no users counts as empty, since all other data needs a user.
    """
    found, name = tables.names(), connection.settings_dict["NAME"]
    foreign_tables = found - set(connection.introspection.django_table_names())
    if and_empty and (foreign_tables or ("users_user" in found and tables.has_rows("users_user"))):
        raise Refused(f"The database {name} holds data. Restore into a new SKYWEB_HOME, or a new database.")
    if tables.has_other_connections():
        raise Refused(f"The database {name} is in use. Stop every process that is connected to it.")


def _create_tables(header: Header) -> None:
    """Replaces all tables with empty ones, as they were in the release that made the backup."""
    tables.drop_all()
    if new_tables.migrations() <= header.migrations:
        new_tables.create()
        connection.check_constraints()
    # PostgreSQL cannot alter a table that has pending constraint checks, so run the checks after each migration.
    executor = MigrationExecutor(connection, lambda *_: connection.check_constraints())
    graph = executor.loader.graph
    known = header.migrations & graph.nodes.keys()
    executor.migrate(
        [key for key in sorted(known) if not any(later.key in known for later in graph.node_map[key].children)]
    )
    for name in tables.names():
        tables.delete_rows(name)


def _load(header: Header, staged: Path, drop_unknown: bool) -> None:
    saved, created = {folder.name for folder in _entries(staged)}, tables.names()
    if (unknown := saved - created) and not drop_unknown:
        raise Refused(
            f"The backup has rows in {listed(sorted(unknown))}, which no installed app owns. Install the plugins and"
            " set the SKYWEB_OIDC_ variables as the old server had them, or leave those rows out with --drop-unknown."
        )
    for name in sorted(saved & created & header.tables.keys()):
        try:
            for part in _entries(staged / name):
                with part.open("rb") as lines:
                    tables.insert(name, header.tables[name].columns, lines)
        except (DataError, IntegrityError, ValueError) as error:
            raise Refused(f"This database refuses a row of {name}: {str(error).splitlines()[0]}") from None
    connection.check_constraints()


def _install_keys(staged: Path) -> None:
    for key in _entries(staged):
        own = settings.HOME / key.name
        if own == settings.ENCRYPTION_KEY_FILE and own.exists():  # Merge the files, so that no key is lost.
            key.write_text(
                "".join(f"{line}\n" for line in dict.fromkeys(f"{key.read_text()} {own.read_text()}".split()))
            )
        key.replace(own)


def _empty(folders: list[Path]) -> None:
    for entry in (entry for folder in folders for entry in _entries(folder)):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _entries(folder: Path) -> Collection[Path]:
    return sorted(entry for entry in folder.glob("*") if entry.name != "lost+found")
