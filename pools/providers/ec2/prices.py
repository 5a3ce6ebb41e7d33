"""Fetches a region's instance types, zones and prices from AWS."""

import json
from datetime import datetime
from typing import Any

from pools.providers.base import ProviderError
from pools.providers.cloud.prices import InstanceType, SpotPrices
from pools.providers.ec2.api import Api

PRICING_REGION = "us-east-1"  # AWS's Price List API is called here, and returns the prices of any region.
PLAIN_LINUX_FILTERS = {
    "operatingSystem": "Linux",
    "operation": "RunInstances",  # Leaves out bring-your-own-licence and Capacity Block prices.
    "preInstalledSw": "NA",
    "tenancy": "Shared",
    "capacitystatus": "Used",
}


def fetch_instance_types(api: Api) -> list[InstanceType]:
    """Returns the x86 types that have an on-demand price and are offered in a zone with a usable subnet."""
    subnets, prices = subnets_by_zone(api), _on_demand_prices(api)
    zones: dict[str, list[str]] = {}
    for one in api.list_all(
        "describe_instance_type_offerings", "InstanceTypeOfferings", 1000, LocationType="availability-zone"
    ):
        if one["Location"] in subnets:
            zones.setdefault(one["InstanceType"], []).append(one["Location"])
    types = []
    for one in api.list_all("describe_instance_types", "InstanceTypes", 100):
        name, gpu = one["InstanceType"], (one.get("GpuInfo", {}).get("Gpus") or [{}])[0]
        if name not in prices or name not in zones or "x86_64" not in one["ProcessorInfo"]["SupportedArchitectures"]:
            continue
        # EC2 gives a Count of 0 for a type that has a fraction of a GPU.
        gpus = gpu.get("Count", 0) if gpu.get("Manufacturer") == "NVIDIA" else 0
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


def fetch_spot_prices(api: Api, now: datetime) -> SpotPrices:
    # With StartTime=now, the history holds the current price of each instance type in each zone.
    history = api.list_all(
        "describe_spot_price_history", "SpotPriceHistory", 1000, StartTime=now, ProductDescriptions=["Linux/UNIX"]
    )
    prices: SpotPrices = {}
    for entry in sorted(history, key=lambda entry: entry["Timestamp"]):
        prices.setdefault(entry["InstanceType"], {})[entry["AvailabilityZone"]] = float(entry["SpotPrice"])
    return prices


def subnets_by_zone(api: Api) -> dict[str, dict[str, Any]]:
    """Returns each zone's usable subnet. If a zone has several, the one with the most free addresses wins."""
    filters = {"subnet-id": api.options.subnets} if api.options.subnets else {"default-for-az": "true"}
    found = sorted(
        api.list_all("describe_subnets", "Subnets", 1000, filters), key=lambda one: one["AvailableIpAddressCount"]
    )
    if not found:
        raise ProviderError(f"Region {api.region} has no subnet to use. Name one there with --subnets.")
    return {subnet["AvailabilityZone"]: subnet for subnet in found}


def _on_demand_prices(api: Api) -> dict[str, float]:
    wanted = PLAIN_LINUX_FILTERS | {"regionCode": api.region}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
    pricing, prices = Api(api.options, PRICING_REGION, "pricing"), {}
    for item in map(
        json.loads, pricing.list_all("get_products", "PriceList", 100, ServiceCode="AmazonEC2", Filters=filters)
    ):
        for term in item.get("terms", {}).get("OnDemand", {}).values():
            for rate in term["priceDimensions"].values():
                if rate["unit"] == "Hrs" and (price := float(rate["pricePerUnit"].get("USD", 0))):
                    prices[item["product"]["attributes"].get("instanceType", "")] = price
    return prices
