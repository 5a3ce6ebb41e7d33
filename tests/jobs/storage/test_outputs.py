"""The agent's saving and restoring against the real routes, in one process."""

import hashlib
import io
import json
import os
import stat
import tarfile
import urllib.error
from pathlib import Path
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.test import Client

from jobs.storage import outputs
from skyweb.agent.data import outputs as agent_outputs
from skyweb.agent.data.outputs import _Output
from skyweb.protocol import OUTPUT_PIECE, Cause
from users.tokens.issue import issue_token

PIPELINE = "name: p\n---\nname: first\nrun: a\n---\nname: second\nrun: b"


class Crash(BaseException):
    pass


def crash_before_commit(method):
    if method == "POST":
        raise Crash


def content_of(reply):
    async def gather():
        return b"".join([chunk async for chunk in reply.streaming_content])

    return async_to_sync(gather)() if reply.streaming else reply.content


class Wire:
    """Stands in for the network. `before` is called with each request's method."""

    def __init__(self, token):
        self.client, self.requests, self.before = Client(headers={"Authorization": f"Bearer {token}"}), [], id

    def open(self, route, method="GET", body=None, timeout=None):
        self.before(method)
        self.requests.append((method, len(body or b"")))
        reply = self.client.generic(method, route, body or b"", "application/octet-stream")
        if reply.status_code >= 400:
            raise urllib.error.HTTPError(route, reply.status_code, "", {}, io.BytesIO(reply.content))
        return io.BytesIO(content_of(reply))

    @property
    def bytes_put(self):
        return sum(size for method, size in self.requests if method == "PUT")


@pytest.fixture
def start(world, tmp_path, monkeypatch):
    """Starts an agent's newest allocation. Returns its output saver, its output folder and its `Wire`."""
    monkeypatch.setattr(agent_outputs, "CLOCK_TICK", -1)

    def take_up(agent, index=-1):
        assignment, wire = agent.running[index], Wire(agent.hello.token)
        site = SimpleNamespace(jobs=str(tmp_path / "jobs"), user=SimpleNamespace(separate=False))
        folder = tmp_path / f"jobs/{assignment.id}/output"
        output, fresh = _Output(site, wire, assignment.id), not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if assignment.restore_output and fresh:
            output.restore()
        return output, folder, wire

    return take_up


@pytest.fixture
def user(world):
    return Client(headers={"Authorization": f"Bearer {issue_token(world.admin.user, 'own')}"})


@pytest.fixture
def saved(user):
    def download(job, **query):
        reply = user.get(f"/api/v1/jobs/{job}/outputs.tar", query)
        with tarfile.open(fileobj=io.BytesIO(content_of(reply))) as tar:
            return {one.name: tar.extractfile(one).read().decode() for one in tar if one.isfile()}

    return download


def write(folder, **files):
    for name, text in files.items():
        (path := folder / name.replace("__", "/")).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)


def on_disk(settings, job):
    return sorted(path.read_text() for path in (settings.OUTPUT_DIR / str(job)).rglob("*") if path.is_file())


def test_only_changes_travel_and_what_they_replace_is_removed(world, start, saved, settings):
    agent, job = world.join("a"), world.submit()
    output, folder, wire = start(agent)
    assert output.save() and wire.requests == []
    write(folder, big="x" * 100_000, step="1", old="gone soon")
    assert output.save()

    output, folder, wire = start(agent)  # The agent has been restarted.
    assert output.save() and wire.requests == []
    write(folder, step="two")
    (folder / "old").unlink()
    (folder / "big").rename(folder / "moved")
    assert output.save()
    assert wire.bytes_put == OUTPUT_PIECE.size + 3
    assert saved(job) == {"moved": "x" * 100_000, "step": "two"}
    assert on_disk(settings, job) == ["two", "x" * 100_000]


def test_an_interrupted_save_leaves_the_last_whole_one_and_is_taken_up(world, start, saved, monkeypatch):
    monkeypatch.setattr(agent_outputs, "PART_BYTES", 4)
    agent, job = world.join("a"), world.submit()
    output, folder, wire = start(agent)
    write(folder, weights="first weights", step="1")
    output.save()
    write(folder, weights="second weights", step="22")
    wire.before = crash_before_commit
    with pytest.raises(Crash):
        output.save()
    assert saved(job) == {"weights": "first weights", "step": "1"}
    output, folder, wire = start(agent)
    assert output.save() and wire.bytes_put == 0
    assert saved(job) == {"weights": "second weights", "step": "22"}


def test_a_save_starts_again_when_a_checkpoint_gives_way_to_the_next(world, start, saved):
    def rotate(method):
        if (folder / "step-1").exists():
            (folder / "step-1").unlink()
            write(folder, **{"step-2": "new"})

    agent, job = world.join("a"), world.submit()
    output, folder, wire = start(agent)
    write(folder, **{"step-1": "old"})
    wire.before = rotate
    assert output.save()
    assert saved(job) == {"step-2": "new"}


def test_a_file_that_is_being_written_waits_unless_it_only_grows(world, start, saved):
    agent, job = world.join("a"), world.submit()
    output, folder, _ = start(agent)
    write(folder, model="whole")
    output.save()
    with (folder / "model").open("w", buffering=1) as model, (folder / "log").open("w", buffering=1) as log:
        print("half", file=model)
        print("one", file=log)
        output.save()
        assert saved(job) == {"model": "whole"}
        model.seek(0)
        print("another half", file=model)
        print("two", file=log)
        output.save()
        assert saved(job) == {"model": "whole", "log": "one\n"}
    output.save()
    assert saved(job) == {"model": "another half\n", "log": "one\ntwo\n"}


def test_the_next_attempt_gets_it_back_and_the_stale_one_cannot_save(world, start, saved, settings, tmp_path):
    first, job = world.join("a"), world.submit()
    assert not first.running[0].restore_output
    stale, old, _ = start(first)
    odd = os.fsdecode(b"caf\xe9 \n<b>")
    write(old, run__step="5", **{odd: "odd"})
    (old / "run/step").chmod(0o755)
    os.utime(old / "run/step", (1000.5, 1000.5))
    os.utime(old / "run", (2000, 2000))
    (old / "empty").mkdir()
    write(tmp_path, private__key="not the job's")
    (old / "link").symlink_to(tmp_path / "private")
    os.mkfifo(old / "pipe")
    assert stale.save()

    second = world.join("b")
    first.cut_off()
    world.wait(settings.WORKER_LOST_AFTER + 20)
    output, new, wire = start(second)
    assert sorted(path.name for path in new.iterdir()) == sorted([odd, "empty", "link", "run"])
    assert (new / "link").readlink() == tmp_path / "private" and "not the job's" not in on_disk(settings, job)
    assert [(new / name).stat().st_mtime for name in ("run/step", "run")] == [1000.5, 2000]
    assert os.access(new / "run/step", os.X_OK)
    assert output.save() and [method for method, _ in wire.requests] == ["GET", "GET"]

    write(old, run__step="stale")
    assert stale.save_last() == ""
    assert saved(job) == {"run/step": "5", odd: "odd"}


def test_an_output_that_is_swapped_for_a_link_is_not_followed(world, start, user, tmp_path):
    agent, job = world.join("a"), world.submit()
    output, folder, wire = start(agent)
    write(tmp_path, private__key="not the job's")
    folder.rmdir()
    folder.symlink_to(tmp_path / "private")
    assert "is a link or a file" in output.save_last() and wire.bytes_put == 0
    assert user.get(f"/api/v1/jobs/{job}/outputs").json()["files"] == []


def test_a_stage_starts_from_the_one_before_but_an_array_shares_nothing(world, start, saved):
    agent, (job, other) = world.join("a"), world.submit(PIPELINE, num_jobs=2)
    output, folder, _ = start(agent, 0)
    write(folder, data="made", scratch="mess")
    output.save()
    agent.end(other)
    assert not agent.running[-1].restore_output
    agent.end(job)
    output, folder, _ = start(agent)
    assert (folder / "data").read_text() == "made"
    (folder / "scratch").unlink()
    write(folder, model="fit")
    output.save()
    assert saved(job) == {"data": "made", "model": "fit"}
    assert saved(job, task="first") == saved(job, task=0) == {"data": "made", "scratch": "mess"}


def test_a_gang_adds_up_to_one_output(world, start, saved):
    agents, job = [world.join("a"), world.join("b")], world.submit("num_nodes: 2\nrun: work")
    (one, one_folder, _), (two, two_folder, _) = map(start, agents)
    write(one_folder, ckpt__0="zero", clash="a file")
    write(two_folder, ckpt__1="one", clash__inner="in a folder")
    assert one.save() and two.save()
    assert saved(job) == {"ckpt/0": "zero", "ckpt/1": "one", "clash/inner": "in a folder"}
    (one_folder / "ckpt/0").unlink()
    write(one_folder, clash="a file again")
    assert one.save()
    assert saved(job) == {"ckpt/1": "one", "clash": "a file again"}


def test_a_groups_members_each_have_their_own(world, start, saved, user):
    agent, job = world.join("a"), world.submit(PIPELINE.replace("name: p", "name: p\nexecution: parallel"))
    for index in (0, 1):
        output, folder, _ = start(agent, index)
        write(folder, result=str(index))
        output.save()
    assert saved(job) == {"first/result": "0", "second/result": "1"}
    assert saved(job, task="second") == {"result": "1"}
    reply = user.get(f"/api/v1/jobs/{job}/outputs/file", {"path": "second/result"})
    assert content_of(reply) == b"1" and reply["Content-Disposition"] == 'attachment; filename="result"'


@pytest.mark.parametrize("excess", [{"big": "x" * 101}, {"b": "", "c": "", "d": ""}])
def test_a_save_over_a_limit_is_told_once_and_loses_nothing(world, start, saved, user, settings, monkeypatch, excess):
    settings.MAX_OUTPUT_BYTES = 100
    monkeypatch.setattr(outputs, "MAX_ENTRIES", 3)
    agent, job = world.join("a"), world.submit()
    output, folder, wire = start(agent)
    write(folder, a="small")
    output.save()
    write(folder, **excess)
    assert not output.save() and not output.save()
    assert sum("over the limit" in event for event in world.events(job)) == 1
    assert "over the limit" in user.get(f"/api/v1/jobs/{job}/outputs").json()["error"]
    failure = output.save_last()
    assert start(agent)[0].save_last() == failure  # Also after a restart of the agent.
    assert {path.name for path in Path(failure.rpartition("It is in ")[2]).iterdir()} == {"a", *excess}
    agent.end(cause=Cause.UNSAVED, detail=failure)
    assert world.status(job) == "FAILED" and "could not be saved" in world.job(job)["failure_reason"]
    assert saved(job) == {"a": "small"} and wire.bytes_put < 100


def test_a_download_is_whole_although_a_save_comes_meanwhile(world, start, user, settings):
    agent, job = world.join("a"), world.submit()
    output, folder, _ = start(agent)
    write(folder, step="before")
    output.save()
    reply = user.get(f"/api/v1/jobs/{job}/outputs.tar")
    write(folder, step="after")
    output.save()
    assert b"before" in content_of(reply)
    assert on_disk(settings, job) == ["after"]


def test_a_worker_reaches_only_its_own_allocations_and_sends_only_sound_entries(world, user):
    agent, job, stranger = world.join("a"), world.submit(), world.join("b")
    route, own = f"/api/v1/agent/outputs/{agent.running[0].id}", Wire(agent.hello.token).client
    for method, path in [("GET", ""), ("PUT", ""), ("POST", ""), ("GET", "/terms"), ("POST", "/failure")]:
        assert Wire(stranger.hello.token).client.generic(method, route + path).status_code == 404

    def commit(name, mode=stat.S_IFLNK, content="target"):
        body = json.dumps({"changed": {name: [mode, 0, 0, content]}, "removed": []})
        return own.generic("POST", route, body).status_code

    names = ["../up", "/root", "a//b", "a/./b", "", "nul\0", "x" * 256, "\ud800", "a/" * 101 + "b"]
    assert {commit(name) for name in names} == {400}
    assert commit("file", stat.S_IFREG, "../../signing.key") == 400
    digest = hashlib.sha256(b"promised").digest()
    assert own.generic("PUT", route, OUTPUT_PIECE.pack(digest, 5, 0, 5) + b"other").status_code == 409
    assert commit("file", stat.S_IFREG, digest.hex()) == 409
    assert user.get(f"/api/v1/jobs/{job}/outputs.tar").status_code == 404
    agent.end()
    assert commit("late") == 410


def test_the_jobs_page_lists_files_as_text(world, start, client):
    agent, job = world.join("a"), world.submit()
    output, folder, _ = start(agent)
    write(folder, **{"<img src=x>&.txt": "hello", os.fsdecode(b"\xff"): ""})
    output.save()
    client.force_login(world.admin.user)
    page = client.get(f"/jobs/{job}/").text
    assert 'file?path=%3Cimg%20src%3Dx%3E%26.txt">&lt;img src=x&gt;&amp;.txt</a>' in page and r"\xff" in page


def test_what_a_lost_worker_had_half_sent_goes_when_any_job_saves(world, start, settings):
    def half_send(agent):
        output, folder, wire = start(agent)
        write(folder, half="sent")
        wire.before = crash_before_commit
        with pytest.raises(Crash):
            output.save()

    lost, job = world.join("a", cpus=1), world.submit()
    alive, _ = world.join("b", cpus=1), world.submit()
    half_send(lost), half_send(alive)
    assert on_disk(settings, "incoming") == ["sent", "sent"]
    lost.cut_off()
    world.wait(settings.WORKER_LOST_AFTER + 20)
    output, _, wire = start(alive)
    assert output.save() and wire.bytes_put == 0
    assert on_disk(settings, "incoming") == on_disk(settings, job) == []


def test_an_ended_jobs_output_can_be_deleted(world, start, user, settings):
    agent, job = world.join("a"), world.submit()
    output, folder, _ = start(agent)
    write(folder, model="12345")
    output.save()
    route = f"/api/v1/jobs/{job}/outputs"
    assert user.delete(route).status_code == 409
    agent.end()
    assert [user.delete(route).json() for _ in range(2)] == [{"freed": 5}, {"freed": 0}]
    assert user.get(route).json()["files"] == on_disk(settings, job) == []
    assert sum("deleted its output" in event for event in world.events(job)) == 1


def test_a_save_whose_answer_was_lost_is_undone_by_the_next_agent(world, start, saved, monkeypatch):
    agent, job = world.join("a"), world.submit()
    output, folder, wire = start(agent)
    write(folder, kept__inside="1")
    assert output.save()
    write(folder, early="2")
    (folder / "kept").rename(folder.parent / "aside")
    deliver = wire.open

    def lose_the_answer(route, method="GET", *more):
        answer = deliver(route, method, *more)
        crash_before_commit(method)
        return answer

    monkeypatch.setattr(wire, "open", lose_the_answer)
    with pytest.raises(Crash):
        output.save()
    assert saved(job) == {"early": "2"}
    (folder / "early").rename(folder / "late")
    (folder.parent / "aside").rename(folder / "kept")
    assert start(agent)[0].save(last=True)
    assert saved(job) == {"kept/inside": "1", "late": "2"}
