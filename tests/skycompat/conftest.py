"""The fixture that makes the `sky` client's calls inside the test process."""

import asyncio
from types import SimpleNamespace

import pytest
from asgiref.sync import sync_to_async


@pytest.fixture
def wire(world, settings, tmp_path, monkeypatch):
    """The client's calls, made in this process as the admin. Streams run on the test's thread, in its transaction."""
    from jobs.logs import follow as follow_logs
    from skyweb.skycompat import logs, outcomes, streams
    from skyweb.skycompat.calls import requests
    from tests.skycompat.wire import Wire

    async def on_the_tests_thread(threads, function, *arguments):
        return await sync_to_async(function)(*arguments)

    made = Wire(world)
    settings.UPLOAD_DIR = tmp_path / "uploads"
    settings.UPLOAD_DIR.mkdir()
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    ticks = iter(range(10**9))
    for module in (follow_logs, requests, logs):
        monkeypatch.setattr(module, "on_thread", on_the_tests_thread)
        monkeypatch.setattr(
            module, "commits", lambda: SimpleNamespace(count=next(ticks), after=lambda *_: asyncio.sleep(0))
        )
    monkeypatch.setattr(outcomes, "on_thread", on_the_tests_thread)
    monkeypatch.setattr(streams, "stream_threads", SimpleNamespace(submit=lambda _, job: made.later.append(job)))
    return made
