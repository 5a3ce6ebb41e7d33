"""What a region rents out, where, and for how much. It is read from AWS's APIs and kept in a file."""

import hashlib
import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

from django.conf import settings
from django.utils import timezone

from pools.providers.base import ProviderError
from pools.providers.ec2.api import Api, Ec2Options
from skyweb.base.db.json_values import from_json, to_json

RENEW_TYPES, RENEW_SPOT = timedelta(days=1), timedelta(hours=1)
PRICING_REGION = "us-east-1"  # Its Price List API knows every region.
PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "operation": "RunInstances",  # Not a licence of one's own, nor a Capacity Block.
    "preInstalledSw": "NA",
    "tenancy": "Shared",
    "capacitystatus": "Used",
}


@dataclass
class InstanceType:
    name: str
    cpus: int
    memory: float
    gpu: str
    gpus: int
    gpu_memory: float
    ordinary: bool  # Else it is rented only by name: burstable, bare metal, or with another kind of accelerator.
    price: float
    zones: list[str]


@dataclass
class PriceList:
    types: list[InstanceType]
    listed_at: datetime
    spot: dict[str, dict[str, float]]  # By type, then zone.
    spot_at: datetime


def stored(options: Ec2Options, region: str) -> PriceList | None:
    path = _path(options, region)
    with suppress(OSError, ValueError):
        return _read(path, path.stat().st_mtime_ns)
    return None


def renew(options: Ec2Options, region: str, everything: bool = False) -> PriceList:
    """Asks for what has grown old. After a failure the earlier list stays, with its date."""
    api, now, old = Api(options, region), timezone.now(), None if everything else stored(options, region)
    if old and now - old.spot_at < RENEW_SPOT:
        return old
    types, listed_at = (old.types, old.listed_at) if old and now - old.listed_at < RENEW_TYPES else (_types(api), now)
    # A history that starts now is the price in force for each type and zone.
    history = api.each(
        "describe_spot_price_history", "SpotPriceHistory", 1000, StartTime=now, ProductDescriptions=["Linux/UNIX"]
    )
    prices, path = PriceList(types, listed_at, {}, now), _path(options, region)
    for one in sorted(history, key=lambda one: one["Timestamp"]):
        prices.spot.setdefault(one["InstanceType"], {})[one["AvailabilityZone"]] = float(one["SpotPrice"])
    try:
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(to_json(prices), draft)
        Path(draft.name).replace(path)
    except OSError as error:
        raise ProviderError(f"The server cannot store the prices of {region}: {error.strerror}.") from None
    return prices


def subnets(api: Api) -> dict[str, dict[str, Any]]:
    """By zone, the one with the most free addresses."""
    where = {"subnet-id": api.options.subnets} if api.options.subnets else {"default-for-az": "true"}
    found = sorted(api.each("describe_subnets", "Subnets", 1000, where), key=lambda one: one["AvailableIpAddressCount"])
    if not found:
        raise ProviderError(f"Region {api.region} has no subnet to use. Name one there with --subnets.")
    return {subnet["AvailabilityZone"]: subnet for subnet in found}


def _types(api: Api) -> list[InstanceType]:
    usable, prices = subnets(api), _on_demand_prices(api)
    zones: dict[str, list[str]] = {}
    for one in api.each(
        "describe_instance_type_offerings", "InstanceTypeOfferings", 1000, LocationType="availability-zone"
    ):
        if one["Location"] in usable:
            zones.setdefault(one["InstanceType"], []).append(one["Location"])
    types = []
    for one in api.each("describe_instance_types", "InstanceTypes", 100):
        name, gpu = one["InstanceType"], (one.get("GpuInfo", {}).get("Gpus") or [{}])[0]
        if name not in prices or name not in zones or "x86_64" not in one["ProcessorInfo"]["SupportedArchitectures"]:
            continue
        gpus = gpu.get("Count", 0) if gpu.get("Manufacturer") == "NVIDIA" else 0  # A slice of a GPU counts 0.
        gpu_memory = gpu["MemoryInfo"]["SizeInMiB"] / 1024 if gpus else 0
        model = gpu["Name"].replace(" Server", "").replace(" ", "") if gpus else ""
        model += "-80GB" if (model, gpu_memory) == ("A100", 80) else ""
        special = ("BurstablePerformanceSupported", "BareMetal", "FpgaInfo", "InferenceAcceleratorInfo", "NeuronInfo")
        ordinary = bool(gpus or not gpu) and not any(map(one.get, [*special, "MediaAcceleratorInfo"]))
        size = one["VCpuInfo"]["DefaultVCpus"], one["MemoryInfo"]["SizeInMiB"] / 1024
        types.append(InstanceType(name, *size, model, gpus, gpu_memory, ordinary, prices[name], sorted(zones[name])))
    if not types:
        raise ProviderError(f"AWS gave no priced instance type for {api.region}.")
    return types


def _on_demand_prices(api: Api) -> dict[str, float]:
    wanted = PLAIN_LINUX | {"regionCode": api.region}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
    pricing, prices = Api(api.options, PRICING_REGION, "pricing"), {}
    for item in map(
        json.loads, pricing.each("get_products", "PriceList", 100, ServiceCode="AmazonEC2", Filters=filters)
    ):
        for term in item.get("terms", {}).get("OnDemand", {}).values():
            for rate in term["priceDimensions"].values():
                if rate["unit"] == "Hrs" and (price := float(rate["pricePerUnit"].get("USD", 0))):
                    prices[item["product"]["attributes"].get("instanceType", "")] = price
    return prices


def _path(options: Ec2Options, region: str) -> Path:
    """Zones' names differ between accounts, and the subnets decide which of them count."""
    account = repr([options.profile, options.access_key_id, options.endpoint_url, options.subnets])
    return Path(settings.HOME) / "prices" / f"{region}-{hashlib.sha256(account.encode()).hexdigest()[:12]}.json"


@lru_cache(maxsize=20)
def _read(path: Path, version: int) -> PriceList:
    return from_json(PriceList, json.loads(path.read_bytes()))
