"""A worker, and an admin who calls the REST API."""

import pytest

from tests.support.outputs import client_of


@pytest.fixture
def user(world):
    return client_of(world.admin)


@pytest.fixture
def agent(world):
    return world.join("a")
