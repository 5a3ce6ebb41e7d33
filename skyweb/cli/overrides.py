"""The options that override a task file. Each fills a field of `Overrides`, whose value the parser validates."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from skyweb.client.task_file import read_input
from skyweb.spec import Overrides

_RESOURCE_FLAGS = ["cloud", "region", "zone", "image-id", "disk-size", "disk-tier", "network-tier"]
_FLAGS = [
    click.option("-n", "--name", help="The job's name."),
    click.option("--env", multiple=True, metavar="K[=V]", help="Set a variable. Without =V, use this shell's value."),
    click.option("--env-file", multiple=True, metavar="FILE", help="Read variables from a .env file."),
    click.option("--secret", multiple=True, metavar="K[=V]", help="Like --env, but the value is kept hidden."),
    click.option("--secret-file", multiple=True, metavar="FILE", help="Read secrets from a .env file."),
    click.option("--workdir", metavar="DIR", help="A folder to upload and run in."),
    click.option("--num-nodes", type=int, help="How many nodes run the task together."),
    click.option("--cpus", help="CPUs for each node, such as 4 or 4+."),
    click.option("--memory", help="GiB of memory for each node, such as 16 or 16+."),
    click.option("--gpus", metavar="NAME[:N]", help="GPUs for each node, such as L4 or H100:8."),
    click.option("--infra", metavar="PROVIDER[/REGION[/ZONE]]", help="The infra to run on, such as ssh/lab."),
    *(click.option(f"--{flag}", help=f"Sets resources.{flag.replace('-', '_')}.") for flag in _RESOURCE_FLAGS),
    click.option("-t", "--instance-type", help="Sets resources.instance_type."),
    click.option("--ports", multiple=True, help="Sets resources.ports."),
    click.option("--use-spot/--no-use-spot", default=None, help="Sets resources.use_spot."),
    click.option("--priority", type=int, help="From -1000 to 1000. Jobs with a higher priority start first."),
    click.option("--job-recovery", metavar="STRATEGY", help="Where to recover: EAGER_NEXT_REGION or FAILOVER."),
    click.option("--max-restarts-on-errors", type=int, help="Maximum restarts after the script fails."),
    click.option("--max-lost-workers", type=int, help="Fail the task once it has lost this many workers."),
    click.option("--max-evictions", type=int, help="Maximum recoveries after an eviction."),
    click.option("--exclusive/--no-exclusive", default=None, help="Never run two attempts at the same time."),
    click.option("--preemptible/--no-preemptible", default=None, help="Let higher-priority jobs evict this one."),
    click.option("--no-cache/--cache", default=None, help="Build the environments of `setup` anew, or reuse them."),
    click.option("--time-limit", metavar="DURATION", help="Stop the task after this long, such as 90s or 4h."),
    click.option("--sweep", multiple=True, metavar="K=VALUES", help="Run a job per value: LR=0.1,0.01 or SEED=1..5."),
    click.option("--max-parallel", type=int, help="How many of an array's jobs may run at once."),
    click.option("--max-failures", type=int, help="Give up on an array once this many of its jobs have failed."),
    click.option("--idle-gpu-below", type=int, metavar="PERCENT", help="GPUs count as idle below this utilization."),
    click.option("--idle-gpu-after", metavar="DURATION", help="How long GPUs may stay idle, such as 10m or 1h."),
    click.option("--idle-gpu-action", metavar="flag|stop|ignore", help="What to do with a job whose GPUs stay idle."),
    click.option("--notify", multiple=True, metavar="NAME", help="Notify this destination: see `skyweb destinations`."),
    click.option("--notify-on", multiple=True, metavar="EVENTS", help="When to notify: failure,success,recovery,idle."),
]


def override_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds these options to a command, which receives them as one argument, `overrides`."""

    @functools.wraps(command)
    def with_overrides(**given: Any) -> None:
        given["envs"] = _variables("--env", given.pop("env"), given.pop("env_file"))
        given["secrets"] = _variables("--secret", given.pop("secret"), given.pop("secret_file"))
        given["sweep"] = _sweep(given["sweep"])
        given |= {name: ",".join(given[name]) or None for name in ("ports", "notify", "notify_on")}
        fields = {name: given.pop(name) for name in Overrides.__dataclass_fields__ if name in given}
        command(overrides=Overrides(**fields), **given)

    for flag in reversed(_FLAGS):
        flag(with_overrides)
    return with_overrides


def _variables(flag: str, assignments: tuple[str, ...], files: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for file in files:
        from skyweb.spec.env_file import read_env_file  # Most launches need no dotenv, which is slow to import.

        values |= read_env_file(read_input(file), file, os.environ)
    for assignment in assignments:
        name, has_value, value = assignment.partition("=")
        if not has_value and name not in os.environ:
            raise click.UsageError(f"{flag} {name}: it is not set in this shell. Export it, or write {name}=VALUE.")
        values[name] = value if has_value else os.environ[name]
    return values


def _sweep(assignments: tuple[str, ...]) -> dict[str, str]:
    grid: dict[str, str] = {}
    for assignment in assignments:
        name, has_values, values = assignment.partition("=")
        if not has_values:
            raise click.UsageError(f"--sweep {name}: give its values, as in {name}=0.1,0.01 or {name}=1..5.")
        if name in grid:
            raise click.UsageError(f"--sweep {name} is given twice. Join its values with commas.")
        grid[name] = values
    return grid
