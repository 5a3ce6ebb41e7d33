"""Builds the request that launches a worker's instance: its network, image, disk, tags and ports."""

import secrets
from dataclasses import replace
from typing import Any

from pools.providers.base import Fault, NoPlace, Order, Plan, ProviderError
from pools.providers.cloud import spot
from pools.providers.ec2 import prices
from pools.providers.ec2.api import Api, AwsError, wait_for
from pools.providers.ec2.instances import FALLBACK_TOKEN_PREFIX, MACHINE_TAG, port_group_ids
from skyweb.base.wording import listed
from skyweb.spec.values import Resources

POOL_TAG = "skyweb:pool"
DEFAULT_DISK_SIZE = 256  # GiB.
# The disk's IOPS for each `disk_tier`. Other tiers get gp3's baseline of 3,000 IOPS.
DISK_IOPS = {"medium": 4000, "high": 8000, "ultra": 16_000, "best": 16_000}


def make_plan(api: Api, order: Order) -> Plan:
    """Looks up the subnet, security groups and image. The plan's "launch" entry holds arguments for RunInstances."""
    assert order.offer
    zone, resources = order.offer.place, order.resources
    if not (subnet := prices.subnets_by_zone(api).get(zone)):
        raise NoPlace(f"Zone {zone} no longer has a subnet.")
    filters = {"vpc-id": subnet["VpcId"], "group-name": api.options.security_groups}
    groups = api.list_all("describe_security_groups", "SecurityGroups", 1000, filters)
    if missing := set(api.options.security_groups) - {group["GroupName"] for group in groups}:
        raise ProviderError(f"{subnet['VpcId']} in {api.region} has no security group {listed(sorted(missing))}.")
    image = find_image(api, resources, bool(order.offer.room.gpus))
    root = next(one for one in image["BlockDeviceMappings"] if one["DeviceName"] == image["RootDeviceName"])
    size = max(resources.disk_size or DEFAULT_DISK_SIZE, root["Ebs"]["VolumeSize"])
    disk = {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
    if (iops := min(DISK_IOPS.get((resources.disk_tier or "").lower(), 0), 500 * size)) > 3000:
        disk |= {"Iops": iops, "Throughput": iops // 16}
    # EC2 launches at most one instance for each ClientToken. The plan is saved before `create` is called, so a retry
    # after a crash sends the same token and cannot launch a second instance.
    launch = {
        "ClientToken": FALLBACK_TOKEN_PREFIX * spot.is_fallback(order) + secrets.token_hex(16),
        "ImageId": image["ImageId"],
        "SubnetId": subnet["SubnetId"],
        "SecurityGroupIds": [group["GroupId"] for group in groups],
        "BlockDeviceMappings": [{"DeviceName": root["DeviceName"], "Ebs": disk}],
    }
    return {"launch": launch, "vpc": subnet["VpcId"]}


def find_image(api: Api, resources: Resources, has_gpus: bool) -> dict[str, Any]:
    images = requested_images(resources)
    requested = images.get(api.region) or images.get("")
    name = requested or (api.options.gpu_image if has_gpus else api.options.image)
    if name.startswith("/"):
        name = replace(api, service="ssm").call("get_parameter", Name=name)["Parameter"]["Value"]
    try:
        found = api.call("describe_images", ImageIds=[name])["Images"]
    except AwsError as error:
        if not error.code.startswith("InvalidAMIID"):
            raise
        found = []
    kinds = [(one.get("Architecture"), one.get("RootDeviceType"), one.get("Platform")) for one in found]
    if kinds != [("x86_64", "ebs", None)]:
        raise ProviderError(
            f"{api.region} has no x86 Linux image {name} on EBS.", fault=Fault.FATAL if requested else ""
        )
    return found[0]


def make_request(api: Api, order: Order, boot_script: str) -> dict[str, Any]:
    """Returns the arguments of RunInstances."""
    assert order.offer
    offer, options = order.offer, api.options
    request = order.plan["launch"] | {
        "InstanceType": offer.instance_type,
        "MinCount": 1,
        "MaxCount": 1,
        "UserData": boot_script,
        # When the boot script powers the instance off, delete it. A stopped instance's disk would still be charged.
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
        "TagSpecifications": _tag_specifications(api, order, "instance", "volume"),
    }
    if options.instance_profile:
        request["IamInstanceProfile"] = {"Name": options.instance_profile}
    if offer.spot:
        max_price = order.resources.max_hourly_cost
        terms = {"SpotInstanceType": "one-time"} | ({"MaxPrice": f"{max_price:.6f}"} if max_price else {})
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": terms}
    return request


def _tag_specifications(api: Api, order: Order, *kinds: str) -> list[dict[str, Any]]:
    ours = {"Name": order.name, MACHINE_TAG: order.name, POOL_TAG: order.pool}
    tags = [{"Key": key, "Value": value} for key, value in (order.task.labels | api.options.tags | ours).items()]
    return [{"ResourceType": kind, "Tags": tags} for kind in kinds]


def open_ports(api: Api, order: Order) -> str:
    """Opens the task's ports in a security group that is named after the machine, and returns the group's id."""
    new = {"GroupName": order.name, "Description": "Ports of a skyweb job", "VpcId": order.plan["vpc"]}
    tags = _tag_specifications(api, order, "security-group")
    group = port_group_ids(api, order.name) or [
        api.call("create_security_group", **new, TagSpecifications=tags)["GroupId"]
    ]
    wait_for(lambda: port_group_ids(api, order.name), "EC2 created the security group, but does not list it.")
    source = {"IpProtocol": "tcp", "IpRanges": [{"CidrIp": str(api.options.ports_from)}]}
    ranges = [ports.split("-") for ports in order.resources.ports]
    rules = [source | {"FromPort": int(ends[0]), "ToPort": int(ends[-1])} for ends in ranges]
    try:
        api.call("authorize_security_group_ingress", GroupId=group[0], IpPermissions=rules)
    except AwsError as error:
        if error.code != "InvalidPermission.Duplicate":
            raise
    return group[0]


def requested_images(resources: Resources) -> dict[str, str]:
    """Returns the machine images in `image_id`, by region. An image that is given without a region has the key `""`."""
    images = resources.image_id if isinstance(resources.image_id, dict) else {"": resources.image_id}
    return {key: name for key, name in images.items() if name and key != "docker" and not name.startswith("docker:")}
