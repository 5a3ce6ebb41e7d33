"""Checks the client against the examples, names and types in docs/reference/python.md."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import UnionType
from typing import Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import skyweb.client
from jobs.listing.filters import Filters
from skyweb.client import ApiError, Client, ClientError, JobFilters, TaskFile
from tests.support.harness import eventually

MANUAL = (Path(__file__).parents[2] / "docs/reference/python.md").read_text()


@pytest.mark.slow
def test_the_examples_run(server, tmp_path):
    script = "".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    ran = subprocess.run([sys.executable, "-c", script], env=server.env, cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "training at 0.1\n404 There is no job 999999999.\n", ran.stderr
    assert ran.returncode == 0, ran.stderr
    eventually(lambda: "warm" not in [pool["name"] for pool in server.api("GET", "/pools")["pools"]])


def test_every_call_is_in_the_manual_and_every_name_can_be_imported():
    assert [name for name in dir(Client) if not name.startswith("_") and f"`{name}(" not in MANUAL] == []
    assert all(getattr(skyweb.client, name) for name in skyweb.client.__all__)
    assert set(Filters.model_fields) <= set(JobFilters.__annotations__)


def fits(value, kind):
    """A reply may have more keys than its type."""
    if is_typeddict(kind):
        return all(fits(value[key], one) for key, one in get_type_hints(kind).items())
    if isinstance(kind, UnionType) or get_origin(kind) is Union:
        return value is None or fits(value, get_args(kind)[0])
    if get_origin(kind) in (list, dict):
        return all(fits(one, get_args(kind)[-1]) for one in (value.values() if get_origin(kind) is dict else value))
    assert isinstance(value, (int, float) if kind is float else kind), (value, kind)
    return True


def test_replies_have_the_types_that_the_calls_declare(server, tmp_path, monkeypatch):
    client = Client(server.url, server.token)

    def checked(call, *arguments):
        reply = call(*arguments)
        assert fits(reply, get_type_hints(call, localns={"Overrides": object})["return"])
        return reply

    [job_id] = checked(client.launch, TaskFile.for_command("echo kept > $SKYWEB_OUTPUT/file"))["job_ids"]
    for call in (client.wait, client.job, client.events, client.cancel):
        checked(call, job_id)
    assert checked(client.download, job_id, tmp_path)["files"]
    assert checked(client.outputs, job_id)["files"] and checked(client.snapshots, job_id)
    checked(client.jobs)
    blocker = client.launch(TaskFile("run: sleep 600"))["job_ids"]
    waiting = client.launch(TaskFile("run: echo late"), after=str(blocker[0]))["job_ids"]
    assert client.job(waiting[0])["after"] == blocker
    assert checked(client.hold, waiting)["job_ids"] == client.set_priority(waiting, priority=7)["job_ids"] == waiting
    assert client.job(waiting[0]).items() >= {"held": True, "priority": 7}.items()
    assert checked(client.release, *waiting) and not client.job(waiting[0])["held"]
    client.cancel(blocker)
    assert client.wait(blocker, waiting)["status_counts"] == {"CANCELLED": 2}
    checked(client.pools)
    checked(client.create_join_token, "default")
    checked(client.pool_events, "default")
    monkeypatch.setattr("skyweb.client.base.PAGE_SIZE", 1)
    assert len(client.events(job_id)) == len(server.events(job_id)) > 1


def test_a_misspelt_filter_or_a_name_that_is_another_route_is_refused(server):
    client = Client(server.url, server.token)
    with pytest.raises(TypeError, match="'stauts' is not a filter"):
        client.jobs(stauts="FAILED")
    for name in ("default/workers/local", ".."):
        with pytest.raises(ClientError, match="is not the name of a pool"):
            client.down_pool(name)


def test_a_filter_that_is_unset_or_misspelt_is_not_left_out_of_an_action(server):
    client = Client(server.url, server.token)
    for call in (client.cancel, client.hold):
        for unset in ({"name": None}, {"pool": ""}, {"user": None}, {"status": []}):
            with pytest.raises(ClientError, match="Give it a value, or leave it out"):
                call(label="no-such-label", **unset)
        with pytest.raises(TypeError, match="'lable' is not a filter"):
            call(name="no-such-job", lable="a")


def test_an_empty_list_cancels_nothing_and_the_error_can_leave_a_process(server):
    with pytest.raises(ApiError, match="exactly one") as caught:
        Client(server.url, server.token).cancel([], name="no-such-job")
    assert vars(pickle.loads(pickle.dumps(caught.value))) == vars(caught.value)
