"""Serves logs as a zip file, for the `sky` client's `--sync-down`.

The client's first call gets a folder name, and its second call downloads that folder. The folder does not exist on
disk: its name only identifies one of the caller's `Request` rows, so a client cannot use it to read the server's files.
"""

import io
import re
import zipfile
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated

from django.http import HttpRequest, HttpResponseBase
from pydantic import BaseModel, Field

from skyweb.base.errors import NotFound
from skyweb.base.web.fields import Text
from skyweb.skycompat import logs, outcomes
from skyweb.skycompat.streams import StreamSlot
from users.access import caller_of

HOME = "skyweb-home"  # Starts each entry name in a log zip. The `sky` client replaces it with `~` when it unpacks.


class DownloadBody(BaseModel):
    folder_paths: Annotated[list[Text], Field(min_length=1, max_length=1)]


def folder_name(kind: str, name: object, client_id: str = "") -> str:
    """Returns a made-up server path for a log download, which the `sky` client maps to ~/sky_logs on its machine."""
    safe_id = client_id if re.fullmatch("[A-Za-z0-9-]{1,64}", client_id) else "unknown"
    return f"~/.sky/api_server/clients/{safe_id}/sky_logs/{kind}/{name}"


def prepare(folder: str, files: dict[str, logs.Source], value: object) -> outcomes.Outcome:
    """Returns an outcome that records which logs `download` will put in the zip for `folder`."""
    return outcomes.Outcome(
        value, details={"folder": folder, "files": {name: asdict(source) for name, source in files.items()}}
    )


def download(request: HttpRequest, body: DownloadBody) -> HttpResponseBase:
    caller = caller_of(request)
    row = outcomes.own_requests(caller).filter(details__folder=body.folder_paths[0]).order_by("-created_at").first()
    if row is None:
        raise NotFound("There is no pending download of these logs. Run the command again.")
    slot, recheck = StreamSlot(caller), outcomes.recheck(request, row)
    files = {
        f"{HOME}{row.details['folder'][1:]}/{name}": logs.lines(
            logs.Source(**source), caller, recheck, follow=False, console=False
        )
        for name, source in row.details["files"].items()
    }
    response = slot.stream(_zipped(files), "application/zip")
    response["X-Home-Path"] = f"/{HOME}"
    return response


class _ZipBuffer(io.BytesIO):
    """Collects what `zipfile` writes, so that the zip can be streamed in pieces."""

    def tell(self) -> int:
        raise OSError  # Makes `zipfile` treat the buffer as unseekable, and never rewrite bytes already sent.

    def take(self) -> bytes:
        data = self.getvalue()
        self.truncate(self.seek(0))
        return data


async def _zipped(files: dict[str, AsyncIterator[bytes]]) -> AsyncIterator[bytes]:
    buffer = _ZipBuffer()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, lines in files.items():
            with zipped.open(name, "w", force_zip64=True) as entry:
                async for block in lines:
                    entry.write(block)
                    yield buffer.take()
    yield buffer.take()
