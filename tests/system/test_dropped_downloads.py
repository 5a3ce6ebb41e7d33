"""The server keeps no file, open or on disk, for a download that the client abandons."""

import http.client
import os
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.harness import eventually
from tests.support.live_files import files_under, matching

pytestmark = pytest.mark.slow
WRITES = "run: head -c 60000000 /dev/urandom > $SKYWEB_OUTPUT/model"


@pytest.fixture
def saved(deployment):
    deployment.apart().agent("box")
    return deployment.until(deployment.launch(WRITES), "SUCCEEDED")["job_id"]


def begin_download(deployment, route, size=1000):
    link = http.client.HTTPConnection(deployment.host, deployment.port, timeout=60)
    link.request("GET", f"/api/v1{route}", headers={"Authorization": f"Bearer {deployment.token}"})
    if size:
        assert len(link.getresponse().read(size)) == size
    return link


def held_files(deployment):
    """Returns the files in the outputs folder, and any there that the web process has open, even if deleted."""
    folder, opened = deployment.home / "outputs", []
    for descriptor in matching(f"/proc/{deployment.processes['web'].pid}/fd", "*"):
        with suppress(OSError):
            opened.append(Path(os.readlink(descriptor)))  # noqa: PTH115
    return files_under(folder) + [path for path in opened if path.is_relative_to(folder)]


def test_dropped_downloads_leave_nothing_of_a_deleted_output(deployment, saved):
    for route in ("outputs.tar", "outputs/file?path=model"):
        for size in (0, 1000, 1000, 5_000_000):
            begin_download(deployment, f"/jobs/{saved}/{route}", size).close()
    assert deployment.api("DELETE", f"/jobs/{saved}/outputs")["freed"] > 60_000_000
    eventually(lambda: not held_files(deployment), within=20)


def test_a_download_whose_server_was_killed_leaves_nothing(deployment, saved):
    link = begin_download(deployment, f"/jobs/{saved}/outputs.tar")
    deployment.restart("web")
    link.close()
    eventually(deployment.answers)
    assert deployment.api("DELETE", f"/jobs/{saved}/outputs")["freed"] > 60_000_000
    assert held_files(deployment) == []
