"""Finds and terminates skyweb's EC2 instances, and reads their states."""

from collections import deque
from contextlib import suppress
from typing import Any

from pools.providers.base import Fault, Machine, ProviderError
from pools.providers.cloud import boot, spot
from pools.providers.ec2.api import Api, wait_for

Instance = dict[str, Any]

MACHINE_TAG = "skyweb:machine"
# The prefix of the ClientToken that marks an instance as rented on demand because no spot instance was available.
FALLBACK_TOKEN_PREFIX = "stand-in-"
# The ids of instances that `terminate` has handled in this process, which listings leave out. EC2 lists a terminated
# instance for about an hour, so one that shut itself down would otherwise count as an orphan each time.
_removed_ids: deque[str] = deque(maxlen=10_000)


def list_machines(api: Api, prefix: str) -> dict[str, Machine]:
    found = [one for one in find(api, f"{prefix}*") if not _was_removed(one)]
    # Live instances sort last, so they win over terminated instances with the same name.
    return {_name_of(one): _as_machine(api, one) for one in sorted(found, key=is_alive)}


def terminate(api: Api, name: str) -> None:
    """Terminates the machine's instances, waits for them to end, and deletes its security group."""

    def all_terminated() -> bool:
        return all(_state_of(one) == "terminated" for one in find(api, name))

    found = find(api, name)
    if live_ids := [one["InstanceId"] for one in found if _state_of(one) != "terminated"]:
        api.call("terminate_instances", InstanceIds=live_ids)
        wait_for(all_terminated, "EC2 is still shutting the instance down, and no longer charges for it.")
    close_ports(api, name)
    _removed_ids.extend(one["InstanceId"] for one in found)


def port_group_ids(api: Api, name: str) -> list[str]:
    """Returns the security groups that `launch.open_ports` created for the machine."""
    return api.list_all("describe_security_groups", "SecurityGroups[].GroupId", 1000, {"group-name": name})


def close_ports(api: Api, name: str) -> None:
    for group in port_group_ids(api, name):
        api.call("delete_security_group", GroupId=group)


def find(api: Api, name: str) -> list[Instance]:
    """Returns the instances that are tagged with this machine name, which may contain the wildcard `*`."""
    return api.list_all("describe_instances", "Reservations[].Instances[]", 1000, {f"tag:{MACHINE_TAG}": name})


def _as_machine(api: Api, instance: Instance) -> Machine:
    if is_alive(instance):
        if instance.get("ClientToken", "").startswith(FALLBACK_TOKEN_PREFIX):
            return spot.fallback_machine(instance["LaunchTime"])
        return Machine(True)
    reason, console = state_reason_of(instance), ""
    if reason.startswith("Server.SpotInstance"):
        return Machine(False, why="EC2 took its spot instance back.", fault=Fault.PREEMPTED)
    if reason == "Client.InstanceInitiatedShutdown":
        with suppress(ProviderError):
            console = api.call("get_console_output", InstanceId=instance["InstanceId"]).get("Output", "")
    if lines := boot.log_lines(console):
        return Machine(False, "\n".join(lines), f"Its instance shut itself down: {lines[-1]}")
    return Machine(False, why=f"Its instance is {_state_of(instance)} ({reason or 'EC2 gives no reason'}).")


def _name_of(instance: Instance) -> str:
    return next(tag["Value"] for tag in instance["Tags"] if tag["Key"] == MACHINE_TAG)


def _state_of(instance: Instance) -> str:
    return instance["State"]["Name"]


def state_reason_of(instance: Instance) -> str:
    return instance.get("StateReason", {}).get("Code", "")


def is_alive(instance: Instance) -> bool:
    return _state_of(instance) in ("pending", "running")


def _was_removed(instance: Instance) -> bool:
    on_request = _state_of(instance) == "terminated" and state_reason_of(instance) == "Client.UserInitiatedShutdown"
    return on_request or instance["InstanceId"] in _removed_ids
