"""What EC2 is asked for when a worker is made: its network, image, disk, tags and ports."""

import secrets
from dataclasses import replace
from typing import Any

from pools.providers.base import Fault, NoPlace, Order, Plan, ProviderError
from pools.providers.cloud import boot
from pools.providers.ec2 import prices
from pools.providers.ec2.api import Api, AwsError, wait_for
from pools.providers.ec2.instances import MACHINE_TAG, STAND_IN, port_groups
from skyweb.base.wording import listed
from skyweb.spec.values import Resources

POOL_TAG = "skyweb:pool"
DEFAULT_DISK = 256
DISK_IOPS = {"medium": 4000, "high": 8000, "ultra": 16_000, "best": 16_000}  # Any other tier has gp3's own 3,000.


def plan(api: Api, order: Order) -> Plan:
    assert order.offer
    zone, resources = order.offer.place, order.resources
    if not (subnet := prices.subnets(api).get(zone)):
        raise NoPlace(f"Zone {zone} no longer has a subnet.")
    where = {"vpc-id": subnet["VpcId"], "group-name": api.options.security_groups}
    groups = api.each("describe_security_groups", "SecurityGroups", 1000, where)
    if missing := set(api.options.security_groups) - {group["GroupName"] for group in groups}:
        raise ProviderError(f"{subnet['VpcId']} in {api.region} has no security group {listed(sorted(missing))}.")
    image = image_for(api, resources, bool(order.offer.room.gpus))
    root = next(one for one in image["BlockDeviceMappings"] if one["DeviceName"] == image["RootDeviceName"])
    size = max(resources.disk_size or DEFAULT_DISK, root["Ebs"]["VolumeSize"])
    disk = {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
    if (iops := min(DISK_IOPS.get((resources.disk_tier or "").lower(), 0), 500 * size)) > 3000:
        disk |= {"Iops": iops, "Throughput": iops // 16}
    # EC2 makes one instance for each client token, so the token is committed with the plan.
    stand_in = resources.use_spot and not order.offer.spot and not order.plan.get("base")
    launch = {
        "ClientToken": STAND_IN * bool(stand_in) + secrets.token_hex(16),
        "ImageId": image["ImageId"],
        "SubnetId": subnet["SubnetId"],
        "SecurityGroupIds": [group["GroupId"] for group in groups],
        "BlockDeviceMappings": [{"DeviceName": root["DeviceName"], "Ebs": disk}],
    }
    return {"launch": launch, "vpc": subnet["VpcId"]}


def image_for(api: Api, resources: Resources, has_gpus: bool) -> dict[str, Any]:
    images = own_images(resources)
    own = images.get(api.region) or images.get("")
    name = own or (api.options.gpu_image if has_gpus else api.options.image)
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
        raise ProviderError(f"{api.region} has no x86 Linux image {name} on EBS.", fault=Fault.FATAL if own else "")
    return found[0]


def request_for(api: Api, order: Order, url: str, join_token: str) -> dict[str, Any]:
    assert order.offer
    offer, account = order.offer, api.options
    request = order.plan["launch"] | {
        "InstanceType": offer.instance_type,
        "MinCount": 1,
        "MaxCount": 1,
        "UserData": boot.user_data(order.name, offer.room, offer.spot, account, url, join_token),
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
        "TagSpecifications": _tags(api, order, "instance", "volume"),
    }
    if account.instance_profile:
        request["IamInstanceProfile"] = {"Name": account.instance_profile}
    if offer.spot:
        most = order.resources.max_hourly_cost
        terms = {"SpotInstanceType": "one-time"} | ({"MaxPrice": f"{most:.6f}"} if most else {})
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": terms}
    return request


def _tags(api: Api, order: Order, *kinds: str) -> list[dict[str, Any]]:
    ours = {"Name": order.name, MACHINE_TAG: order.name, POOL_TAG: order.pool}
    tags = [{"Key": key, "Value": value} for key, value in (order.task.labels | api.options.tags | ours).items()]
    return [{"ResourceType": kind, "Tags": tags} for kind in kinds]


def open_ports(api: Api, order: Order) -> str:
    """In a security group of the machine's own, named after it."""
    new = {"GroupName": order.name, "Description": "Ports of a skyweb job", "VpcId": order.plan["vpc"]}
    tags = _tags(api, order, "security-group")
    group = port_groups(api, order.name) or [
        api.call("create_security_group", **new, TagSpecifications=tags)["GroupId"]
    ]
    wait_for(lambda: port_groups(api, order.name), "EC2 does not list the security group that it made.")
    source = {"IpProtocol": "tcp", "IpRanges": [{"CidrIp": str(api.options.ports_from)}]}
    ranges = [ports.split("-") for ports in order.resources.ports]
    rules = [source | {"FromPort": int(ends[0]), "ToPort": int(ends[-1])} for ends in ranges]
    try:
        api.call("authorize_security_group_ingress", GroupId=group[0], IpPermissions=rules)
    except AwsError as error:
        if error.code != "InvalidPermission.Duplicate":
            raise
    return group[0]


def own_images(resources: Resources) -> dict[str, str]:
    """The file's machine images by region, which is empty where it names none."""
    images = resources.image_id if isinstance(resources.image_id, dict) else {"": resources.image_id}
    return {key: name for key, name in images.items() if name and key != "docker" and not name.startswith("docker:")}
