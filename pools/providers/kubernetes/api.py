"""JSON calls to a cluster's API server. Every failure becomes a ProviderError with a message for users."""

import json
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import yaml

from pools.providers.base import Fault, NoPlace, ProviderError

Json = dict[str, Any]
TIMEOUT = (5, 15)  # Seconds to connect, and seconds to read.
PAGE_SIZE = 500
CLIENT_MAX_AGE = 300  # Seconds. A new client rereads the kubeconfig's token file, so rotated tokens take effect.


@dataclass(frozen=True)
class Api:
    infra: str
    kubeconfig: str = field(repr=False)
    context: str

    def call(
        self, method: str, path: str, body: Json | None = None, ignore: Collection[int] = (), **query: Any
    ) -> Json:
        """Sends one request, and returns the reply's JSON body, or `{}` if its HTTP status is in `ignore`."""
        try:
            client = _client(self.kubeconfig, self.context, time.time() // CLIENT_MAX_AGE)
            headers = dict.fromkeys(["Accept", "Content-Type"], "application/json")
            request = client.param_serialize(method, path, None, query, headers, body, auth_settings=["BearerToken"])
            reply = client.call_api(*request, _request_timeout=TIMEOUT)
            content = reply.read()
        except ImportError:
            raise ProviderError("The server lacks the Kubernetes client: install the `kubernetes` extra.") from None
        except Exception as error:  # The client's configuration, TLS and socket errors share no base class.
            cause = getattr(error, "reason", None) or error
            raise ProviderError(f"The API server of {self.infra} cannot be reached: {cause}") from None
        if reply.status in ignore:
            return {}
        try:
            document = dict(json.loads(content))
        except (ValueError, TypeError):
            raise self._error_for(reply.status, "the reply is not from Kubernetes") from None
        if reply.status >= 300:
            raise self._error_for(reply.status, str(document.get("message", "")))
        return document

    def list_all(self, path: str, **query: Any) -> Iterator[Json]:
        """Yields the items of every page. A failed page raises, so a partial list is never taken for a full one."""
        while True:
            page = self.call("GET", path, limit=PAGE_SIZE, **query)
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def _error_for(self, status: int, message: str) -> ProviderError:
        if "exceeded quota" in message:
            return NoPlace(f"Waiting for quota on {self.infra}: {message.partition('exceeded quota: ')[2]}")
        if status == 401:
            return ProviderError(f"The credentials of {self.infra} were refused: add it again with a new kubeconfig.")
        if status == 429:
            return ProviderError(f"The API server of {self.infra} is throttling requests.")
        # A 403 that names the user is a missing permission, which an admin can grant. Any other 403 comes from an
        # admission controller, which would reject the same request again.
        fatal = status in (400, 422) or (status == 403 and "User " not in message)
        return ProviderError(
            f"The API server of {self.infra} answered {status}: {message}", fault=Fault.FATAL if fatal else ""
        )


@lru_cache(maxsize=16)
def _client(kubeconfig: str, context: str, period: float) -> Any:
    """`period` is only part of the cache key, so that a cached client expires."""
    from kubernetes import client, config

    configuration = client.Configuration(retries=0)  # The provisioner retries, with backoff.
    config.load_kube_config_from_dict(yaml.safe_load(kubeconfig), context, configuration, persist_config=False)
    return client.ApiClient(configuration)
