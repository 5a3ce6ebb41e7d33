"""The `skyweb` command. Each subcommand's module is imported on first use, to keep start-up fast."""

import atexit
import gc
import importlib
import io
import os
import sys
from typing import Any

import click

from skyweb import __version__
from skyweb.cli.output import notice

COMMANDS = {
    "agent": "programs:agent",
    "audit": "users:audit",
    "dashboard": "login:dashboard",
    "destinations": "destinations:destinations",
    "doctor": "programs:doctor",
    "gpus": "gpus:gpus",
    "infra": "infra:infra",
    "jobs": ":jobs",
    "limits": "queue:limits",
    "log-stores": "plugins:log_stores",
    "login": "login:login",
    "logout": "login:logout",
    "manage": "programs:manage",
    "plugins": "plugins:plugins",
    "pool": "pools:pool",
    "schedules": "schedules:schedules",
    "schema": "validate:schema",
    "secrets": "secrets:secrets",
    "storage": "volumes:storage",
    "tokens": "tokens:tokens",
    "up": "programs:up",
    "usage": "usage:usage",
    "users": "users:users",
    "validate": "validate:validate",
    "volumes": "volumes:volumes",
    "workspaces": "workspaces:workspaces",
}
JOB_COMMANDS = {
    "launch": "launch:launch",
    "queue": "job_list:queue",
    "show": "job_list:show",
    "logs": "logs:logs",
    "events": "job_list:events",
    "wait": "wait:wait",
    "why": "queue:why",
    "priority": "job_actions:priority",
    "hold": "job_actions:hold",
    "release": "job_actions:release",
    "cancel": "job_actions:cancel",
    "retry": "retry:retry",
    "outputs": "outputs:outputs",
    "snapshots": "outputs:snapshots",
    "download": "outputs:download",
    "pool": "pools:pool",
}


class LazyGroup(click.Group):
    """A group whose `table` maps each command's name to `module:attribute` in this package."""

    def __init__(self, *args: Any, table: dict[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.table = table

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.table)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.table:
            return None
        module, attribute = self.table[cmd_name].split(":")
        return getattr(importlib.import_module(f".{module}", __name__), attribute)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:  # Click's own "did you mean" does not know the commands in `table`.
            raise click.NoSuchCommand(args[0], possibilities=self.table, ctx=ctx) from None


@click.group(cls=LazyGroup, table=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="skyweb %(version)s")
def skyweb() -> None:
    """Managed jobs and worker pools for ML teams."""


@click.group(cls=LazyGroup, table=JOB_COMMANDS)
def jobs() -> None:
    """Launch, watch and cancel jobs."""


def main() -> None:
    atexit.register(gc.freeze)  # Skips the garbage collection at exit, which only slows every command down.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack a character in a job's name.
    try:
        skyweb(prog_name="skyweb", max_content_width=120)
    except Exception as error:  # Click itself handles usage errors, Ctrl-C and a closed pipe.
        if os.environ.get("SKYWEB_DEBUG"):
            raise
        from skyweb.cli.exit_codes import explain

        message, code = explain(error)
        notice(f"Error: {message}")
        sys.exit(code)
