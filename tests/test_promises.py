"""Programs that are written against one release keep working with the next."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import make_dataclass
from enum import Enum

import click
import pytest

from skyweb.api import api
from tests import promises


@pytest.fixture(scope="module")
def schema():
    return json.loads(json.dumps(api.get_openapi_schema()))


def test_the_api_the_command_line_the_client_and_the_plugin_interface_keep_every_promise():
    offered, promised = promises.offered(), promises.promised()
    assert not (broken := promises.broken(promised, offered)), "\n".join(["Put these back:", *broken])
    assert not (new := sorted(offered - promised)), "\n".join(["Run `python -m tests.promises` to add:", *new])


def test_each_operation_has_an_id_of_its_own(schema):
    ids = Counter(operation["operationId"] for path in schema["paths"].values() for operation in path.values())
    assert [name for name, count in ids.items() if count > 1] == []


@pytest.mark.parametrize(
    ("place", "value", "lost"),
    [
        ("paths /api/v1/jobs/cancel", {}, "POST /jobs/cancel"),
        ("paths /api/v1/jobs get parameters", [], "GET /jobs ?cursor"),
        ("paths /api/v1/jobs get operationId", "other", "list_jobs"),
        ("components schemas PoolOut properties", {}, "PoolOut.name"),
        ("components schemas PoolOut properties size type", "string", "PoolOut.size"),
        ("components schemas PoolOut required", [], "PoolOut.name"),
        ("components schemas Overlap enum", ["skip"], "'allow'"),
        ("components schemas PoolIn required", ["name", "workspace"], "PoolIn needs"),
        ("components schemas PoolIn required", [], None),
        ("components schemas PoolIn properties colour", {"type": "string"}, None),
        ("components schemas Overlap enum", ["skip", "allow", "replace", "queue"], None),
    ],
)
def test_a_loss_from_the_schema_is_noticed_and_a_gain_is_not(schema, place, value, lost):
    changed = node = json.loads(json.dumps(schema))
    *way, last = place.split()
    for key in way:
        node = node[key]
    node[last] = value
    broken = promises.broken(promises.rest_lines(schema), promises.rest_lines(changed))
    assert any(lost in line for line in broken) if lost else not broken


def test_a_loss_from_a_command_or_a_function_is_noticed():
    def command(*spellings, choices="ab", **more):
        return promises.command_lines(
            "c", click.Command("c", params=[click.Option(spellings, type=click.Choice(choices), **more)])
        )

    for worse in (command("--out"), command("--out", "-o", choices="a"), command("--out", "-o", required=True)):
        assert promises.broken(command("--out", "-o"), worse)
    assert not promises.broken(command("--out"), command("--out", "-o", choices="abc"))

    before = list(promises.function_lines("f", lambda a, b=1: 0))
    for worse in (lambda a: 0, lambda a, b: 0, lambda a, *, b=1: 0, lambda a, c=1: 0, lambda a, b=1, *, c: 0):
        assert promises.broken(before, promises.function_lines("f", worse))
    assert not promises.broken(before, promises.function_lines("f", lambda a=0, b=1, c=2: 0))


def is_broken(before, after):
    return bool(promises.broken(promises.object_lines("x", before), promises.object_lines("x", after)))


def test_a_loss_from_a_plugins_value_is_noticed_and_a_gain_is_not():
    def value(*fields):
        return make_dataclass("Value", fields)

    a, b = ("a", int), ("b", str, "")
    for worse in (value(a), value(a, ("c", str, "")), value(a, ("b", str)), value(a, ("c", int, 0), b)):
        assert is_broken(value(a, b), worse)
    assert is_broken(value(a, b), value(("a", str), b))
    assert not is_broken(value(a, b), value(a, b, ("c", int, 0)))

    assert is_broken(Enum("E", {"A": "a"}), Enum("E", {"B": "a"}))
    assert is_broken(Enum("E", {"A": "a"}), Enum("E", {"A": "b"}))
    assert not is_broken(Enum("E", {"A": "a"}), Enum("E", {"A": "a", "B": "b"}))


def test_a_loss_from_a_plugins_base_class_is_noticed_and_a_gain_is_not():
    def base(**members):
        members = {"create": abstractmethod(lambda self, order: 0), "elastic": False, **members}
        return type("Base", (ABC,), {"__module__": __name__} | {k: v for k, v in members.items() if v is not None})

    assert is_broken(base(), base(elastic=None))
    assert is_broken(base(), base(create=abstractmethod(lambda self, request: 0)))
    assert is_broken(base(), base(pause=abstractmethod(lambda self: 0)))
    assert not is_broken(base(), base(pause=lambda self: 0, create=abstractmethod(lambda self, order, wait=0: 0)))


def test_the_manual_lists_what_plugins_may_use():
    page = (promises.FILE.parents[1] / "docs/reference/plugins.md").read_text()
    names = [*promises.PLUGIN_NAMES, *promises.PLUGIN_CSS_CLASSES.split()]
    names += [name for pattern in promises.PLUGIN_NAMES.values() for name in pattern.split("|") if name.isidentifier()]
    names += [name for fields in promises.PLUGIN_MODEL_FIELDS.values() for name in fields.split()]
    assert [name for name in names if f"`{name}`" not in page] == []
