"""`skyweb volumes` and `skyweb storage`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from skyweb.cli import formatting
from skyweb.cli.options import (
    NAME,
    ListingGroup,
    confirm_losses,
    connect,
    ignored_yes_option,
    output_option,
    yes_option,
)
from skyweb.cli.output import Reply, print_list, report
from skyweb.client.task_file import read_input

workspace_option = click.option("--workspace", help="The workspace that owns it.")


def _group(route: str, noun: str, about: str, how_to_start: str) -> click.Group:
    group = ListingGroup(route, help=about)

    @group.command("list", help=f"List each {noun}, with the jobs that use it.")
    @output_option
    def list_all(as_json: bool) -> None:
        reply = connect().read_all(f"/{route}")
        print_list(reply, as_json, map(_row, reply[route]), f"No {route} yet. {how_to_start}")

    @group.command(help=f"Delete an unused {noun}. If skyweb created it, its data is deleted too.")
    @click.argument("names", nargs=-1, required=True, type=NAME, metavar="NAME...")
    @workspace_option
    @click.option("-p", "--purge", is_flag=True, help="Remove only skyweb's record, and leave the data.")
    @yes_option
    @output_option
    def delete(names: tuple[str, ...], workspace: str | None, purge: bool, yes: bool, as_json: bool) -> None:
        client = connect()
        losses_of = client.volume_losses if route == "volumes" else client.storage_losses
        losses = (partial(losses_of, name, workspace=workspace, purge=purge) for name in names)
        confirm_losses(f"{'Forget' if purge else 'Delete'} {', '.join(names)}?", yes, losses)
        for name in names:
            reply = client.request("DELETE", f"/{route}/{name}", workspace=workspace, purge=purge)
            report(reply, as_json, reply["detail"])

    group.add_command(click.Command("ls", params=list_all.params, callback=list_all.callback, hidden=True))
    return group


def _row(item: Reply) -> Reply:
    users = [item["used_by"] and f"job {formatting.id_ranges(item['used_by'])}"]
    users += [f"pool {pool}" for pool in item.get("used_by_pools", [])]
    details = [item["location"], item.get("path"), "" if item.get("persistent", True) else "temporary", item["error"]]
    said = ". ".join(filter(None, [", ".join(filter(None, details)), item.get("way_back")]))
    row = {column: item[column] for column in ("name", "status", "workspace", "owner")}
    return row | {"used by": ", ".join(filter(None, users)), "details": said}


volumes = _group("volumes", "volume", "Manage volumes: folders that outlive jobs.", "Try `skyweb volumes create data`.")
storage = _group(
    "storage",
    "bucket",
    "List and delete named storage: buckets that skyweb tracks.",
    "Give a bucket a `name` in file_mounts.",
)


@volumes.command()
@click.argument("subject", required=False, metavar="NAME|FILE")
@click.option("-n", "--name", help="The volume's name. Overrides the name in FILE.")
@click.option("--type", help="folder, shared or k8s-pvc. Default: inferred from the other options.")
@click.option("-p", "--pool", help="The pool whose workers hold the volume. Default: `default`.")
@click.option("--worker", help="The worker that holds the volume, if the pool has several.")
@click.option("--path", help="An existing folder on --worker, or else on every worker of the pool.")
@click.option("--infra", help="The cluster of a Kubernetes claim, as k8s/NAME.")
@click.option("--size", help="The size of a Kubernetes claim, such as 100Gi.")
@click.option("--use-existing", is_flag=True, default=None, help="Use the existing Kubernetes claim with this name.")
@workspace_option
@ignored_yes_option
@output_option
def create(subject: str | None, as_json: bool, **flags: Any) -> None:
    """Create a volume, from options or from a volume file."""
    from skyweb.spec.volumes import read_volume_file

    given = {key: value for key, value in flags.items() if value is not None}
    if subject and (Path(subject).is_file() or subject.lower().endswith((".yaml", ".yml"))):
        body = read_volume_file(read_input(subject), subject, given)
    else:
        body = read_volume_file(b"{}", "", ({"name": subject} if subject else {}) | given)
    reply = connect().request("POST", "/volumes", body)
    report(reply, as_json, f"Volume {reply['name']} is on {reply['location']}.")


volumes.add_command(click.Command("apply", params=create.params, callback=create.callback, hidden=True))
