from typing import Any

import click

from skyweb.cli.options import NAME, ListingGroup, confirm, connect, output_option, yes_option
from skyweb.cli.output import notice, print_json, print_table, report
from skyweb.client import ClientError
from skyweb.client.task_file import local_path, read_text

_KINDS = {
    "kubernetes": "A Kubernetes cluster, where each worker is a pod.",
    "slurm": "A Slurm cluster, where each worker is a batch job.",
    "aws": "An AWS account, where each worker is an EC2 instance.",
}
_replace_option = click.option("--replace", is_flag=True, help="Replace all the options of the one with that name.")


@click.group(cls=ListingGroup)
def infra() -> None:
    """Set up where pools and jobs get their machines."""


class _Kinds(click.Group):
    """The server says which options a kind takes, so the command line needs none of its libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *_KINDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        kind = "kubernetes" if cmd_name == "k8s" else cmd_name
        return self.commands.get(kind) or _AddKind(kind, help=_KINDS.get(kind, "A plugin's kind of infra."))


class _AddKind(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            kinds = connect().request("GET", "/infra-kinds")
            if self.name not in kinds:
                raise click.UsageError(f"The server has no kind of infra {self.name!r}. It has {', '.join(kinds)}.")
            self.options = kinds[self.name]
        except ClientError as error:
            if set(args).isdisjoint(ctx.help_option_names):
                raise
            self.options, self.epilog = [], f"Its other options are listed by the server. {error}"
        self.params = [click.Option(["--name"], required=True, help=f"Files name it as {self.name}/NAME.")]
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
        reply = connect().request("PUT", f"/infra/{_bare(name)}", body)
        _report(reply, [reply], as_json)


def _flag(option: dict[str, Any]) -> click.Option:
    flag, text, kind = "--" + option["name"].replace("_", "-"), option["help"], option["type"]
    if kind == "boolean":
        return click.Option(
            [f"{flag}/--no-{flag[2:]}" if option["default"] else flag], is_flag=True, default=None, help=text
        )
    text += {"array": " Once for each.", "object": " A YAML file."}.get(kind, "")
    text += " `-` asks for it." * (option["secret"] and not option["file"])
    if default := option["default"]:
        text += f" Default: {', '.join(map(str, default)) if kind == 'array' else default}."
    metavar = "FILE" if option["file"] or kind == "object" else {"integer": "N", "number": "N"}.get(kind)
    return click.Option([flag], multiple=kind == "array", metavar=metavar, help=text)


@infra.group(cls=_Kinds)
def add() -> None:
    """Add infra, of one of these kinds or of a provider that `skyweb plugins` lists. For admins."""


def _on_server(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    return path if not path or path.startswith("~") else str(local_path(path).absolute())


@add.command()
@click.option("--name", help="Pools name it as ssh/NAME. With --from-file, the one entry to take.")
@click.option("--host", "hosts", multiple=True, metavar="[USER@]HOST[:PORT]", help="Once for each host.")
@click.option("--user", help="Who signs in. Default: as the SSH configuration says.")
@click.option("--identity-file", metavar="PATH", callback=_on_server, help="A private key on the server's machine.")
@click.option("--port", type=click.IntRange(1, 65535))
@click.option("--ssh-config", metavar="PATH", callback=_on_server, help="On the server, in place of ~/.ssh/config.")
@click.option(
    "--allow-http", is_flag=True, help="Trust the network: let hosts reach the server without TLS or a tunnel."
)
@click.option("--from-file", metavar="FILE", help="One of SkyPilot's ssh_node_pools.yaml files. Implies --replace.")
@_replace_option
@output_option
def ssh(name: str | None, from_file: str | None, replace: bool, as_json: bool, **given: Any) -> None:
    """Hosts that the server reaches over SSH. They need Python 3.10, and no root."""
    options = {option: value for option, value in given.items() if value}
    if bool(from_file) == ("hosts" in options) or not (name or from_file):
        raise click.UsageError("Give --name and a --host for each host, or --from-file.")
    client = connect()
    if from_file:
        body: dict[str, Any] = {"yaml": read_text(from_file), "file_name": from_file, "name": name}
        reply = client.request("POST", "/infra", body | {"options": options})
    else:
        body = {"kind": "ssh", "options": options, "replace": replace}
        reply = client.request("PUT", f"/infra/{_bare(name or '')}", body)
    _report(reply, reply["infra"] if from_file else [reply], as_json)


def _report(reply: dict[str, Any], saved: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(reply)
    for label in (added["infra"] for added in saved):
        notice(f"Saved {label}. Try it with `skyweb infra check {label}`; a file names it as `infra: {label}`.")


@infra.command(name="list")
@output_option
def list_infra(as_json: bool) -> None:
    """List what is set up, and the pools on it."""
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
    """Say which pinned clouds and GPU names a pool stands for. For admins.

    After `skyweb infra map lab gcp A100`, jobs that pin gcp go to pool lab, and A100 means any GPU there. The names
    replace the earlier ones.
    """
    reply = connect().request("PUT", f"/pools/{pool}/stands-for", {"names": names})
    report(reply, as_json, f"Pool {pool} stands for {', '.join(reply['names']) or 'nothing else'}.")


@infra.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@output_option
def check(names: tuple[str, ...], as_json: bool) -> None:
    """Test that workers could be made and could reach the server. It changes nothing."""
    client = connect()
    chosen = names or [each["infra"] for each in client.request("GET", "/infra")["infra"]]
    checks = [client.request("POST", f"/infra/{_bare(name)}/check") for name in chosen]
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
    """Forget infra that no pool is on."""
    confirm(f"Remove {name}?", yes)
    connect().request("DELETE", f"/infra/{_bare(name)}")
    notice(f"Removed {name}.")


@infra.command(name="remove-machine")
@click.argument("names", nargs=-1, required=True, type=NAME, metavar="NAME...")
@yes_option
def remove_machine(names: tuple[str, ...], yes: bool) -> None:
    """Remove machines that `infra list` shows as left alone, as after a restore. For admins."""
    confirm(f"Remove {', '.join(names)}, and kill whatever runs there?", yes)
    for name in names:
        connect().request("DELETE", f"/foreign-machines/{name}")
        notice(f"Machine {name} is being removed.")


def _bare(name: str) -> str:
    return name.rpartition("/")[2]
