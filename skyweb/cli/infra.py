"""`skyweb infra`: the configured sources of machines."""

from typing import Any

import click

from skyweb.cli.options import NAME, ListingGroup, confirm, connect, output_option, yes_option
from skyweb.cli.output import notice, print_json, print_table, report
from skyweb.client import ClientError
from skyweb.client.task_file import local_path, read_text
from skyweb.spec.values import split_infra

_KINDS = {
    "kubernetes": "A Kubernetes cluster, where each worker is a pod.",
    "slurm": "A Slurm cluster, where each worker is a batch job.",
    "aws": "An AWS account, where each worker is an EC2 instance.",
}
_replace_option = click.option("--replace", is_flag=True, help="If the name exists already, replace all its options.")


@click.group(cls=ListingGroup)
def infra() -> None:
    """Manage infra: the hosts, clusters and clouds that supply machines."""


class _AddGroup(click.Group):
    """`infra add` accepts any kind, because the server's plugins may add kinds that the CLI does not know."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *_KINDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        kind = "kubernetes" if cmd_name == "k8s" else cmd_name
        return self.commands.get(kind) or _AddCommand(
            kind, help=_KINDS.get(kind, "A kind of infra that a plugin provides.")
        )


class _AddCommand(click.Command):
    """`infra add KIND`. It gets its options from the server, so the CLI needs no provider's libraries."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            kinds = connect().request("GET", "/infra-kinds")
            if self.name not in kinds:
                raise click.UsageError(f"The server has no kind of infra {self.name!r}. It has {', '.join(kinds)}.")
            self.options = kinds[self.name]
        except ClientError as error:
            if set(args).isdisjoint(ctx.help_option_names):
                raise
            self.options, self.epilog = [], f"The other options could not be fetched from the server. {error}"
        self.params = [click.Option(["--name"], required=True, help=f"Task files refer to it as {self.name}/NAME.")]
        self.params += map(_flag, sorted(self.options, key=lambda option: not option["required"]))
        self.callback = self._save
        output_option(_replace_option(self))
        return super().parse_args(ctx, args)

    def _save(self, name: str, replace: bool, as_json: bool, **given: Any) -> None:
        options = {key: value for key, value in given.items() if value not in (None, ())}
        for option in self.options:
            if (value := options.get(option["name"])) and (option["file"] or option["type"] == "object"):
                options[option["name"]] = read_text(value)
            elif option["secret"] and value == "-":
                options[option["name"]] = click.prompt(option["name"], hide_input=True, err=True)
        body = {"kind": self.name, "options": options, "replace": replace}
        reply = connect().request("PUT", f"/infra/{_without_kind(name)}", body)
        _report(reply, [reply], as_json)


def _flag(option: dict[str, Any]) -> click.Option:
    flag, text, kind = "--" + option["name"].replace("_", "-"), option["help"], option["type"]
    if kind == "boolean":
        return click.Option(
            [f"{flag}/--no-{flag[2:]}" if option["default"] else flag], is_flag=True, default=None, help=text
        )
    text += {"array": " Repeatable.", "object": " A YAML file."}.get(kind, "")
    text += " Pass `-` to be prompted for it." * (option["secret"] and not option["file"])
    if default := option["default"]:
        text += f" Default: {', '.join(map(str, default)) if kind == 'array' else default}."
    metavar = "FILE" if option["file"] or kind == "object" else {"integer": "N", "number": "N"}.get(kind)
    return click.Option([flag], multiple=kind == "array", metavar=metavar, help=text)


@infra.group(cls=_AddGroup)
def add() -> None:
    """Add infra (admins only).

    Use one of the kinds below, or any provider that `skyweb plugins` lists.
    """


def _server_path(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    return path if not path or path.startswith("~") else str(local_path(path).absolute())


@add.command()
@click.option("--name", help="Files refer to it as ssh/NAME. With --from-file, import only this entry.")
@click.option("--host", "hosts", multiple=True, metavar="[USER@]HOST[:PORT]", help="A host to add. Repeatable.")
@click.option("--user", help="The user to sign in as. Default: from the SSH configuration.")
@click.option("--identity-file", metavar="PATH", callback=_server_path, help="A private key on the server's machine.")
@click.option("--port", type=click.IntRange(1, 65535), help="The SSH port.")
@click.option(
    "--ssh-config", metavar="PATH", callback=_server_path, help="A file on the server that replaces ~/.ssh/config."
)
@click.option(
    "--allow-http", is_flag=True, help="Let hosts reach the server without TLS or a tunnel. For trusted networks."
)
@click.option("--from-file", metavar="FILE", help="Import SkyPilot's ssh_node_pools.yaml. Implies --replace.")
@_replace_option
@output_option
def ssh(name: str | None, from_file: str | None, replace: bool, as_json: bool, **given: Any) -> None:
    """Hosts that the server reaches over SSH.

    Each host needs Python 3.10 or later. Root access is not needed.
    """
    options = {option: value for option, value in given.items() if value}
    if bool(from_file) == ("hosts" in options) or not (name or from_file):
        raise click.UsageError("Give --name and a --host for each host, or --from-file.")
    client = connect()
    if from_file:
        body: dict[str, Any] = {"yaml": read_text(from_file), "file_name": from_file, "name": name}
        reply = client.request("POST", "/infra", body | {"options": options})
    else:
        body = {"kind": "ssh", "options": options, "replace": replace}
        reply = client.request("PUT", f"/infra/{_without_kind(name or '')}", body)
    _report(reply, reply["infra"] if from_file else [reply], as_json)


def _report(reply: dict[str, Any], saved: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(reply)
    for label in (added["infra"] for added in saved):
        notice(f"Saved {label}. Try it with `skyweb infra check {label}`; a file names it as `infra: {label}`.")


@infra.command(name="list")
@output_option
def list_infra(as_json: bool) -> None:
    """List the infra, and the pools that use each."""
    reply = connect().request("GET", "/infra")
    if as_json:
        print_json(reply)
    else:
        rows = (
            [each["infra"], each["hosts"] or None, each["workers"], ", ".join(each["pools"])] for each in reply["infra"]
        )
        print_table(["INFRA", "HOSTS", "WORKERS", "POOLS"], rows)
        for pool, names in reply["stands_for"].items():
            notice(f"Pool {pool} stands for {', '.join(names)}.")
        for machine in reply.get("foreign_machines", ()):
            notice(
                f"Machine {machine['name']} on {machine['infra']} may serve another copy of this server, and is left"
                " alone. `skyweb infra remove-machine` removes it."
            )


@infra.command(name="map")
@click.argument("pool", type=NAME)
@click.argument("names", nargs=-1, metavar="[CLOUD|GPU]...")
@output_option
def map_pool(pool: str, names: tuple[str, ...], as_json: bool) -> None:
    """Let a pool stand in for clouds and GPU models (admins only).

    After `skyweb infra map lab gcp A100`, jobs that ask for gcp run in pool lab, and any GPU in that pool counts as an
    A100. The names that you give replace the pool's earlier ones.
    """
    reply = connect().request("PUT", f"/pools/{pool}/stands-for", {"names": names})
    report(reply, as_json, f"Pool {pool} stands for {', '.join(reply['names']) or 'nothing else'}.")


@infra.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@output_option
def check(names: tuple[str, ...], as_json: bool) -> None:
    """Check whether an infra could start workers that reach the server.

    Without a NAME, all infra is tested. Nothing is changed.
    """
    client = connect()
    chosen = names or [each["infra"] for each in client.request("GET", "/infra")["infra"]]
    checks = [client.request("POST", f"/infra/{_without_kind(name)}/check") for name in chosen]
    if as_json:
        print_json(checks[0] if len(names) == 1 else {"checks": checks})
    else:
        rows = (
            [each["infra"], finding["subject"], "READY" if finding["ok"] else "FAILED", finding["detail"]]
            for each in checks
            for finding in each["findings"]
        )
        print_table(["INFRA", "CHECK", "STATUS", "DETAILS"], rows)
    if failed := [each["infra"] for each in checks if not each["ok"]]:
        raise ClientError(f"The check of {', '.join(failed)} failed.")


@infra.command()
@click.argument("name")
@yes_option
def remove(name: str, yes: bool) -> None:
    """Remove infra that no pool uses."""
    confirm(f"Remove {name}?", yes)
    connect().request("DELETE", f"/infra/{_without_kind(name)}")
    notice(f"Removed {name}.")


@infra.command(name="remove-machine")
@click.argument("names", nargs=-1, required=True, type=NAME, metavar="NAME...")
@yes_option
def remove_machine(names: tuple[str, ...], yes: bool) -> None:
    """Delete machines that this server does not know (admins only).

    `skyweb infra list` shows such machines, which can be left over after a restore from a backup.
    """
    confirm(f"Remove {', '.join(names)}, and kill whatever runs there?", yes)
    for name in names:
        connect().request("DELETE", f"/foreign-machines/{name}")
        notice(f"Machine {name} is being removed.")


def _without_kind(name: str) -> str:
    return split_infra(name).name or name
