"""What CloudProvider gives a cloud that supplies only the abstract methods. It needs no cloud and no network."""

from collections import Counter
from datetime import timedelta

import pytest
from django.utils import timezone

from pools.providers.base import Order, ProviderError
from pools.providers.cloud.options import CloudOptions
from pools.providers.cloud.prices import InstanceType
from pools.providers.cloud.provider import CloudProvider
from skyweb.base.errors import Refused
from skyweb.spec.values import Accelerator, Resources, TaskSpec


class TableCloud(CloudProvider[CloudOptions]):
    declared, display_name, price_cache_key = CloudOptions, "Table", "table"

    def __init__(self):
        super().__init__("table/main", self.clean({"regions": ["north", "south"]}))
        self.fetches, self.is_down = Counter(), False

    def region_of(self, place):
        return place.partition("-")[0]

    def fetch_instance_types(self, region):
        self.fetches["types", region] += 1
        markup = 1 if region == "south" else 1.5
        return [
            InstanceType("small", 2, 8, "", 0, 0, True, 1 * markup, [f"{region}-a", f"{region}-b"]),
            InstanceType("huge", 64, 256, "", 0, 0, True, 30 * markup, [f"{region}-a"]),
            InstanceType("gpu", 4, 16, "L4", 1, 24, True, 4 * markup, [f"{region}-a"]),
        ]

    def fetch_spot_prices(self, region, now):
        if self.is_down:
            raise ProviderError("The cloud is down.")
        self.fetches["spot", region] += 1
        return {"small": {"north-b": 0.25}} if region == "north" else {}

    check_launch = create = machines = remove = None


@pytest.fixture
def cloud(settings, tmp_path):
    settings.HOME = tmp_path
    return TableCloud()


def offers(cloud, **resources):
    found = cloud.offers(Resources(**resources), TaskSpec("t"))
    return [(offer.instance_type, offer.region, offer.place, offer.hourly_cost) for offer in found]


def test_offers_come_from_the_cached_prices_with_the_cheapest_first(cloud):
    with pytest.raises(Refused, match="The prices of north and south are not known"):
        offers(cloud)
    cloud.take_stock()
    assert [place for _, _, place, _ in offers(TableCloud())] == ["south-a", "south-b", "north-a", "north-b"]
    assert offers(cloud, use_spot=True) == [("small", "north", "north-b", 0.25)]
    assert offers(cloud, cpus=8, infra=cloud.within("north/north-a")) == [("huge", "north", "north-a", 45)]
    assert [(offer.region, offer.hourly_cost) for offer in cloud.catalogue()] == [("north", 6), ("south", 4)]
    with pytest.raises(Refused, match="Table has no on-demand instance in its regions for H100:1"):
        offers(cloud, accelerator=Accelerator("H100"))


def test_spot_prices_are_fetched_hourly_and_types_daily_and_a_failure_keeps_the_cache(cloud, monkeypatch):
    start = timezone.now()

    def fetches_after(**elapsed):
        monkeypatch.setattr(timezone, "now", lambda: start + timedelta(**elapsed))
        cloud.take_stock()
        return cloud.fetches["types", "north"], cloud.fetches["spot", "north"]

    assert [fetches_after(minutes=minutes) for minutes in (0, 59, 61, 25 * 60)] == [(1, 1), (1, 1), (1, 2), (2, 3)]
    cloud.is_down = True
    with pytest.raises(ProviderError, match="is down"):
        fetches_after(days=3)
    assert offers(cloud, use_spot=True)


def test_a_machine_polls_for_notices_only_if_it_is_spot(cloud, monkeypatch):
    monkeypatch.setattr(TableCloud, "spot_notice_url", "http://notices.invalid")
    cloud.take_stock()
    for use_spot in (False, True):
        offer = cloud.offers(Resources(use_spot=use_spot), TaskSpec("t"))[0]
        script = cloud.boot_script(Order("w", offer.region, {}, offer=offer), "https://server.invalid", "token")
        assert ("notices.invalid" in script) == use_spot
