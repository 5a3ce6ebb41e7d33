"""`skyweb up`, `manage`, `doctor` and `agent`, which pass their arguments on to another program."""

import os
import sys

import click


class _PassThroughCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["args"] = args
        return []


@click.command(cls=_PassThroughCommand)
def up(args: list[str]) -> None:
    """Run the server, the scheduler and this machine's worker."""
    _exec_module("skyweb.up", args)


@click.command(cls=_PassThroughCommand)
def manage(args: list[str]) -> None:
    """Run a Django management command."""
    _exec_module("skyweb.manage", args)


@click.command(cls=_PassThroughCommand)
def doctor(args: list[str]) -> None:
    """Check this installation, and suggest fixes."""
    _exec_module("skyweb.ops.doctor", args)


@click.command(cls=_PassThroughCommand)
def agent(args: list[str]) -> None:
    """Run the agent, which makes this machine a worker of a pool."""
    from skyweb.agent import main

    sys.exit(main(args))


def _exec_module(module: str, args: list[str]) -> None:
    # -P keeps the current folder off sys.path, so that a user's `jobs` or `users` module cannot shadow skyweb's apps.
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *args])
