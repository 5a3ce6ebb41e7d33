"""Chooses the infra for a pool file. A pin is the `infra` that the file's `resources` name."""

from pathlib import Path

from pools.infra import offers
from pools.infra.actions import import_node_pools, read_node_pools
from pools.models import LOCAL, Infra
from pools.providers.registry import is_fixed
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.wording import listed
from skyweb.spec.values import TaskSpec, split_infra
from users.access import Caller
from users.models import Workspace

NODE_POOLS_FILE = "~/.sky/ssh_node_pools.yaml"


def choose_infra(
    caller: Caller, workspace: Workspace, task: TaskSpec, current: str = "", may_import: bool = True
) -> str:
    """Returns the name of the infra for a pool file's task: the infra that the task pins, if it pins one.

    Otherwise it is `current` (the pool's present infra), or else the only configured infra that the workspace may use,
    or else `local`. Raises Refused if the choice is ambiguous.
    """
    pins = sorted(pins_in(task, workspace, current))
    if len(pins) > 1:
        raise Refused(f"resources.infra: a pool is on one infra, and this file names {listed(pins)}. Keep one.")
    kind, name = split_infra(pins[0] if pins else "")
    if kind == LOCAL:
        chosen = LOCAL
    elif kind and not is_fixed(kind):
        chosen = pins[0]
    elif name:
        chosen = _find_or_import(caller, kind, name, may_import)
    elif current and kind in ("", split_infra(current).kind):
        chosen = current
    else:
        known = [str(infra) for infra in Infra.objects.order_by("name") if kind in ("", infra.kind)]
        choices = [infra for infra in known if workspace.allows_infra(infra)]
        if len(choices) > 1:
            everything = listed([*choices, LOCAL], 20)
            raise Refused(
                f"Say where the pool goes, with `infra` under `resources` or `--infra`. There are {everything}."
            )
        if kind and not known:
            raise Refused(f"resources.infra: no {kind} infra is set up. An admin adds one with `skyweb infra add`.")
        chosen = choices[0] if choices else known[0] if kind else LOCAL
    if not workspace.allows_infra(chosen):
        raise Forbidden(f"Workspace {workspace} may not use infra {chosen}. An admin can allow it.")
    return chosen


def pins_in(task: TaskSpec, workspace: Workspace, current: str = "") -> set[str]:
    """The infra that the task's pins select. A pin of an elastic kind, such as `aws`, counts only if it matches one.

    If several elastic infra match, the result has only `current` (the pool's present infra) if that is among them.
    Otherwise it has those that the workspace allows, or all of them if it allows none.
    """
    fixed = {one.infra for one in task.resources if one.infra and is_fixed(split_infra(one.infra).kind)}
    elastic = [provider for provider in offers.configured_providers() if provider.elastic]
    matched = {source.infra for source in offers.pinned_sources(elastic, task)}
    return fixed | (matched & {current} or set(filter(workspace.allows_infra, matched)) or matched)


def _find_or_import(caller: Caller, kind: str, name: str, may_import: bool) -> str:
    """Returns `KIND/NAME` for this infra. For an admin, an unknown SSH infra is first imported from NODE_POOLS_FILE."""
    if infra := Infra.objects.filter(kind=kind, name__iexact=name).first():
        return str(infra)
    path = Path(NODE_POOLS_FILE).expanduser()
    if may_import and kind == "ssh" and caller.is_admin and path.is_file():
        source = path.read_bytes()
        for key in read_node_pools(source, NODE_POOLS_FILE):
            if key.lower() == name.lower():
                return str(import_node_pools(caller, source, NODE_POOLS_FILE, key)[0])
    known = listed([*map(str, Infra.objects.order_by("name")), LOCAL], 20)
    raise Refused(
        f"resources.infra: {kind}/{name} is not set up; there is {known}. An admin adds it with `skyweb infra add`"
        + (f", or with `skyweb infra add ssh --from-file {NODE_POOLS_FILE}`." if kind == "ssh" else ".")
    )
