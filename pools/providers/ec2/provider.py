"""Runs each worker on an EC2 instance. The server finds instances by their tags, and never connects to them."""

import re
from dataclasses import replace
from datetime import datetime

from pools.providers.base import Machine, NoPlace, Offer, Order, Plan
from pools.providers.cloud.prices import InstanceType, SpotPrices
from pools.providers.cloud.provider import CloudProvider
from pools.providers.ec2 import instances, launch, prices
from pools.providers.ec2.api import NO_CAPACITY_CODES, NO_PLACE_CODES, Api, AwsError, wait_for
from pools.providers.ec2.instances import Instance, is_alive, state_reason_of
from pools.providers.ec2.options import AMI, REGION, Ec2Options, validate_tags
from skyweb.base.errors import Refused
from skyweb.base.wording import listed
from skyweb.spec.values import Resources, TaskSpec

MAX_DISK_SIZE = 65_536  # GiB.
MAX_PORT_RANGES = 60
CHECK_NAME = "skyweb-check"  # The machine name in the dry run of `skyweb infra check`.


class Ec2Provider(CloudProvider[Ec2Options]):
    declared = Ec2Options
    library = "boto3"
    display_name = "EC2"
    machine_noun = "x86 instance"
    honours = CloudProvider.honours | {"machine image", "resources.disk_size", "resources.disk_tier", "resources.ports"}

    @property
    def price_cache_key(self) -> str:
        """Includes the account, since zone names differ between accounts, and the subnets, which limit the zones."""
        return repr([self.config.profile, self.config.access_key_id, self.config.endpoint_url, self.config.subnets])

    @property
    def spot_notice_url(self) -> str:
        return self.config.metadata_url

    def region_of(self, place: str) -> str:
        return match[0] if (match := re.match(REGION, place)) else ""

    def fetch_instance_types(self, region: str) -> list[InstanceType]:
        return prices.fetch_instance_types(self._api(region))

    def fetch_spot_prices(self, region: str, now: datetime) -> SpotPrices:
        return prices.fetch_spot_prices(self._api(region), now)

    def offers(self, resources: Resources, task: TaskSpec) -> list[Offer]:
        try:
            validate_tags(self.config.tags | task.labels)
        except ValueError as error:
            raise Refused(f"resources.labels: {error}.") from None
        return super().offers(resources, task)

    def usable_regions(self, resources: Resources, regions: list[str]) -> list[str]:
        if (resources.disk_size or 0) > MAX_DISK_SIZE or len(resources.ports) > MAX_PORT_RANGES:
            raise Refused(
                f"resources: EC2 takes a disk_size up to {MAX_DISK_SIZE:,}, and {MAX_PORT_RANGES} ports or ranges."
            )
        if not (images := launch.requested_images(resources)):
            return regions
        if not all(re.fullmatch(AMI, image) for image in images.values()):
            raise Refused(
                "resources.image_id: on EC2, write ami-... or docker:..., or leave it out. The default image for GPU"
                " instances has NVIDIA's driver."
            )
        if usable := [region for region in regions if region in images or ("" in images and len(regions) == 1)]:
            return usable
        raise Refused(
            "resources.image_id: an AMI is in one region. Pin that region with `infra: aws/REGION`, or write"
            f" {{REGION: AMI}} for some of {listed(self.config.regions)}."
        )

    def survey(self, order: Order) -> Plan:
        return launch.make_plan(self._api(order.host), order)

    def create(self, order: Order, join_token: str) -> Plan:
        assert order.offer
        offer, api = order.offer, self._api(order.host)
        wanted = f"{'spot ' * offer.spot}{offer.instance_type} in {offer.place}"

        def find_instance() -> Instance | None:
            found = instances.find(api, order.name)
            token = order.plan["launch"]["ClientToken"]
            return next((one for one in found if is_alive(one) or one.get("ClientToken") == token), None)

        if not find_instance():
            request = launch.make_request(api, order, self.boot_script(order, self.server_url(), join_token))
            if order.resources.ports:
                request["SecurityGroupIds"] = [*request["SecurityGroupIds"], launch.open_ports(api, order)]
            try:
                api.call("run_instances", **request)
            except AwsError as error:
                if error.code in NO_PLACE_CODES:
                    instances.close_ports(api, order.name)
                    why = (
                        "EC2 has no capacity" if error.code in NO_CAPACITY_CODES else "The account's quota has no room"
                    )
                    raise NoPlace(f"{why} for {wanted} ({error.code}).", str(error)) from None
                # This error means that an earlier call already launched the instance, with the same ClientToken but
                # another join token.
                if error.code != "IdempotentParameterMismatch":
                    raise
        # Wait until EC2 lists the new instance, which may take a while. The provisioner would treat an unlisted machine
        # as gone.
        instance = wait_for(find_instance, f"EC2 accepted the request for {wanted}, but does not list the instance.")
        if not is_alive(instance) and (code := state_reason_of(instance).partition(".")[2]) in NO_PLACE_CODES:
            self.remove(order)
            raise NoPlace(f"EC2 could not start {wanted} ({code}).")
        return {"instance": instance["InstanceId"]}

    def machines(self, host: str, prefix: str) -> dict[str, Machine]:
        return instances.list_machines(self._api(host), prefix)

    def remove(self, order: Order) -> None:
        instances.terminate(self._api(order.host), order.name)

    def check_launch(self, offer: Offer) -> None:
        api, order = self._api(offer.region), Order(CHECK_NAME, offer.region, {}, offer=offer)
        instances.find(api, CHECK_NAME)
        launch.find_image(api, Resources(), has_gpus=True)
        order = replace(order, plan=self.survey(order))
        request = launch.make_request(api, order, self.boot_script(order, url="", join_token=""))
        try:
            api.call("run_instances", **request, DryRun=True)
        except AwsError as error:
            if error.code != "DryRunOperation":  # EC2 reports a successful dry run as this error.
                raise

    def _api(self, region: str) -> Api:
        return Api(self.config, region)
