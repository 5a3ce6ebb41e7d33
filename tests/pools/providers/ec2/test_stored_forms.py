"""Price files and running instances outlive an upgrade, so later versions must still recognise them."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from pools.providers.ec2.instances import list_machines
from pools.providers.ec2.provider import Ec2Provider
from skyweb.spec.values import Resources, TaskSpec


def test_a_cached_price_file_is_found_and_read(settings, tmp_path):
    settings.HOME = tmp_path
    size = {"cpus": 2, "memory": 4, "gpu": "", "gpus": 0, "gpu_memory": 0}
    prices = {
        "types": [{"name": "c6i.large", **size, "ordinary": True, "price": 0.085, "zones": ["us-east-1a"]}],
        "listed_at": "2026-01-01T00:00:00Z",
        "spot": {"c6i.large": {"us-east-1a": 0.03}},
        "spot_at": "2026-01-02T00:00:00Z",
    }
    (tmp_path / "prices").mkdir()
    (tmp_path / "prices/us-east-1-835b79155cf7.json").write_text(json.dumps(prices))
    provider = Ec2Provider("aws/main", {"regions": ["us-east-1"], "profile": "lab", "subnets": ["subnet-01234567"]})
    [offer] = provider.offers(Resources(use_spot=True), TaskSpec("t"))
    assert (offer.instance_type, offer.hourly_cost, str(offer.priced_on)) == ("c6i.large", 0.03, "2026-01-02")


def test_an_instance_is_known_by_its_tag_and_a_fallback_by_its_client_token():
    launched_at = datetime(2026, 1, 1, tzinfo=UTC)

    def instance(name, token):
        tags = [{"Key": "skyweb:machine", "Value": name}]
        state = {"State": {"Name": "running"}, "LaunchTime": launched_at}
        return {"InstanceId": f"i-{name}", "Tags": tags, "ClientToken": token, **state}

    api = SimpleNamespace(list_all=lambda *arguments: [instance("w1", "0123"), instance("w2", "stand-in-4567")])
    drain_times = {name: machine.drain_at for name, machine in list_machines(api, "w").items()}
    assert drain_times == {"w1": None, "w2": launched_at + timedelta(hours=1)}
