"""The OpenTelemetry store: OTLP over HTTP, in the JSON encoding, which needs no OpenTelemetry library."""

import re
import time
from typing import Any

from pydantic import field_validator

from jobs.log_stores.base import Batch, LinesDropped, LogStore, Options, Pairs, Url, post

PATH = "/v1/logs"


class OtlpOptions(Options):
    endpoint: Url
    headers: Pairs = {}
    additional_labels: Pairs = {}

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"[\w-]+=[ -~]*", f"{name}={value}", re.ASCII) for name, value in headers.items()):
            raise ValueError("a header's name has letters, digits and dashes, and its value printable ASCII")
        return headers


class Otlp(LogStore):
    declared = OtlpOptions

    def __init__(self, options: OtlpOptions) -> None:
        import requests

        super().__init__(options)
        self._url = options.endpoint.rstrip("/").removesuffix(PATH) + PATH
        self._session = requests.Session()
        self._session.headers.update(options.headers)

    def send(self, batch: Batch) -> None:
        now, then = str(time.time_ns()), int(batch.time * 1e9)
        records = [
            {
                # Stores sort lines only by time, so add the byte offset, as nanoseconds, to keep the lines in order.
                "timeUnixNano": str(then + line.offset),
                "observedTimeUnixNano": now,
                "body": {"stringValue": line.text},
                "attributes": _attributes({"log.record.uid": f"{batch.log}-{line.offset}"}),
            }
            for line in batch.lines
        ]
        labels = {"service.name": "skyweb", **self.options.additional_labels, **batch.labels}
        scope = {"scope": {"name": "skyweb"}, "logRecords": records}
        body = {"resourceLogs": [{"resource": {"attributes": _attributes(labels)}, "scopeLogs": [scope]}]}
        partial_success = post(self._session, self._url, body).get("partialSuccess") or {}
        if count := int(partial_success.get("rejectedLogRecords", 0)):
            raise LinesDropped(
                f"The store dropped some lines: {partial_success.get('errorMessage', 'it does not say why')}", count
            )


def _attributes(labels: dict[str, str]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"stringValue": value}} for key, value in labels.items()]
