"""Creates an empty database's tables straight from the models, which is many times faster than their migrations."""

from django.apps import apps
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from pools.models import DEFAULT_POOL, Deployment, Pool
from skyweb.base.db.schema import Migration
from users.models import DEFAULT_WORKSPACE, Workspace

# tests/ops/test_migrate.py checks that the migrations of these apps leave the same tables and rows as `create`. Other
# apps, such as plugins, may do anything in their migrations, so they always run them.
APPS = ("admin", "auth", "axes", "contenttypes", "sessions", "users", "pools", "jobs", "skycompat")


def migrations() -> set[Migration]:
    """Returns the migrations that `create` stands for."""
    return {key for key in MigrationLoader(None).disk_migrations if key[0] in APPS}


def create() -> None:
    """Creates the tables of APPS and their first rows, and records their migrations as applied, in one transaction."""
    recorder = MigrationRecorder(connection)
    with connection.schema_editor() as editor:
        editor.create_model(recorder.Migration)
        for label in APPS:
            for model in apps.get_app_config(label).get_models():
                if model._meta.can_migrate(connection):
                    editor.create_model(model)
        # PostgreSQL cannot add indexes to a table with unchecked rows, so they must not wait for the block's end.
        while editor.deferred_sql:
            editor.execute(editor.deferred_sql.pop(0), None)
        Pool.objects.create(name=DEFAULT_POOL, workspace=Workspace.objects.create(name=DEFAULT_WORKSPACE))
        Deployment.get()
        for key in sorted(migrations()):
            recorder.record_applied(*key)
