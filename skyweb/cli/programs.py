"""Commands that hand over to another program, which reads its own arguments."""

import os
import sys

import click


class _Handover(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["args"] = args
        return []


@click.command(cls=_Handover)
def up(args: list[str]) -> None:
    """Run the server, the scheduler and this machine's worker."""
    _become("skyweb.up", args)


@click.command(cls=_Handover)
def manage(args: list[str]) -> None:
    """Run a Django management command."""
    _become("skyweb.manage", args)


@click.command(cls=_Handover)
def doctor(args: list[str]) -> None:
    """Check this installation, and say what to fix."""
    _become("skyweb.ops.doctor", args)


@click.command(cls=_Handover)
def agent(args: list[str]) -> None:
    """Join this machine to a pool."""
    from skyweb.agent import main

    sys.exit(main(args))


def _become(module: str, args: list[str]) -> None:
    # -P: a `jobs` or `users` module in the current folder must not shadow ours.
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *args])
