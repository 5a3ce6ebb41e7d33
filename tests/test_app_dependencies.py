"""`users` and `pools` reach the apps above them only through hooks. import-linter cannot see the other ways."""

import ast
import re
from pathlib import Path

import pytest
from django.apps import apps

from pools import hookspecs as pool_hookspecs
from skyweb.base.hooks import Hook
from users import hookspecs as user_hookspecs

APPS_ABOVE = {"users": {"pools", "jobs", "skycompat"}, "pools": {"jobs", "skycompat"}}
FILTERS = {"filter", "exclude", "get", "Q"}
TAKE_FIELD_NAMES = {"values", "values_list", "order_by", "prefetch_related", "Prefetch", "Count", "F", "get_model"}
MANAGER_METHODS = FILTERS | TAKE_FIELD_NAMES | {"all", "count", "exists", "first", "create", "update", "select_related"}


def hidden_uses(app, source):
    """The lines that name a table, a model or a reverse relation of an app above `app`."""
    models = [model for model in apps.get_models() if model._meta.app_label not in APPS_ABOVE[app]]
    relations = [one for model in models for one in model._meta.related_objects]
    names = {one.name for one in relations if one.related_model._meta.app_label in APPS_ABOVE[app]}
    tables = {model._meta.db_table for model in apps.get_models() if model._meta.app_label in APPS_ABOVE[app]}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if tables.intersection(re.findall(r"\w+", node.value)):
                yield node.lineno
        elif isinstance(node, ast.Call):
            method = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            lookups = [one.arg or "" for one in node.keywords if method in FILTERS]
            lookups += [str(one.value) for one in node.args if method in TAKE_FIELD_NAMES and type(one) is ast.Constant]
            parts = {part for lookup in lookups for part in re.split(r"__|\.|^-", lookup)}
            manager = getattr(getattr(node.func, "value", None), "attr", "").removesuffix("_set")
            if parts & (names | APPS_ABOVE[app]) or (manager in names and method in MANAGER_METHODS):
                yield node.lineno


@pytest.mark.parametrize("app", APPS_ABOVE)
def test_an_app_names_no_table_or_relation_of_an_app_above_it(app):
    files = [path for path in Path(apps.get_app_config(app).path).rglob("*.py") if "migrations" not in path.parts]
    assert files
    assert [f"{path}:{line}" for path in files for line in hidden_uses(app, path.read_text())] == []


@pytest.mark.parametrize(
    ("app", "source"),
    [
        ("pools", "sql.values('SELECT worker_id FROM jobs_allocation')"),
        ("pools", "pool.tasks.filter(state='queued')"),
        ("pools", "workspaces.filter(jobs__id__in=ids)"),
        ("users", "owners.values_list('jobs__workspace_id')"),
        ("users", "workspace.pools.update(workspace=other)"),
        ("users", "apps.get_model('pools', 'JoinToken')"),
    ],
)
def test_each_kind_of_hidden_use_is_found(app, source):
    assert list(hidden_uses(app, source)) == [1]


@pytest.mark.parametrize("module", [pool_hookspecs, user_hookspecs])
def test_every_hook_is_implemented(module):
    hooks = [one for one in vars(module).values() if isinstance(one, Hook)]
    assert hooks and all(hook.implementation is not hook.declaration for hook in hooks)
