"""A region's instance types and prices, and the file in which they are cached.

The cache is a file so that the web server can compute offers from prices that the scheduler fetched.
"""

import hashlib
import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from django.conf import settings

from pools.providers.base import ProviderError
from skyweb.base.db.json_values import from_json, to_json

SpotPrices = dict[str, dict[str, float]]  # US dollars an hour, by instance type and then by zone.


@dataclass
class InstanceType:
    name: str
    cpus: int
    memory: float  # GiB.
    gpu: str
    gpus: int
    gpu_memory: float  # GiB for each GPU.
    # False if the type is rented only when a task names it in `instance_type`: one that is burstable, bare metal, or
    # has an accelerator other than whole NVIDIA GPUs.
    ordinary: bool
    price: float  # On demand, in US dollars an hour.
    zones: list[str]


@dataclass
class PriceList:
    """One region's prices. Renaming a field here or in `InstanceType` changes the format of the cache file."""

    types: list[InstanceType]
    listed_at: datetime  # When `types` was fetched.
    spot: SpotPrices
    spot_at: datetime  # When `spot` was fetched.


def read_cache(account: str, region: str) -> PriceList | None:
    """Returns None if the file is missing or unreadable."""
    path = _cache_path(account, region)
    with suppress(OSError, ValueError):
        return _parse(path, path.stat().st_mtime_ns)
    return None


def write_cache(account: str, region: str, prices: PriceList) -> None:
    path = _cache_path(account, region)
    try:
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as temporary:
            json.dump(to_json(prices), temporary)
        Path(temporary.name).replace(path)
    except OSError as error:
        raise ProviderError(f"The server cannot store the prices of {region}: {error.strerror}.") from None


def _cache_path(account: str, region: str) -> Path:
    return Path(settings.HOME) / "prices" / f"{region}-{hashlib.sha256(account.encode()).hexdigest()[:12]}.json"


@lru_cache(maxsize=20)
def _parse(path: Path, modified_at: int) -> PriceList:
    """`modified_at` is only part of the `lru_cache` key, so that a rewritten file is parsed again."""
    return from_json(PriceList, json.loads(path.read_bytes()))
