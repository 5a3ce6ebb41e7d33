import pytest
from django.test import Client


@pytest.fixture
def signed_in(world):
    """`signed_in(caller)` returns a Django test client that is signed in as `caller`, or as the admin."""

    def client_of(caller=None):
        client = Client()
        client.force_login((caller or world.admin).user)
        return client

    return client_of
