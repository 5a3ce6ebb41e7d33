"""Downloads a job's saved output into a folder."""

import http.client
from pathlib import Path

from skyweb import archive
from skyweb.client.connection import RETRY_FOR, Connection, Retries
from skyweb.client.errors import ClientError, Unreachable
from skyweb.client.replies import Outputs


def download(connection: Connection, job_id: int, folder: Path, task: int | str | None) -> Outputs:
    route, query, retries = f"/jobs/{job_id}/outputs", {"task": task}, Retries(connection, RETRY_FOR)
    listing = connection.call("GET", route, query=query, retry_for=RETRY_FOR)
    if listing["error"]:
        connection.notify(f"Warning: the latest save failed: {listing['error']}.")
    if not listing["saved_at"]:
        raise ClientError(f"Job {job_id} has no saved output. A job saves what it writes in $SKYWEB_OUTPUT.")
    while True:
        try:
            with connection.open("GET", f"{route}.tar", query=query) as response:
                _extract(response, folder)
            return listing
        except ClientError as error:
            retries.pause_or_raise(error)


def _extract(response: http.client.HTTPResponse, folder: Path) -> None:
    try:
        archive.extract(response, folder, folder)
    except (ConnectionError, TimeoutError):
        raise Unreachable("The download was cut off.") from None
    except (OSError, archive.ArchiveError) as error:
        raise ClientError(f"Cannot put the output in {folder}: {getattr(error, 'strerror', error)}") from None
