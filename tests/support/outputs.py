"""Saves and reads outputs as an agent and a user would, without a folder on disk."""

import io
import json
import os
import stat
import tarfile
import time

from asgiref.sync import async_to_sync
from django.conf import settings
from django.test import Client

from jobs.models import Allocation, Job
from jobs.outputs import saving, selection
from jobs.storage.chunks import Scope
from skyweb.protocol import OUTPUT_ROUTE, SnapshotKind
from skyweb.snapshots import manifest
from skyweb.snapshots.builder import Builder, Index
from skyweb.snapshots.transfer import Remote
from skyweb.snapshots.tree import File
from users.tokens.issue import issue_token

PIPELINE = "name: p\n---\nname: first\nrun: a\n---\nname: second\nrun: b"
GROUP = PIPELINE.replace("name: p", "name: p\nexecution: parallel")


class Node:
    """Makes the requests of an agent for one of its allocations."""

    def __init__(self, agent, index=-1):
        self.assignment = agent.running[index]
        self.client = Client(headers={"Authorization": f"Bearer {agent.hello.token}"})
        self.route = OUTPUT_ROUTE.format(allocation=self.assignment.id)

    def request(self, method, route="", body=b""):
        return self.client.generic(method, self.route + route, body, "application/octet-stream")

    def send(self, files, growing=()):
        """Sends a snapshot's chunks, and returns its digest."""
        with Remote(self._chunk_request).sending() as add:
            return build(files, add, growing)

    def publish(self, digest, kind="settled", **more):
        return self.request("POST", "", json.dumps({"digest": digest, "kind": kind, **more}))

    def save(self, files, kind="settled", growing=(), **more):
        return self.publish(self.send(files, growing), kind, **more).status_code

    def status(self, **fields):
        return self.request("POST", "/status", json.dumps(fields)).json()

    def terms(self):
        return self.request("GET").json()

    def _chunk_request(self, method, route, body):
        reply = self.request(method, f"/{route}", body)
        assert reply.status_code < 300, reply.status_code
        return content_of(reply)


def content_of(reply):
    async def gather():
        return b"".join([chunk async for chunk in reply.streaming_content])

    return async_to_sync(gather)() if reply.streaming else reply.content


def untar(reply):
    with tarfile.open(fileobj=io.BytesIO(content_of(reply))) as tar:
        return {one.name: tar.extractfile(one).read().decode() for one in tar if one.isfile()}


def is_on_disk(text):
    return any(text.encode() in path.read_bytes() for path in settings.OUTPUT_DIR.glob("chunks/*/*"))


def bytes_on_disk():
    return sum(path.stat().st_size for path in settings.OUTPUT_DIR.glob("chunks/*/*"))


def age_files(seconds):
    """Makes the chunks and the records of transfers look as if that much time had passed."""
    for path in settings.OUTPUT_DIR.glob("*/*/*"):
        os.utime(path, (time.time(), path.stat().st_mtime - seconds))


def client_of(caller):
    return Client(headers={"Authorization": f"Bearer {issue_token(caller.user, 'own')}"})


def build(files, add, growing=()):
    """Passes the chunks of a snapshot to `add`, and returns its digest. `files` maps paths to text or bytes."""
    data = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    folders = {parent for name in data for parent in manifest.parents(name)}
    listed = [File(name, stat.S_IFDIR | 0o755, 0, 10**18, 0, 0) for name in folders]
    listed += [File(name, stat.S_IFREG | 0o644, len(data[name]), 10**18, 0, 0, is_log=name in growing) for name in data]
    builder = Builder(listed, Index(), is_stable=lambda file: False, with_sha256=True)
    return builder.build(lambda file, offset, length: data[file.name][offset : offset + length], add)


def save(job_id, files, kind=SnapshotKind.SETTLED, stage=None, growing=()):
    """Saves a snapshot for the job's latest allocation, or for that of one stage. Returns the Snapshot."""
    nodes = Allocation.objects.filter(job=job_id, purpose=Allocation.Purpose.NODE)
    node = (nodes if stage is None else nodes.filter(task__stage=stage)).latest("id")
    digest = build(files, Scope.of_outputs(node.job.lineage).store.add, growing)
    saving.publish(node, digest, SnapshotKind(kind))
    return node.task.snapshots.latest("id")


def contents(lineage, digest):
    """Returns a snapshot's files, as text by path."""
    store = Scope.of_outputs(lineage).store
    return {
        entry.name: b"".join(store.read(chunk)[entry.offset :][:length] for chunk, _, length in entry.pieces()).decode()
        for entry in manifest.read(store, digest)
        if stat.S_ISREG(entry.mode)
    }


def saved(job_id, task=None):
    """Returns the files that a download of the job would get."""
    found = selection.shown(job := Job.objects.get(id=job_id), task)
    return {
        one.prefix + name: text for one in found for name, text in contents(job.lineage, one.snapshot.digest).items()
    }


def start(job_id, stage=0):
    """Returns the files that an attempt of the job's task would start from."""
    snapshot = selection.start_of(Job.objects.get(id=job_id).tasks.get(stage=stage))
    return contents(snapshot.lineage, snapshot.start_digest) if snapshot else {}
