"""Fixtures that run the fake AWS and a real server in a network namespace with no route out."""

import ctypes
import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest
from django.db import connection

from pools.infra.actions import save_infra
from pools.providers.registry import provider_for
from tests.pools.providers.ec2.fake_aws import REGIONS, FakeAws
from tests.support.harness import Deployment
from tests.support.ports import unanswered

NEW_NETWORK = 0x40000000
SERVER_ADDRESS = "10.213.0.1"
libc = ctypes.CDLL(None, use_errno=True)


@pytest.fixture(scope="module")
def no_route_out(django_db_setup, django_db_blocker):
    """Moves this thread and its children to a network namespace that has only loopback.

    The database connection is opened first, because a socket stays in the namespace that it was created in.
    """
    missing = [name for name in ("bwrap", "ip", "curl") if not shutil.which(name)]
    missing += ["moto"] * (not find_spec("moto")) + ["root"] * (os.geteuid() != 0)
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    with django_db_blocker.unblock():
        connection.ensure_connection()
    outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())
    try:
        subprocess.run(f"ip link set lo up && ip address add {SERVER_ADDRESS}/32 dev lo", shell=True, check=True)
        assert not subprocess.check_output(["ip", "route"])
        with pytest.MonkeyPatch.context() as patch:
            for name in os.environ:
                if name.startswith("AWS_") or name.lower().endswith("_proxy") or name == "SKYWEB_TEST_POSTGRES":
                    patch.delenv(name)
            for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
                patch.setenv(name, os.devnull)
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            yield
    finally:
        assert libc.setns(outside, NEW_NETWORK) == 0
        os.close(outside)


@pytest.fixture(scope="module")
def cloud(no_route_out, tmp_path_factory):
    made = FakeAws(tmp_path_factory.mktemp("instances"))
    yield made
    made.close()


@pytest.fixture
def aws(cloud):
    yield cloud
    cloud.reset()


@pytest.fixture
def dead_url(no_route_out):
    with unanswered(SERVER_ADDRESS) as port:
        yield f"http://{SERVER_ADDRESS}:{port}"


@pytest.fixture(scope="module")
def server(no_route_out):
    with Deployment(SERVER_ADDRESS, WORKER_LOST_AFTER=16) as made:
        yield made.up("--no-worker")


@pytest.fixture(scope="module")
def options(cloud, server):
    keys = {"access_key_id": "test", "secret_access_key": "test", "endpoint_url": cloud.url, "metadata_url": cloud.url}
    return {"regions": REGIONS, "server_url": server.url, "allow_http": True, **keys}


@pytest.fixture
def provider(world, aws, options, settings, server):
    settings.HOME = server.home  # Share the server's price cache, so that prices are fetched only once.
    made = provider_for(str(save_infra(world.admin, "aws", "main", options)))
    made.take_stock()
    return made
