"""Putting a backup into an empty home and database, of either kind."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.core.management.commands import migrate
from django.db import DataError, IntegrityError, OperationalError, connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.utils import timezone

from jobs.restore import catch_up
from pools.models import Worker
from skyweb.base import restore_state
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from skyweb.ops.backup import file_format, id_gap, tables
from skyweb.ops.backup.create import STAGING, alone
from skyweb.ops.backup.file_format import Header

OTHER_SESSIONS = """SELECT 1 FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL"""


def restore(path: Path, drop_unknown: bool = False, next_job_id: int | None = None) -> Header:
    """Nothing changes unless the whole backup loads. It loads into its own release's tables, which then migrate."""
    folders = [settings.LOG_DIR, settings.UPLOAD_DIR, settings.OUTPUT_DIR]
    with _idle_home(), _staging() as staged:
        is_repeat = restore_state.database_is_unfinished()
        _require_idle_database(and_empty=not is_repeat)
        if restore_state.files_are_unfinished():
            _empty(folders)
        header = file_format.unpack(path, staged)
        folders = [] if header.database_only else folders
        if used := [folder for folder in folders if _content(folder)]:
            raise Refused(f"{used[0]} holds files. Set SKYWEB_HOME to a new folder.")
        restore_state.mark_begun(with_files=bool(folders))
        # SQLite can change tables inside a transaction only if its checks were turned off before it.
        with connection.constraint_checks_disabled(), transaction.atomic():
            try:
                _make_tables(header)
                _load(header, staged / "tables", drop_unknown)
                _skip_used_ids(header)  # The migrations add rows.
            except BaseException:
                if not is_repeat:
                    restore_state.mark_finished()
                raise
        for folder in folders:
            for entry in _content(staged / folder.name):
                shutil.move(entry, folder)
        _adopt_keys(staged / "keys")
        connection.close()  # The next one turns SQLite's write-ahead log on again.
        call_command(migrate.Command(), verbosity=0, interactive=False, skip_checks=True)  # Ours would refuse.
        _take_over(header, next_job_id)
        os.sync()
        restore_state.mark_serving()  # The same backup is not restored twice without a gap in its ids.
    return header


def _take_over(header: Header, next_job_id: int | None) -> None:
    """After the migrations, since SQLite forgets a table's last id when one rebuilds it."""
    with transaction.atomic():
        _skip_used_ids(header)
        tables.skip_ids("jobs_job", (next_job_id or 1) - 1)
        Worker.objects.update(connected=False)  # No job is placed on a worker until it is back.
        if (
            not header.downtime or header.downtime != restore_state.downtime_id()
        ):  # Otherwise nothing has happened since.
            restore_state.mark_restored(header.worker_folder)
            id_gap.skip_unknown(header.made_at, but_for_jobs=next_job_id is not None)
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
                locks.enter_context(alone(lock, f"{settings.HOME} is in use. Stop skyweb there, or use another home."))
        yield


@contextmanager
def _staging() -> Iterator[Path]:
    shutil.rmtree(staged := settings.HOME / STAGING, ignore_errors=True)  # Left by one that was killed.
    staged.mkdir(mode=0o700)
    try:
        yield staged
    finally:
        shutil.rmtree(staged)


def _require_idle_database(and_empty: bool) -> None:
    """One that has only been migrated counts as empty: there is no data without a user."""
    found, name = tables.names(), connection.settings_dict["NAME"]
    is_strange = found - set(connection.introspection.django_table_names())
    if and_empty and (is_strange or ("users_user" in found and tables.has_rows("users_user"))):
        raise Refused(f"The database {name} holds data. Restore into a new SKYWEB_HOME, or a new database.")
    if _has_other_connections():
        raise Refused(f"The database {name} is in use. Stop every process that is connected to it.")


def _has_other_connections() -> bool:
    if connection.vendor == "postgresql":
        return bool(tables.run(OTHER_SESSIONS))
    try:  # Only the sole connection may do this.
        tables.run("PRAGMA journal_mode=DELETE")
    except OperationalError:
        return True
    return False


def _make_tables(header: Header) -> None:
    """As they were in the release that made the backup."""
    for name in connection.introspection.table_names():
        tables.run(connection.SchemaEditorClass.sql_delete_table % {"table": tables.quote(name)})
    # PostgreSQL alters no table while checks of the rows that a migration has written are waiting.
    executor = MigrationExecutor(connection, lambda *_: connection.check_constraints())
    graph = executor.loader.graph
    known = header.migrations & graph.nodes.keys()
    executor.migrate(
        [key for key in sorted(known) if not any(later.key in known for later in graph.node_map[key].children)]
    )
    for name in tables.names():
        tables.run(f"DELETE FROM {tables.quote(name)}")


def _load(header: Header, staged: Path, drop_unknown: bool) -> None:
    saved, made = {folder.name for folder in _content(staged)}, tables.names()
    if (unknown := saved - made) and not drop_unknown:
        raise Refused(
            f"The backup has rows in {listed(sorted(unknown))}, which no installed app owns. Install the plugins and"
            " set the SKYWEB_OIDC_ variables as the old server had them, or leave those rows out with --drop-unknown."
        )
    for name in sorted(saved & made & header.tables.keys()):
        try:
            for part in _content(staged / name):
                with part.open("rb") as lines:
                    tables.insert(name, header.tables[name].columns, lines)
        except (DataError, IntegrityError, ValueError) as error:
            raise Refused(f"This database refuses a row of {name}: {str(error).splitlines()[0]}") from None
    connection.check_constraints()


def _adopt_keys(staged: Path) -> None:
    for key in _content(staged):
        own = settings.HOME / key.name
        if own == settings.ENCRYPTION_KEY_FILE and own.exists():  # Never lose one.
            key.write_text(
                "".join(f"{line}\n" for line in dict.fromkeys(f"{key.read_text()} {own.read_text()}".split()))
            )
        key.replace(own)


def _empty(folders: list[Path]) -> None:
    for entry in (entry for folder in folders for entry in _content(folder)):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _content(folder: Path) -> Collection[Path]:
    return sorted(entry for entry in folder.glob("*") if entry.name != "lost+found")
