from datetime import timedelta

import pytest

from jobs.retention import prune as retention_prune
from tests.support.stored import use_own_home

DAY = 86_400


@pytest.fixture
def agent(world, settings, tmp_path, client):
    use_own_home(settings, tmp_path)
    client.force_login(world.admin.user)
    return world.join("a")


@pytest.fixture
def prune(world, settings):
    """Runs a round of retention, by default two days from now. Returns the keys of the removed items."""

    def run(later=2 * DAY, **limits):
        settings.KEEP = limits or settings.KEEP
        return [
            item.key for _, items in retention_prune.one_round(world.now + timedelta(seconds=later)) for item in items
        ]

    return run
