"""The flags that filter jobs, in `jobs queue` and in the commands that act on many jobs."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def _one_value(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Refuses what would otherwise select more jobs than were meant: an empty value, or a second one."""
    if len(values) > 1:
        raise click.BadParameter("give it only once.")
    if values and not values[0].strip():
        raise click.BadParameter("it is empty. Give it a value, or leave it out.")
    return values[0] if values else None


def _array(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    return (array := _one_value(context, option, values)) and array.strip().upper()


def _statuses(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [status.strip().upper() for given in values for status in given.split(",")] or None


def _filter(*spellings: str, callback: Callable[..., object] = _one_value, **more: Any) -> Callable[[Any], Any]:
    return click.option(*spellings, multiple=True, callback=callback, **more)


_OPTIONS = [
    _filter("--status", callback=_statuses, help="Only jobs with this status. Repeatable, or use commas."),
    _filter("-n", "--name", help="Only jobs with exactly this name."),
    _filter("--search", metavar="TEXT", help="Only jobs whose name contains TEXT. `queue` also finds an id."),
    _filter("-p", "--pool", help="Only jobs in this pool."),
    _filter("--workspace", help="Only jobs in this workspace."),
    _filter("--label", metavar="K=V", help="Only jobs with this label."),
    _filter("--array", callback=_array, metavar="A12", help="The jobs of this array, whoever owns it."),
    _filter("--user", help="This user's jobs instead of yours."),
    click.option("-u", "--all-users", is_flag=True, help="Everyone's jobs instead of yours."),
]


def filter_options(command: Command) -> Command:
    return reduce(lambda inner, option: option(inner), reversed(_OPTIONS), command)
