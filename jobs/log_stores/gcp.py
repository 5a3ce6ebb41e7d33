"""The Google Cloud Logging store. It calls the REST API, because Google's client library would bring in gRPC."""

from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from pydantic import Field

from jobs.log_stores.base import TIMEOUT, Batch, LogStore, Options, Pairs, StoreError, Url, post

SCOPES = ["https://www.googleapis.com/auth/logging.write"]


class GcpOptions(Options):
    project_id: str = Field("", pattern=r"^[a-z0-9.:-]+$")
    credentials_file: Path | None = None
    log_name: str = Field("skyweb", pattern=r"^[A-Za-z0-9/_.-]{1,500}$")
    additional_labels: Pairs = {}
    endpoint_url: Url = "https://logging.googleapis.com"


class CloudLogging(LogStore):
    declared, library = GcpOptions, "google.auth"

    def __init__(self, options: GcpOptions) -> None:
        import google.auth
        from google.auth.transport.requests import AuthorizedSession
        from google.oauth2.service_account import Credentials

        super().__init__(options)
        if file := options.credentials_file:
            key = Credentials.from_service_account_file(str(file.expanduser()), scopes=SCOPES)
            credentials, project = key, key.project_id
        else:
            credentials, project = google.auth.default(SCOPES)
        self._project = options.project_id or project
        if not self._project:
            raise StoreError("The credentials name no project. Set SKYWEB_LOGS_GCP_PROJECT_ID.")
        self._session = AuthorizedSession(credentials, refresh_timeout=TIMEOUT)

    def send(self, batch: Batch) -> None:
        stamp = f"{datetime.fromtimestamp(batch.time, UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
        # The request omits `partialSuccess`, so Google accepts all entries or none. Google sorts entries with equal
        # timestamps by `insertId`, so the offset in it keeps the lines in order.
        body = {
            "logName": f"projects/{self._project}/logs/{quote(self.options.log_name, safe='')}",
            "resource": {"type": "global", "labels": {"project_id": self._project}},
            "labels": self.options.additional_labels | batch.labels,
            "entries": [
                {"timestamp": stamp, "insertId": f"{batch.log}-{line.offset:013}", "textPayload": line.text}
                for line in batch.lines
            ],
        }
        post(self._session, f"{self.options.endpoint_url.rstrip('/')}/v2/entries:write", body)
