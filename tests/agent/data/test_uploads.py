"""The worker's cache of uploads."""

import asyncio
import http.server
import os
import threading
import time

import pytest

from skyweb import protocol
from skyweb.agent.data import uploads
from skyweb.agent.system import server
from skyweb.protocol import Cause, Phase, Want


def route(mount):
    return protocol.UPLOAD_ROUTE.format(digest=mount.digest)


def requests_for(worker, mount):
    return [request for request in worker.requests if request.path == route(mount)]


def test_jobs_with_the_same_upload_fetch_it_once_and_get_a_copy_each(worker):
    mount = worker.upload({"data": "once"})
    jobs = [worker.submit("cat data; echo changed >data", mounts=[mount]) for _ in range(4)]
    assert [worker.reaches(job, Phase.ENDED) and worker.log(job) for job in jobs] == ["once"] * 4
    assert worker.run("cat data", mounts=[mount])[1] == "once"
    (request,) = requests_for(worker, mount)
    assert request.headers["Authorization"] == f"Bearer {worker.hellos[0].token}"


def test_an_outage_delays_a_job_without_failing_it_or_its_cancel(worker):
    mount = worker.upload({"data": "late"})
    data, worker.files[route(mount)] = worker.files[route(mount)], 503
    cancelled, patient = (worker.submit("cat data", mounts=[mount]) for _ in range(2))
    worker.wait_for(lambda: len(requests_for(worker, mount)) > 1)
    worker.update_want(cancelled, want=Want.STOP)
    assert worker.reaches(cancelled, Phase.ENDED).cause == Cause.STOPPED
    worker.files[route(mount)] = data
    assert (worker.reaches(patient, Phase.ENDED).exit_code, worker.log(patient)) == (0, "late")


@pytest.mark.parametrize(("served", "detail"), [(404, "HTTP 404"), (b"not an archive", "damaged")])
def test_a_missing_or_damaged_upload_fails_the_job_before_it_starts(worker, served, detail):
    mount = worker.upload({"data": detail})
    worker.files[route(mount)] = served
    seen, log = worker.run("echo started", mounts=[mount])
    assert (seen.cause, log) == (Cause.BAD_FILES, "")
    assert detail in seen.detail


def test_files_cannot_be_placed_outside_the_home(worker):
    seen, _ = worker.run("true", mounts=[worker.upload({"data": ""}, "~/../outside")])
    assert seen.cause == Cause.BAD_FILES
    assert "outside" in seen.detail


def test_the_cache_drops_the_oldest_files_that_no_job_holds(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BYTES", 25)
    for age, name in enumerate(["newest", "newer", "old", "held"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (0, time.time() - age))
    cache, digest = uploads.Uploads(tmp_path, server.Server(worker.url, "")), worker.upload({"new": ""}).digest
    cache.hold(["held", digest])
    asyncio.run(cache.fetch(digest))
    assert {path.name for path in tmp_path.iterdir()} == {"newest", "newer", "held", digest}


def test_a_download_that_is_cut_off_asks_only_for_the_rest(worker, tmp_path):
    mount, offsets = worker.upload({"data": "resumed"}), []

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            offsets.append(int(self.path.partition("?offset=")[2] or 0))
            rest = worker.files[route(mount)][offsets[-1] :]
            self.send_response(200)
            self.send_header("Content-Length", len(rest))
            self.end_headers()
            self.wfile.write(rest if offsets[-1] else rest[:30])

    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        cache = uploads.Uploads(tmp_path, server.Server(f"http://127.0.0.1:{web.server_port}", ""))
        cache.hold([mount.digest])
        asyncio.run(cache.fetch(mount.digest))
        web.shutdown()
    assert (offsets, (tmp_path / mount.digest).read_bytes()) == ([0, 30], worker.files[route(mount)])
