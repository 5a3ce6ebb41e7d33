"""Calls to one cluster's API server, as plain JSON. Whatever goes wrong becomes a sentence."""

import json
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import yaml

from pools.providers.base import Fault, NoPlace, ProviderError

Json = dict[str, Any]
TIMEOUT = (5, 15)  # To connect, and to read.
PAGE = 500
CREDENTIALS_LAST = 300  # Seconds. A token file is read again after that.


@dataclass(frozen=True)
class Api:
    infra: str
    kubeconfig: str = field(repr=False)
    context: str

    def call(
        self, method: str, path: str, body: Json | None = None, ignore: Collection[int] = (), **query: Any
    ) -> Json:
        """Gives an empty mapping for a status that is to be ignored."""
        try:
            client = _client(self.kubeconfig, self.context, time.time() // CREDENTIALS_LAST)
            headers = dict.fromkeys(["Accept", "Content-Type"], "application/json")
            request = client.param_serialize(method, path, None, query, headers, body, auth_settings=["BearerToken"])
            reply = client.call_api(*request, _request_timeout=TIMEOUT)
            content = reply.read()
        except ImportError:
            raise ProviderError("The server lacks the Kubernetes client: install the `kubernetes` extra.") from None
        except Exception as error:  # The client has no common base for errors of its configuration, TLS and sockets.
            cause = getattr(error, "reason", None) or error
            raise ProviderError(f"The API server of {self.infra} cannot be reached: {cause}") from None
        if reply.status in ignore:
            return {}
        try:
            answer = dict(json.loads(content))
        except (ValueError, TypeError):
            raise self._refusal(reply.status, "the reply is not from Kubernetes") from None
        if reply.status >= 300:
            raise self._refusal(reply.status, str(answer.get("message", "")))
        return answer

    def each(self, path: str, **query: Any) -> Iterator[Json]:
        """A page that has expired raises, as any failure does, so that a part is never taken for the whole."""
        while True:
            page = self.call("GET", path, limit=PAGE, **query)
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def _refusal(self, status: int, message: str) -> ProviderError:
        if "exceeded quota" in message:
            return NoPlace(f"Waiting for quota on {self.infra}: {message.partition('exceeded quota: ')[2]}")
        if status == 401:
            return ProviderError(f"The credentials of {self.infra} were refused: add it again with a new kubeconfig.")
        if status == 429:
            return ProviderError(f"The API server of {self.infra} is throttling requests.")
        # Admission says 403 too. Only for missing rights does it name the user.
        hopeless = status in (400, 422) or (status == 403 and "User " not in message)
        return ProviderError(
            f"The API server of {self.infra} answered {status}: {message}", fault=Fault.FATAL if hopeless else ""
        )


def read_context(kubeconfig: str, name: str) -> tuple[str, str]:
    """The name and namespace of that context, or of the current one. The ValueError quotes nothing of the file."""
    try:
        config = yaml.safe_load(kubeconfig)
        name = name or config.get("current-context", "")
        contexts = {one["name"]: one["context"].get("namespace") or "default" for one in config["contexts"]}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("this is no kubeconfig; `kubectl config view --minify --flatten` prints one") from None
    if name not in contexts:
        raise ValueError(f"the kubeconfig has no context {name!r}; give --context one of {list(contexts)[:10]}")
    return name, contexts[name]


@lru_cache(maxsize=16)
def _client(kubeconfig: str, context: str, period: float) -> Any:
    from kubernetes import client, config

    configuration = client.Configuration(retries=0)  # The provisioner tries again, with pauses.
    config.load_kube_config_from_dict(yaml.safe_load(kubeconfig), context, configuration, persist_config=False)
    return client.ApiClient(configuration)
