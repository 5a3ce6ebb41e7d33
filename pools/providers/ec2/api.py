"""One AWS account's settings, and calls to it. Whatever goes wrong comes out as a sentence."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Network
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from pools.providers.base import Options, ProviderError, Secret
from skyweb.base import backoff

Result = TypeVar("Result")

REGION = r"[a-z]{2,4}-[a-z]+-[0-9]{1,2}"
URL = r"https?://[\w.:/\[\]-]+"
CPU_IMAGE = "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"
GPU_IMAGE = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
NO_CAPACITY = {
    *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity", "InsufficientVolumeCapacity"),
    *("SpotMaxPriceTooLow", "Unsupported", "InsufficientFreeAddressesInSubnet"),
}
NO_ROOM = NO_CAPACITY | {  # Or the account is over a quota.
    *("VcpuLimitExceeded", "InstanceLimitExceeded", "MaxSpotInstanceCountExceeded", "VolumeLimitExceeded"),
    *("MaxIOPSLimitExceeded", "PendingVerification"),
}
_ADVICE = {
    **dict.fromkeys(["AuthFailure", "UnrecognizedClientException"], "Check the credentials, and the region's opt-in."),
    **dict.fromkeys(
        ["UnauthorizedOperation", "AccessDeniedException"], "docs/operations/ec2.md has the policy that is needed."
    ),
    **dict.fromkeys(["RequestLimitExceeded", "ThrottlingException"], "AWS is throttling this account for now."),
}
MOST_TAGS = 47  # EC2 takes 50, and three are ours.
PATIENCE = 20  # Seconds, for a change to show in EC2's lists.
SESSION_LIFE = 900  # Then keys in the server's files are read again.
_making_a_client = threading.Lock()  # Clients can be shared by threads, and sessions cannot.


def _like(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:60]!r} should look like {example}")
        return text

    return AfterValidator(check)


def checked_tags(tags: dict[str, str]) -> dict[str, str]:
    if len(tags) > MOST_TAGS:
        raise ValueError(f"an instance has room for {MOST_TAGS} tags; remove some")
    for key, value in tags.items():
        if not 0 < len(key) <= 127 or len(value) > 256 or re.match(r"(?i:aws:|skyweb:)|Name$", key):
            raise ValueError(
                f"{key[:60]!r} cannot be a tag: a key has up to 127 characters and a value 256, and Name, aws:..."
                " and skyweb:... are taken"
            )
    return tags


Image = Annotated[str, _like(r"ami-[0-9a-f]{8,17}|/[\w./-]+", "ami-0123456789abcdef0 or /a/parameter/name")]


class Ec2Options(Options):
    regions: list[Annotated[str, AfterValidator(str.lower), _like(REGION, "us-east-1")]] = Field(
        min_length=1, max_length=10, description="A region to rent in. At equal prices the first wins."
    )
    profile: str = Field("", description="A profile in the server's ~/.aws. Default: boto3's own search.")
    access_key_id: str = Field("", description="With the secret key, in place of the server's own credentials.")
    secret_access_key: Secret = Field("", description="The secret that goes with that key.")
    subnets: list[Annotated[str, _like(r"subnet-[0-9a-f]{8,17}", "subnet-0123456789abcdef0")]] = Field(
        [], max_length=60, description="A subnet's id; one for each zone. Default: those of the default VPC."
    )
    security_groups: list[str] = Field(
        ["default"], min_length=1, max_length=4, description="A group's name, in each VPC."
    )
    ports_from: IPv4Network = Field(IPv4Network("0.0.0.0/0"), description="Who may reach a job's `ports`, as a CIDR.")
    instance_profile: str = Field("", description="The name of an IAM instance profile, whose rights jobs get.")
    image: Image = Field(CPU_IMAGE, description="For types without GPUs: an AMI, or its SSM parameter.")
    gpu_image: Image = Field(GPU_IMAGE, description="Likewise, with NVIDIA's driver.")
    tags: Annotated[dict[str, str], AfterValidator(checked_tags)] = Field({}, description="For instances and disks.")
    abandon_after: float = Field(
        1800, ge=1, le=604_800, description="Seconds until an idle machine that cannot reach the server ends itself."
    )
    endpoint_url: Annotated[str, _like(f"({URL})?", "https://HOST")] = Field("", description="In place of AWS's API.")
    metadata_url: Annotated[str, _like(URL, "http://HOST")] = Field(
        "http://169.254.169.254", description="Where a spot machine asks for its interruption notice."
    )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        self.regions = list(dict.fromkeys(self.regions))
        if bool(self.access_key_id) != bool(self.secret_access_key) or (self.profile and self.access_key_id):
            raise ValueError("give access_key_id and secret_access_key together, or a profile, or none of them")
        if len(self.regions) > 1 and (self.image.startswith("ami-") or self.gpu_image.startswith("ami-")):
            raise ValueError("an AMI is in one region; name an SSM parameter that each region has")
        return self


class AwsError(ProviderError):
    """AWS answered, and said no."""

    def __init__(self, sentence: str, code: str) -> None:
        super().__init__(sentence)
        self.code = code


@dataclass(frozen=True)
class Api:
    options: Ec2Options
    region: str
    service: str = "ec2"

    def call(self, operation: str, **request: Any) -> Any:
        with self._client(operation) as client:
            return getattr(client, operation)(**request)

    def each(self, operation: str, path: str, page: int, where: dict[str, Any] | None = None, **request: Any) -> list:
        """What is at that path, on every page. `where` is EC2's filters."""
        if where:
            request["Filters"] = [
                {"Name": name, "Values": [value] if isinstance(value, str) else value} for name, value in where.items()
            ]
        with self._client(operation) as client:
            pages = client.get_paginator(operation).paginate(**request, PaginationConfig={"PageSize": page})
            return [item for item in pages.search(path) if item]

    @contextmanager
    def _client(self, operation: str) -> Iterator[Any]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        given, what = self.options, f"{self.service}:{operation.title().replace('_', '')} in {self.region}"
        account = (given.profile, given.access_key_id, given.secret_access_key, int(time.time() // SESSION_LIFE))
        try:
            with _making_a_client:
                client = _client(account, self.service, self.region, given.endpoint_url)
            yield client
        except ClientError as error:
            code, message = (error.response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
            message = message.partition("Encoded authorization failure message")[0][:400].strip(" .")
            raise AwsError(f"AWS refused {what} ({code}): {message}. {_ADVICE.get(code, '')}".strip(), code) from None
        except (BotoCoreError, ResponseParserError) as error:
            raise ProviderError(f"Cannot call {what}: {str(error)[:300].rstrip('.')}.") from None


def wait_for(find: Callable[[], Result | None], otherwise: str) -> Result:
    deadline, delays = time.monotonic() + PATIENCE, backoff.delays(first=0.5, limit=5)
    while not (found := find()):
        if time.monotonic() > deadline:
            raise ProviderError(otherwise)
        time.sleep(next(delays))
    return found


def region_of(place: str) -> str:
    """Of a zone, such as us-east-1a."""
    return match[0] if (match := re.match(REGION, place)) else ""


@lru_cache(maxsize=32)
def _client(account: tuple[str, str, str, int], service: str, region: str, endpoint_url: str) -> Any:
    from botocore.config import Config

    config = Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard", "total_max_attempts": 4})
    client = _session(account).client(service, region, endpoint_url=endpoint_url or None, config=config)
    client.meta.events.register_first("needs-retry.ec2.RunInstances", _never_retry_a_shortage)
    return client


@lru_cache(maxsize=2)
def _session(account: tuple[str, str, str, int]) -> Any:
    import boto3

    profile, key, secret, _ = account
    return boto3.Session(key or None, secret or None, profile_name=profile or None)


def _never_retry_a_shortage(response: Any, **_: Any) -> bool | None:
    """A full zone is an HTTP 500, which botocore would ask again. The next zone is a better use of the time."""
    return False if response and response[1].get("Error", {}).get("Code") in NO_CAPACITY else None
