"""The options of an `aws` infra: one AWS account, and how to launch instances in it."""

import re
from ipaddress import IPv4Network
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from pools.providers.base import Secret
from pools.providers.cloud.options import CloudOptions

AMI = r"ami-[0-9a-f]{8,17}"
REGION = r"[a-z]{2,4}-[a-z]+-[0-9]{1,2}"
URL = r"https?://[\w.:/\[\]-]+"
# SSM parameters that name the current Ubuntu 24.04 AMI in every region.
CPU_IMAGE = "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"
GPU_IMAGE = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
MAX_TAGS = 47  # EC2 allows 50 tags, and skyweb adds three.


def _matching(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:60]!r} should look like {example}")
        return text

    return AfterValidator(check)


def validate_tags(tags: dict[str, str]) -> dict[str, str]:
    if len(tags) > MAX_TAGS:
        raise ValueError(f"an instance can have at most {MAX_TAGS} tags; remove some")
    for key, value in tags.items():
        if not 0 < len(key) <= 127 or len(value) > 256 or re.match(r"(?i:aws:|skyweb:)|Name$", key):
            raise ValueError(
                f"{key[:60]!r} cannot be a tag: a key has up to 127 characters and a value 256, and Name, aws:..."
                " and skyweb:... are reserved"
            )
    return tags


Image = Annotated[str, _matching(rf"{AMI}|/[\w./-]+", "ami-0123456789abcdef0 or /a/parameter/name")]


class Ec2Options(CloudOptions):
    regions: list[Annotated[str, AfterValidator(str.lower), _matching(REGION, "us-east-1")]] = Field(
        min_length=1, max_length=10, description="A region to rent in. Earlier regions win at equal prices."
    )
    profile: str = Field("", description="A profile in the server's ~/.aws. Default: boto3's usual credentials.")
    access_key_id: str = Field("", description="An access key to use instead of the server's own credentials.")
    secret_access_key: Secret = Field("", description="The secret of that access key.")
    subnets: list[Annotated[str, _matching(r"subnet-[0-9a-f]{8,17}", "subnet-0123456789abcdef0")]] = Field(
        [], max_length=60, description="A subnet's id. Give one for each zone. Default: the default VPC's subnets."
    )
    security_groups: list[str] = Field(
        ["default"], min_length=1, max_length=4, description="The name of a security group that every VPC has."
    )
    ports_from: IPv4Network = Field(IPv4Network("0.0.0.0/0"), description="Who may reach a job's `ports`, as a CIDR.")
    instance_profile: str = Field("", description="The name of an IAM instance profile. Jobs get its permissions.")
    image: Image = Field(CPU_IMAGE, description="The AMI, or its SSM parameter, for instances without GPUs.")
    gpu_image: Image = Field(
        GPU_IMAGE, description="The AMI, or its SSM parameter, for GPU instances. It needs NVIDIA's driver."
    )
    tags: Annotated[dict[str, str], AfterValidator(validate_tags)] = Field(
        {}, description="Tags to put on instances and their disks."
    )
    endpoint_url: Annotated[str, _matching(f"({URL})?", "https://HOST")] = Field(
        "", description="A URL to call instead of AWS's API."
    )
    metadata_url: Annotated[str, _matching(URL, "http://HOST")] = Field(
        "http://169.254.169.254", description="The metadata service that spot instances poll for interruptions."
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.regions = list(dict.fromkeys(self.regions))
        if bool(self.access_key_id) != bool(self.secret_access_key) or (self.profile and self.access_key_id):
            raise ValueError("give access_key_id and secret_access_key together, or a profile, or none of them")
        if len(self.regions) > 1 and (self.image.startswith("ami-") or self.gpu_image.startswith("ami-")):
            raise ValueError("an AMI is in one region; name an SSM parameter that each region has")
        return self
