"""Our instances, as EC2 lists them, and what their states mean."""

import re
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.utils import timezone

from pools.providers.base import Fault, Machine, ProviderError
from pools.providers.cloud import boot
from pools.providers.ec2.api import Api, wait_for

Instance = dict[str, Any]

MACHINE_TAG = "skyweb:machine"
STAND_IN = "stand-in-"  # Starts the client token of an on-demand instance that was rented for want of a spot one.
STAND_IN_FOR = timedelta(hours=1)
# EC2 lists an instance for about an hour after its end. One that ended by itself would be an orphan on every list.
_removed: deque[str] = deque(maxlen=10_000)


def machines(api: Api, prefix: str) -> dict[str, Machine]:
    found = [one for one in named(api, f"{prefix}*") if not _was_removed(one)]
    # Of two with one name, the one that runs.
    return {_name_of(one): _as_machine(api, one) for one in sorted(found, key=is_alive)}


def remove(api: Api, name: str) -> None:
    def are_over() -> bool:
        return all(_state_of(one) == "terminated" for one in named(api, name))

    found = named(api, name)
    if left := [one["InstanceId"] for one in found if _state_of(one) != "terminated"]:
        api.call("terminate_instances", InstanceIds=left)
        wait_for(are_over, "EC2 is still shutting it down, and charges nothing meanwhile.")
    close_ports(api, name)
    _removed.extend(one["InstanceId"] for one in found)


def port_groups(api: Api, name: str) -> list[str]:
    return api.each("describe_security_groups", "SecurityGroups[].GroupId", 1000, {"group-name": name})


def close_ports(api: Api, name: str) -> None:
    for group in port_groups(api, name):
        api.call("delete_security_group", GroupId=group)


def named(api: Api, name: str) -> list[Instance]:
    return api.each("describe_instances", "Reservations[].Instances[]", 1000, {f"tag:{MACHINE_TAG}": name})


def _as_machine(api: Api, instance: Instance) -> Machine:
    if is_alive(instance):
        if instance.get("ClientToken", "").startswith(STAND_IN):
            due = instance["LaunchTime"] + STAND_IN_FOR
            return Machine(True, why="It stood in for a spot instance." * (due < timezone.now()), drain_at=due)
        return Machine(True)
    reason, console = reason_of(instance), ""
    if reason.startswith("Server.SpotInstance"):
        return Machine(False, why="EC2 took its spot instance back.", fault=Fault.PREEMPTED)
    if reason == "Client.InstanceInitiatedShutdown":
        with suppress(ProviderError):
            console = api.call("get_console_output", InstanceId=instance["InstanceId"]).get("Output", "")
    if lines := re.findall(f"{boot.CONSOLE_MARK}(.*?)\r*$", console, re.MULTILINE):
        return Machine(False, "\n".join(lines), f"Its instance shut itself down: {lines[-1]}")
    return Machine(False, why=f"Its instance is {_state_of(instance)} ({reason or 'EC2 gives no reason'}).")


def _name_of(instance: Instance) -> str:
    return next(tag["Value"] for tag in instance["Tags"] if tag["Key"] == MACHINE_TAG)


def _state_of(instance: Instance) -> str:
    return instance["State"]["Name"]


def reason_of(instance: Instance) -> str:
    return instance.get("StateReason", {}).get("Code", "")


def is_alive(instance: Instance) -> bool:
    return _state_of(instance) in ("pending", "running")


def _was_removed(instance: Instance) -> bool:
    on_request = _state_of(instance) == "terminated" and reason_of(instance) == "Client.UserInitiatedShutdown"
    return on_request or instance["InstanceId"] in _removed
