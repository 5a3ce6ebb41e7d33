"""`skyweb validate` and `skyweb schema`, which need no server."""

from typing import Any

import click

from skyweb.cli.formatting import counted
from skyweb.cli.options import output_option
from skyweb.cli.output import notice, print_json, strip_controls
from skyweb.cli.overrides import override_options
from skyweb.client import TaskFile
from skyweb.client.submission import path_problems
from skyweb.client.task_file import parse_task
from skyweb.spec import Overrides, json_schema
from skyweb.spec.values import Parsed, Resources


@click.command()
@click.argument("file")
@output_option
@override_options
def validate(file: str, as_json: bool, overrides: Overrides) -> None:
    """Check a task or pool file, without contacting a server."""
    parsed = parse_task(TaskFile.read(file), overrides)
    summary = describe(parsed)
    summary["warnings"] += map(str, path_problems(parsed, file))
    if as_json:
        print_json(summary)
        return
    for warning in summary["warnings"]:
        notice(f"Warning: {warning}")
    spec = parsed.spec
    stages = f" of {counted(len(spec.tasks), 'task')}" if len(spec.tasks) > 1 else ""
    click.echo(strip_controls(f"{file} is a valid {spec.kind}{stages}."))
    if parsed.unsupported:
        notice(f"A launch would be refused because of {', '.join(dict.fromkeys(p.field for p in parsed.unsupported))}.")


@click.command()
def schema() -> None:
    """Print the JSON Schema of task files, for editors."""
    print_json(json_schema())


def describe(parsed: Parsed) -> dict[str, Any]:
    """The summary that `skyweb validate -o json` prints."""
    spec = parsed.spec
    return {
        "kind": spec.kind,
        "name": spec.name,
        "warnings": [str(problem) for problem in (*parsed.unsupported, *parsed.warnings)],
        "tasks": [
            {
                "name": task.name,
                "num_nodes": task.num_nodes,
                "env_names": sorted({*task.envs, *spec.array.sweep}),
                "secret_names": sorted(task.secrets),
                "resources": [_resources(each) for each in task.resources],
            }
            for task in spec.tasks
        ],
    }


def _resources(resources: Resources) -> dict[str, Any]:
    accelerator = resources.accelerator
    return {
        "cpus": _number(resources.cpus),
        "memory": _number(resources.memory),
        "accelerators": {accelerator.label: _number(accelerator.count)} if accelerator else None,
        "use_spot": resources.use_spot,
        "image_id": resources.image_id,
    }


def _number(value: float | None) -> float | None:
    return int(value) if value and value % 1 == 0 else value
