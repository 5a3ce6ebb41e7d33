"""Sends the HTTP requests that the `sky` client would send, without the client."""

import hashlib
import io
import json
import zipfile

from asgiref.sync import async_to_sync, sync_to_async
from django.test import Client

from users.tokens.issue import issue_token


class Failed(Exception):
    """Stands for the exception that the client would raise."""


class Wire:
    def __init__(self, world):
        self.client, self.later = Client(), []
        self.token = issue_token(world.admin.user, "wire")

    def send(self, route, body=None, token=None, headers=None, data=None):
        method, path = route.split()
        headers = {"Authorization": f"Bearer {token or self.token}"} | (headers or {})
        if method == "GET":
            return self.client.get(f"/sky/{path}", body, headers=headers)
        kind = "application/json" if data is None else "application/octet-stream"
        return self.client.post(f"/sky/{path}", json.dumps(body or {}) if data is None else data, kind, headers=headers)

    def read(self, reply, between=()):
        """Returns the whole body. For a stream, calls the next function of `between` after each block."""
        if not reply.streaming:
            return reply.content

        async def collect():
            blocks, steps = [], iter(between)
            async for block in reply.streaming_content:
                blocks.append(block)
                await sync_to_async(next(steps, lambda: None))()
            return b"".join(blocks)

        body = async_to_sync(collect)()
        while self.later:
            self.later.pop()()
        return body

    def start(self, route, body=None, **options):
        reply = self.send(route, body, **options)
        assert reply.status_code == 200, reply.content
        self.read(reply)
        return reply["X-Skypilot-Request-ID"]

    def get(self, request_id, between=(), **options):
        found = json.loads(self.read(self.send("GET api/get", {"request_id": request_id}, **options), between))
        if found.get("status") != "SUCCEEDED":
            error = json.loads(found.get("error", "null"))
            raise Failed(f"{error['type']}: {error['message']}" if error else found.get("status") or found["detail"])
        return json.loads(found["return_value"])

    def call(self, route, body=None, **options):
        return self.get(self.start(route, body, **options), **options)

    def upload(self, files, **options):
        blob_id, data = zip_of(files)
        reply = self.send(f"POST upload_v2?upload_id={blob_id}&chunk_index=0&total_chunks=1", data=data, **options)
        assert reply.json() == {"status": "completed"}
        return blob_id


def zip_of(files, compression=zipfile.ZIP_DEFLATED):
    """Returns the blob id and bytes of a zip. In `files`, a string is a file, None a folder, and a tuple a symlink."""
    packed, name = io.BytesIO(), hashlib.sha256()
    with zipfile.ZipFile(packed, "w") as zipped:
        for path, content in sorted(files.items()):
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (0o120755 if isinstance(content, tuple) else 0o644) << 16
            data = "".join(content or "").encode()
            zipped.writestr(entry, data, compression)
            name.update(path.encode() + hashlib.sha256(data).digest())
    return name.hexdigest(), packed.getvalue()
