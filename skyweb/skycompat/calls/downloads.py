"""`--sync-down` by zip: one call names a folder, and a second fetches it. The folder is only a request's label."""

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
from skyweb.skycompat.streams import Place
from users.access import caller_of

HOME = "skyweb-home"  # The client swaps it for `~` in the entries' names.


class Download(BaseModel):
    folder_paths: Annotated[list[Text], Field(min_length=1, max_length=1)]


def folder_of(kind: str, name: object, client_id: str = "") -> str:
    """The client maps what is below its own id to ~/sky_logs."""
    own = client_id if re.fullmatch("[A-Za-z0-9-]{1,64}", client_id) else "unknown"
    return f"~/.sky/api_server/clients/{own}/sky_logs/{kind}/{name}"


def offer(folder: str, files: dict[str, logs.Source], value: object) -> outcomes.Outcome:
    return outcomes.Outcome(
        value, details={"folder": folder, "files": {name: asdict(one) for name, one in files.items()}}
    )


def download(request: HttpRequest, body: Download) -> HttpResponseBase:
    caller = caller_of(request)
    row = outcomes.own_requests(caller).filter(details__folder=body.folder_paths[0]).order_by("-created_at").first()
    if row is None:
        raise NotFound("You have asked for no such logs. Run the command again.")
    place, recheck = Place(caller), outcomes.recheck(request, row)
    files = {
        f"{HOME}{row.details['folder'][1:]}/{name}": logs.lines(
            logs.Source(**source), caller, recheck, follow=False, console=False
        )
        for name, source in row.details["files"].items()
    }
    response = place.stream(_zipped(files), "application/zip")
    response["X-Home-Path"] = f"/{HOME}"
    return response


class _Outbox(io.BytesIO):
    def tell(self) -> int:
        raise OSError  # So `zipfile` keeps count itself, and writes only forwards.

    def take(self) -> bytes:
        data = self.getvalue()
        self.truncate(self.seek(0))
        return data


async def _zipped(files: dict[str, AsyncIterator[bytes]]) -> AsyncIterator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as zipped:
        for name, lines in files.items():
            with zipped.open(name, "w", force_zip64=True) as entry:
                async for block in lines:
                    entry.write(block)
                    yield outbox.take()
    yield outbox.take()
