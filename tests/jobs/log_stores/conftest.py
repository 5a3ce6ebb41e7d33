import os
from datetime import timedelta
from types import SimpleNamespace

import pytest

from jobs.log_stores import forwarder
from jobs.log_stores import registry as log_stores
from jobs.logs import files as log_files


class Rig:
    """A forwarder on the world's clock, and a worker whose jobs print what the test says."""

    def __init__(self, world, settings, monkeypatch):
        self.world, self.settings, self.monkeypatch = world, settings, monkeypatch
        self.agent = world.join("w", cpus=64)
        monkeypatch.setattr(forwarder, "timezone", SimpleNamespace(now=lambda: world.now))
        monkeypatch.setattr(forwarder, "PAUSE_FACTOR", 0)

    def start(self, name, make=None, **options):
        self.settings.LOG_STORES = [name]
        for option, value in options.items():
            self.monkeypatch.setenv(f"SKYWEB_LOGS_{name}_{option}".upper(), str(value))
        self.forwarder = forwarder.Forwarder(name, make or log_stores.configured()[name])

    def run(self, output, name="train", end=True, age=0):
        job_id = self.world.submit(f"name: {name}\nrun: work\nresources: {{cpus: 1}}")
        self.print(output)
        path = log_files.path_of(self.agent.running[-1].id)
        os.utime(path, (path.stat().st_mtime - age,) * 2)
        if end:
            self.agent.end(job_id)
        return job_id

    def print(self, output):
        key = self.agent.running[-1].id
        log_files.write(key, log_files.size_of(key), output)

    def forward(self, after=0):
        self.world.now += timedelta(seconds=after)
        assert any(not self.forwarder.forward() for _ in range(100)), "It never comes to rest."
        return log_stores.statuses(self.world.admin)[0]


@pytest.fixture
def rig(world, settings, monkeypatch):
    return Rig(world, settings, monkeypatch)
