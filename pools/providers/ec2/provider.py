"""Workers on EC2, an instance each. They are found by their tags, and nothing ever connects to one."""

import hashlib
import http.client
import re
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from django.utils import timezone

from pools.models import Worker
from pools.providers.base import (
    Fault,
    Finding,
    Machine,
    NoPlace,
    Offer,
    Order,
    Plan,
    Provider,
    ProviderError,
    Stock,
    holders,
    tried,
)
from pools.providers.cloud import offers as ec2_offers
from pools.providers.ec2 import instances, launch
from pools.providers.ec2 import prices as ec2_prices
from pools.providers.ec2.api import NO_CAPACITY, NO_ROOM, Api, AwsError, Ec2Options, checked_tags, region_of, wait_for
from pools.providers.ec2.instances import Instance, is_alive, reason_of
from skyweb import protocol
from skyweb.agent import bundle
from skyweb.agent.system.server import is_loopback
from skyweb.base.errors import Refused
from skyweb.base.wording import count, listed
from skyweb.spec.values import PoolSpec, Resources, TaskSpec

AVOID_ZONE_FOR = timedelta(hours=1)
LARGEST_DISK, MOST_PORT_RANGES = 65_536, 60


class Ec2Provider(Provider):
    declared = Ec2Options
    library = "boto3"
    elastic = True
    watch_every = 300
    honours = frozenset(
        {"machine image", "resources.use_spot", "resources.instance_type", "resources.max_hourly_cost"}
        | {"resources.disk_size", "resources.disk_tier", "resources.ports"}
    )

    @cached_property
    def account(self) -> Ec2Options:
        return Ec2Options.model_validate(self.options)

    def within(self, pin: str) -> str | None:
        """SkyPilot's `REGION/ZONE`, with or without this infra's name before it."""
        place = super().within(pin)
        parts = [part for part in (pin if place is None else place).lower().split("/") if part not in ("", "*")]
        known = all(region_of(part) in self.account.regions for part in parts)
        return "/".join(parts) if known or place is not None else None

    def offers(self, resources: Resources, task: TaskSpec) -> list[Offer]:
        try:
            checked_tags(self.account.tags | task.labels)
        except ValueError as error:
            raise Refused(f"resources.labels: {error}.") from None
        return self._fitting(resources, bool(resources.use_spot))

    def catalogue(self) -> list[Offer]:
        lists = filter(None, (ec2_prices.stored(self.account, region) for region in self.account.regions))
        kinds = [(kind, prices) for prices in lists for kind in prices.types if kind.gpus and kind.ordinary]
        choices = (ec2_offers.offers_of(*kind, spot) for kind in kinds for spot in (False, True))
        return [min(offers, key=lambda offer: offer.hourly_cost or 0) for offers in choices if offers]

    def arrange(self, worker: Worker, offers: list[Offer], resources: Resources) -> list[Offer]:
        if not resources.use_spot:
            return offers
        if _base_is_short(worker):
            return self._fitting(resources, spot=False)
        taken_back = Worker.objects.filter(
            infra=self.infra, fault=Fault.PREEMPTED, last_seen__gt=timezone.now() - AVOID_ZONE_FOR
        )
        zones = [peer.offer["place"] for peer in _peers(worker) if peer.spot and peer.offer]
        offers = ec2_offers.spread(offers, zones, {one.offer["place"] for one in taken_back if one.offer})
        if _wishes(worker).on_demand_fallback:
            with suppress(Refused):  # On-demand prices may be over max_hourly_cost.
                offers += self._fitting(resources, spot=False)
        return offers

    def hosts(self) -> list[str]:
        return self.options["regions"]

    def place(self, worker: Worker) -> tuple[str, Plan]:
        assert worker.offer
        return worker.offer["region"], {"base": _base_is_short(worker)}

    def survey(self, order: Order) -> Plan:
        return launch.plan(Api(self.account, order.host), order)

    def create(self, order: Order, join_token: str) -> Plan:
        assert order.offer
        offer, api = order.offer, Api(self.account, order.host)
        wanted = f"{'spot ' * offer.spot}{offer.instance_type} in {offer.place}"

        def made() -> Instance | None:
            found = instances.named(api, order.name)
            token = order.plan["launch"]["ClientToken"]
            return next((one for one in found if is_alive(one) or one.get("ClientToken") == token), None)

        if not made():
            request = launch.request_for(api, order, self._public_url(), join_token)
            if order.resources.ports:
                request["SecurityGroupIds"] = [*request["SecurityGroupIds"], launch.open_ports(api, order)]
            try:
                api.call("run_instances", **request)
            except AwsError as error:
                if error.code in NO_ROOM:
                    instances.close_ports(api, order.name)
                    why = "EC2 has no capacity" if error.code in NO_CAPACITY else "The account's quota has no room"
                    raise NoPlace(f"{why} for {wanted} ({error.code}).", str(error)) from None
                if error.code != "IdempotentParameterMismatch":  # An earlier try made it, with another join token.
                    raise
        # Until it is listed it would be taken for lost.
        instance = wait_for(made, f"EC2 took the request for {wanted}, and does not list it.")
        if not is_alive(instance) and (code := reason_of(instance).partition(".")[2]) in NO_ROOM:
            self.remove(order)
            raise NoPlace(f"EC2 could not start {wanted} ({code}).")
        return {"instance": instance["InstanceId"]}

    def machines(self, host: str, prefix: str) -> dict[str, Machine]:
        return instances.machines(Api(self.account, host), prefix)

    def remove(self, order: Order) -> None:
        instances.remove(Api(self.account, order.host), order.name)

    def take_stock(self) -> list[Stock]:
        self._everywhere(lambda api: ec2_prices.renew(self.account, api.region))
        return []

    def check(self) -> list[Finding]:
        return [tried("server", self._check_server), *self._everywhere(self._check_region)]

    def _fitting(self, resources: Resources, spot: bool) -> list[Offer]:
        pin = (resources.infra or "").rpartition("/")[2]
        regions = [region for region in self.account.regions if not pin or region == region_of(pin)]
        if not regions:
            raise Refused(f"resources.infra: {self.infra} has {listed(self.account.regions)}, and not {pin}.")
        if (resources.disk_size or 0) > LARGEST_DISK or len(resources.ports) > MOST_PORT_RANGES:
            raise Refused(
                f"resources: EC2 takes a disk_size up to {LARGEST_DISK:,}, and {MOST_PORT_RANGES} ports or ranges."
            )
        if images := launch.own_images(resources):
            if not all(re.fullmatch("ami-[0-9a-f]{8,17}", image) for image in images.values()):
                raise Refused("resources.image_id: on EC2 it is ami-... or docker:...; without it GPUs get a driver.")
            regions = [region for region in regions if region in images or ("" in images and len(regions) == 1)]
            if not regions:
                raise Refused(
                    "resources.image_id: an AMI is in one region. Pin that with `infra: aws/REGION`, or write"
                    f" {{REGION: AMI}} for some of {listed(self.account.regions)}."
                )
        if not (lists := list(filter(None, (ec2_prices.stored(self.account, region) for region in regions)))):
            name = self.infra.partition("/")[2]
            raise Refused(f"The prices of {listed(regions)} are not known. `skyweb infra check {name}` fetches them.")
        return ec2_offers.fitting(lists, resources, "" if pin in regions else pin, spot)

    def _everywhere(self, work: Callable[[Api], Any]) -> list[Any]:
        with ThreadPoolExecutor(len(self.account.regions)) as threads:
            return list(threads.map(work, [Api(self.account, region) for region in self.account.regions]))

    def _public_url(self) -> str:
        if is_loopback(url := self.server_url()):
            raise ProviderError(f"An instance cannot reach the server at {url}. Give {self.infra} a --server-url.")
        return url

    def _check_server(self) -> str:
        url = self._public_url()
        try:
            with urllib.request.urlopen(url + protocol.AGENT_BUNDLE, timeout=10) as reply:
                if hashlib.sha256(reply.read(1 << 24)).hexdigest() != bundle.digest():
                    raise ValueError("something else answers there")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ProviderError(f"The agent cannot be fetched from {url}: {error}.") from None
        return f"{url} serves the agent, as seen from the server. The subnets need a route to it."

    def _check_region(self, api: Api) -> Finding:
        def rehearse() -> str:
            prices = ec2_prices.renew(self.account, api.region, everything=True)
            instances.named(api, "skyweb-check")
            launch.image_for(api, Resources(), has_gpus=True)
            order = Order("skyweb-check", api.region, {}, offer=ec2_offers.fitting([prices], Resources(), "", False)[0])
            request = launch.request_for(api, replace(order, plan=self.survey(order)), url="", join_token="")
            try:
                api.call("run_instances", **request, DryRun=True)
            except AwsError as error:
                if error.code != "DryRunOperation":
                    raise
            zones = count(len({zone for kind in prices.types for zone in kind.zones}), "zone")
            return f"may launch; {len(prices.types)} instance types in {zones}, priced on {prices.listed_at:%Y-%m-%d}"

        return tried(api.region, rehearse)


def _wishes(worker: Worker) -> PoolSpec:
    return (worker.version and worker.version.spec.pool) or PoolSpec()


def _peers(worker: Worker) -> list[Worker]:
    """The others that its pool can count on."""
    peers = holders().filter(pool=worker.pool_id, version=worker.version_id, evict_at=None, removal_requested_at=None)
    return list(peers.exclude(id=worker.id).exclude(state__in=[Worker.State.FAILED, Worker.State.STOPPING]))


def _base_is_short(worker: Worker) -> bool:
    base = _wishes(worker).on_demand_base
    return base > 0 and sum(bool(peer.plan and peer.plan.get("base")) for peer in _peers(worker)) < base
