"""The REST API, command line, Python client and plugin interface, as lines that later versions must honour.

    SUBJECT             it exists
    SUBJECT >= WORDS    it has at least these: the types that a field takes, or a flag's spellings and choices
    SUBJECT <= WORDS    it has at most these: what a caller must give, or the types in a reply

`python -m tests.promises` adds what is new to promises.txt, and never removes a line.
"""

import argparse
import dataclasses
import dis
import enum
import inspect
import json
import os
import re
import types
import typing
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import click
import django

FILE = Path(__file__).with_suffix(".txt")
OUR_PACKAGES = ("jobs", "pools", "users", "skyweb", "tests")
OUR_APPS = ("jobs", "pools", "users", "skyweb.ops")
# The names that plugins may import, as regular expressions by module. docs/reference/plugins.md has the same list.
PLUGIN_NAMES = {
    "pools.providers.base": "Provider|Options|Secret|SecretFile|Offer|Order|Plan|Machine|Fault|Stock|Finding"
    "|ProviderError|NoPlace",
    "pools.providers.host": "start_agent|list_agents|remove_agent",
    "pools.capacity": "Room",
    "skyweb.protocol": "Gpu",
    "skyweb.agent.bundle": "build|digest",
    "jobs.log_stores.base": "LogStore|Options|Batch|Line|StoreError|BadBatch|LinesDropped",
    "users.policy": "Request|Refusal",
    "skyweb.spec.values": "Spec|TaskSpec|Resources|Accelerator|Recovery|LocalMount|BucketMount|VolumeMount|GitSource"
    "|ArraySpec|IdleRule|PoolSpec",
    "skyweb.base.plugins": "App",
    "skyweb.base.errors": "Refused|Forbidden|NotFound|Removed|Conflict|TooLarge|BadParameter",
    "skyweb.base.database": "writing",
    "users.access": r"Caller|caller_of|(visible|get)_\w+",
    "jobs.access": r"(visible|get)_\w+",
    "pools.access": r"(visible|get)_\w+",
}
# The attributes that plugins may read on the model instances that they are given.
PLUGIN_MODEL_FIELDS = {
    "pools.Worker": "id name number created_at pool pool_id version version_id infra offer alternative spot hourly_cost"
    " host plan machine_name machine_state notice fault",
    "pools.Pool": "id name owner workspace",
    "pools.PoolVersion": "spec",
    "jobs.Job": "id name owner workspace",
    "users.User": "id username role",
    "users.Workspace": "id name",
}
PLUGIN_CSS_CLASSES = "alerts card heading muted notice warn"


def offered():
    from skyweb.api import api

    return {*rest_lines(api.get_openapi_schema()), *cli_lines(), *python_lines(), *plugin_lines()}


def promised():
    return set(FILE.read_text().splitlines())


def broken(promises, lines):
    now = {(subject, sign): words for subject, sign, words in map(_parsed, lines)}

    def holds(subject, sign, words):
        found = now.get((subject, sign))
        return found is not None and (found >= words if sign == ">=" else found <= words)

    return sorted(promise for promise in promises if not holds(*_parsed(promise)))


def rest_lines(schema):
    schema = json.loads(json.dumps(schema))
    models, seen = schema["components"]["schemas"], set()

    def types_of(node):
        if "$ref" in node:
            return {node["$ref"].rpartition("/")[2]}
        if members := node.get("anyOf") or node.get("allOf"):
            return set().union(*map(types_of, members))
        inner = node.get("items") or node.get("additionalProperties")
        if isinstance(inner, dict):
            return {f"{node['type']}[{one}]" for one in types_of(inner)}
        return {repr(value) for value in node.get("enum", ())} or {node.get("type", "any")}

    def described(subject, node, sign, *more):
        yield _line(subject, sign, [*types_of(node), *more])
        for name in set(re.findall(r"#/components/schemas/(\w+)", json.dumps(node))):
            if (name, sign) not in seen:
                seen.add((name, sign))
                yield from model_lines(name, models[name], sign)

    def model_lines(name, model, sign):
        required = model.get("required", ())
        if "enum" in model:
            yield _line(f"rest {name}", ">=", types_of(model))
        elif sign == ">=":
            yield _line(f"rest {name} needs", "<=", required)
        for key, node in model.get("properties", {}).items():
            yield from described(f"rest {name}.{key}", node, sign, *["absent"] * (sign == "<=" and key not in required))

    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            route, body = f"rest {method.upper()} {path.removeprefix('/api/v1')}", operation.get("requestBody", {})
            parameters = [one for one in operation["parameters"] if one["in"] != "path"]
            needs = [one["name"] for one in parameters if one["required"]] + ["body"] * body.get("required", False)
            yield _line(route, ">=", [operation["operationId"], *operation["responses"]])
            yield _line(f"{route} needs", "<=", needs)
            for one in parameters:
                yield from described(f"{route} ?{one['name']}", one["schema"], ">=")
            for content in body.get("content", {}).values():
                yield from described(f"{route} body", content["schema"], ">=")
            for status, reply in operation["responses"].items():
                for content in reply.get("content", {}).values():
                    yield from described(f"{route} {status}", content["schema"], "<=")


def cli_lines():
    from django.core import management

    from pools.infra.actions import options_of
    from skyweb.agent.options import make_parser
    from skyweb.cli import skyweb
    from skyweb.ops.doctor.__main__ import doctor
    from skyweb.up.__main__ import up

    # `infra add KIND` asks the server for its flags.
    kinds = {kind: [vars(option) for option in options_of(kind)] for kind in ("kubernetes", "slurm", "aws")}
    with patch("skyweb.cli.infra.connect") as connect:
        connect().request.return_value = kinds
        yield from command_lines("skyweb", skyweb)
    yield from command_lines("skyweb up", up)
    yield from command_lines("skyweb doctor", doctor)
    yield from parser_lines("skyweb agent", make_parser())
    common = management.BaseCommand().create_parser("", "")._option_string_actions
    for name, app in management.get_commands().items():
        if app in OUR_APPS and name != "migrate":  # Its flags are Django's.
            command = management.load_command_class(app, name)
            yield from parser_lines(f"skyweb manage {name}", command.create_parser("", name), common)


def command_lines(name, command):
    context = click.Context(command, resilient_parsing=True)
    if (
        name in ("skyweb up", "skyweb doctor", "skyweb agent") and not command.params
    ):  # It hands over to another program.
        return
    if name.startswith("skyweb infra add "):
        command.parse_args(context, [])
    arguments = [one for one in command.params if isinstance(one, click.Argument)]
    labels = [f"#{arguments.index(one) + 1}" if one in arguments else _long(one.opts) for one in command.params]
    pairs = list(zip(labels, command.params, strict=True))
    yield _line(f"cli {name} needs", "<=", [label for label, one in pairs if one.required])
    for label, one in pairs:
        words = {*getattr(one.type, "choices", ()), *["many"] * (one.multiple or one.nargs == -1)}
        if one not in arguments:
            words |= {*one.opts, *one.secondary_opts, "switch" if one.is_flag else "value"} - {label}
        yield _line(f"cli {name} {label}", ">=", words)
    if name == "skyweb jobs pool":  # The same group as `skyweb pool`.
        return
    for word in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from command_lines(f"{name} {word}", command.get_command(context, word))


def parser_lines(name, parser, without=()):
    arguments = [one for one in parser._actions if not one.option_strings]
    actions = {f"#{place}": one for place, one in enumerate(arguments, 1)}
    actions |= {flag: one for flag, one in parser._option_string_actions.items() if flag not in without}
    yield _line(f"cli {name} needs", "<=", [label for label, one in actions.items() if one.required])
    for label, one in actions.items():
        if not isinstance(one, argparse._HelpAction):
            yield _line(f"cli {name} {label}", ">=", [*(one.choices or ()), "switch" if one.nargs == 0 else "value"])


def python_lines():
    import skyweb.client

    for name in skyweb.client.__all__:
        kind = getattr(skyweb.client, name)
        yield f"python {name}"
        if typing.is_typeddict(kind):
            sign = ">=" if kind is skyweb.client.JobFilters else "<="
            yield from (_line(f"python {name}.{key}", sign, _hints(hint)) for key, hint in kind.__annotations__.items())
        elif inspect.isclass(kind):
            if issubclass(kind, Exception):
                yield _line(f"python {name} bases", ">=", [base.__name__ for base in kind.__mro__[1:-2]])
            members = {member for base in kind.__mro__ if base.__module__.startswith("skyweb") for member in vars(base)}
            for member in sorted(members):
                if inspect.isroutine(function := getattr(kind, member)) and not member.startswith("_"):
                    yield from function_lines(f"python {name}.{member}", function)
            if {"__init__", "__new__"} & members:
                yield from function_lines(f"python {name}", kind)


def plugin_lines():
    from django.apps import apps
    from django.contrib.staticfiles import finders
    from django.template.loader import get_template

    from skyweb.base.plugins import KINDS
    from skyweb.spec.unsupported import INFRA_DEPENDENT

    for group, base_class in KINDS.values():
        yield _line(f"plugin group {group}", "<=", base_class.split())
    for module, pattern in PLUGIN_NAMES.items():
        for name, value in vars(import_module(module)).items():
            # `visible_*` also matches a function that one access module imports from another.
            if re.fullmatch(pattern, name) and (name in pattern.split("|") or value.__module__ == module):
                yield from object_lines(f"plugin {module}.{name}", value)
    yield _line("plugin honours", ">=", [key.replace(" ", "-") for key in INFRA_DEPENDENT])
    for label, names in PLUGIN_MODEL_FIELDS.items():
        yield from (f"plugin model {label}.{name}" for name in names.split() if hasattr(apps.get_model(label), name))
    yield _line("plugin model pools.Worker.machine_state", ">=", apps.get_model("pools.Worker").MachineState.values)
    for block in re.findall(r"{% block (\w+)", get_template("base.html").template.source):
        yield f"plugin base.html block {block}"
    styles = Path(finders.find("skyweb/skyweb.css")).read_text()
    yield from (f"plugin css .{name}" for name in PLUGIN_CSS_CLASSES.split() if re.search(rf"\.{name}[^\w-]", styles))


def object_lines(name, value):
    yield name
    if isinstance(value, enum.EnumType):
        yield _line(f"{name} members", ">=", [f"{member.name}={member.value}" for member in value])
    elif isinstance(value, type):
        yield from class_lines(name, value)
    elif inspect.isroutine(inspect.unwrap(value)):
        yield from function_lines(name, value)


def class_lines(name, kind):
    """A class that plugins instantiate, read or subclass. A new abstract method would break their subclasses."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in OUR_PACKAGES]
    theirs = {member for base in kind.__mro__ if base not in ours for member in vars(base)}
    if bases := [base.__name__ for base in kind.__mro__[1:] if base.__name__ not in ("object", "ABC")]:
        yield _line(f"{name} bases", ">=", bases)
    if inspect.isabstract(kind):
        yield _line(f"{name} abstract", "<=", kind.__abstractmethods__)
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        yield from function_lines(name, kind)
        fields = typing.get_type_hints(kind)
    else:
        fields = {key: field.annotation for key, field in getattr(kind, "model_fields", {}).items()}
        if any("__init__" in vars(base) for base in ours):
            yield from function_lines(name, kind)
            assigned = [one.argval for one in dis.get_instructions(kind.__init__) if one.opname == "STORE_ATTR"]
            yield from (f"{name}.{member}" for member in assigned if not member.startswith("_"))
    for key, hint in fields.items():
        values = map(repr, typing.get_args(hint)) if typing.get_origin(hint) is typing.Literal else _hints(hint)
        yield _line(f"{name}.{key}", ">=", values)
    if kind.__name__ == "Room":  # Providers only construct it. Its methods are the scheduler's.
        return
    for member in {member for base in ours for member in vars(base) if member[0] != "_"} - theirs - fields.keys():
        if inspect.isroutine(function := getattr(kind, member)):
            yield from function_lines(f"{name}.{member}", function)
        else:
            yield f"{name}.{member}"


def function_lines(name, function):
    signature = inspect.signature(function)
    given = [one for one in signature.parameters.values() if one.name != "self"]
    named = [one for one in given if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    yield _line(f"{name} needs", "<=", [one.name for one in named if one.default is one.empty])
    if not inspect.isclass(function):
        yield _line(f"{name} gives", "<=", _hints(signature.return_annotation))
    for place, one in enumerate(given, 1):
        ways = [f"#{place}"] * (one.kind < one.KEYWORD_ONLY) + ["by-name"] * (one.kind != one.POSITIONAL_ONLY)
        yield _line(f"{name}({one.name})", ">=", ways if one in named else ["many"])


def _hints(hint):
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
    return [re.sub(r"[\w.]*\.|<class '|'>| ", "", str(one)).replace("NoneType", "None") for one in members]


def _long(spellings):
    return next((one for one in spellings if one.startswith("--")), spellings[0])


def _line(subject, sign, words):
    return " ".join([subject, sign, *sorted(set(map(str, words)))])


def _parsed(line):
    subject, sign, words = re.fullmatch(r"(.*?)(?: ([<>]=)(.*))?", line).groups("")
    return subject, sign, set(words.split())


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    before, lines = promised(), offered()
    FILE.write_text("".join(f"{line}\n" for line in sorted(before | lines)))
    print(f"Added {len(lines - before)} promises.", *(f"Broken: {one}" for one in broken(before, lines)), sep="\n")
