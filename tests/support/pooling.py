"""Helpers that apply a pool on a real deployment, and wait for its workers and jobs."""

import json

from tests.support.harness import eventually


def apply(server, name, workers=1, *, pool=None, **task):
    return server.api("PUT", f"/pools/{name}", {"yaml": json.dumps({"pool": pool or {"workers": workers}, **task})})


def workers(server, name, status=None):
    return [one for one in server.api("GET", f"/pools/{name}")["workers"] if status in (None, one["status"])]


def settled(server, name, size, version=1):
    """Waits until the pool has exactly `size` workers, all ready on that version, and returns them."""

    def reached():
        found = workers(server, name)
        return [(one["status"], one["version"]) for one in found] == [("READY", version)] * size and [found]

    return eventually(reached, 90, 0.1)[0]


def all_succeed(server, job_ids):
    def ended():
        reply = server.api("POST", "/jobs/wait", {"job_ids": job_ids, "timeout": 30})
        return reply["done"] and reply["status_counts"]

    assert eventually(ended, 180) == {"SUCCEEDED": len(job_ids)}


def held_until(file):
    return f"until [ -e {file} ]; do sleep 0.05; done"
