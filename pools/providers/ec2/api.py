"""Calls to AWS through boto3. Every failure becomes a ProviderError with a message for users."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from pools.providers.base import ProviderError
from pools.providers.ec2.options import Ec2Options
from skyweb import backoff

Result = TypeVar("Result")

NO_CAPACITY_CODES = {
    *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity", "InsufficientVolumeCapacity"),
    *("SpotMaxPriceTooLow", "Unsupported", "InsufficientFreeAddressesInSubnet"),
}
# The AWS error codes after which another offer is tried: no capacity, or the account is over a quota.
NO_PLACE_CODES = NO_CAPACITY_CODES | {
    *("VcpuLimitExceeded", "InstanceLimitExceeded", "MaxSpotInstanceCountExceeded", "VolumeLimitExceeded"),
    *("MaxIOPSLimitExceeded", "PendingVerification"),
}
_ADVICE = {
    **dict.fromkeys(
        ["AuthFailure", "UnrecognizedClientException"], "Check the credentials, and that the region is enabled."
    ),
    **dict.fromkeys(
        ["UnauthorizedOperation", "AccessDeniedException"],
        "docs/operations/ec2.md has the IAM policy that skyweb needs.",
    ),
    **dict.fromkeys(["RequestLimitExceeded", "ThrottlingException"], "AWS is throttling this account for now."),
}
CONSISTENCY_TIMEOUT = 20  # Seconds to wait for a change to appear in EC2's listings.
SESSION_MAX_AGE = 900  # Seconds. A new boto3 session rereads the credentials files, so rotated keys take effect.
_session_lock = threading.Lock()  # boto3's clients are thread-safe, but the sessions that create them are not.


class AwsError(ProviderError):
    """AWS answered with an error. `code` is AWS's error code."""

    def __init__(self, sentence: str, code: str) -> None:
        super().__init__(sentence)
        self.code = code


@dataclass(frozen=True)
class Api:
    """One AWS service in one region."""

    options: Ec2Options
    region: str
    service: str = "ec2"

    def call(self, operation: str, **request: Any) -> Any:
        with self._client(operation) as client:
            return getattr(client, operation)(**request)

    def list_all(
        self, operation: str, path: str, page_size: int, filters: dict[str, Any] | None = None, **request: Any
    ) -> list:
        """Returns the items at the JMESPath `path` from every page of the operation's results."""
        if filters:
            request["Filters"] = [
                {"Name": name, "Values": [value] if isinstance(value, str) else value}
                for name, value in filters.items()
            ]
        with self._client(operation) as client:
            pages = client.get_paginator(operation).paginate(**request, PaginationConfig={"PageSize": page_size})
            return [item for item in pages.search(path) if item]

    @contextmanager
    def _client(self, operation: str) -> Iterator[Any]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        options, what = self.options, f"{self.service}:{operation.title().replace('_', '')} in {self.region}"
        # `account` is the cache key of boto3's session and clients. Its last item changes every SESSION_MAX_AGE
        # seconds, so that they expire.
        account = (
            options.profile,
            options.access_key_id,
            options.secret_access_key,
            int(time.time() // SESSION_MAX_AGE),
        )
        try:
            with _session_lock:
                client = _client(account, self.service, self.region, options.endpoint_url)
            yield client
        except ClientError as error:
            code, message = (error.response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
            message = message.partition("Encoded authorization failure message")[0][:400].strip(" .")
            raise AwsError(f"AWS refused {what} ({code}): {message}. {_ADVICE.get(code, '')}".strip(), code) from None
        except (BotoCoreError, ResponseParserError) as error:
            raise ProviderError(f"Cannot call {what}: {str(error)[:300].rstrip('.')}.") from None


def wait_for(find: Callable[[], Result | None], timeout_message: str) -> Result:
    """Polls `find` until it returns a true value, because EC2's listings lag behind its changes."""
    deadline, delays = time.monotonic() + CONSISTENCY_TIMEOUT, backoff.delays(first=0.5, limit=5)
    while not (found := find()):
        if time.monotonic() > deadline:
            raise ProviderError(timeout_message)
        time.sleep(next(delays))
    return found


@lru_cache(maxsize=32)
def _client(account: tuple[str, str, str, int], service: str, region: str, endpoint_url: str) -> Any:
    from botocore.config import Config

    config = Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard", "total_max_attempts": 4})
    client = _session(account).client(service, region, endpoint_url=endpoint_url or None, config=config)
    client.meta.events.register_first("needs-retry.ec2.RunInstances", _skip_retry_without_capacity)
    return client


@lru_cache(maxsize=2)
def _session(account: tuple[str, str, str, int]) -> Any:
    import boto3

    profile, key, secret, _ = account
    return boto3.Session(key or None, secret or None, profile_name=profile or None)


def _skip_retry_without_capacity(response: Any, **_: Any) -> bool | None:
    """Stops botocore from retrying a no-capacity error, which EC2 sends as HTTP 500. Another zone is quicker."""
    return False if response and response[1].get("Error", {}).get("Code") in NO_CAPACITY_CODES else None
