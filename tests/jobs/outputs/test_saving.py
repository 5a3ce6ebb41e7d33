"""Which saves the server accepts, which it keeps, and which one an attempt starts from."""

import json
import stat

import pytest

from jobs.models import Snapshot
from jobs.outputs import holds, space
from skyweb.snapshots import chunks, manifest
from skyweb.snapshots.transfer import Remote
from tests.support.outputs import (
    GROUP,
    PIPELINE,
    Node,
    age_files,
    build,
    bytes_on_disk,
    contents,
    is_on_disk,
    save,
    saved,
    start,
    untar,
)


def kept(job):
    rows = Snapshot.objects.filter(task__job=job).order_by("id")
    return [contents(job, one.digest)["step"] for one in rows]


def test_a_save_counts_only_when_all_of_it_has_arrived(world, agent):
    job, node = world.submit(), Node(agent)
    assert (node.terms()["start"], node.terms()["max_bytes"]) == ("", None)
    assert node.save({"step": "1"}) == 204
    files, made = {"step": "2", "weights": "w" * 100_000}, {}
    digest = build(files, made.__setitem__)
    with Remote(node._chunk_request).sending() as add:
        for name, data in made.items():
            if data != b"w" * 100_000:
                add(name, data)
    assert node.publish(digest).status_code == 409 and saved(job) == {"step": "1"}
    assert node.save(files) == node.save(files) == 204
    assert saved(job) == files and kept(job) == ["1", "2"]
    assert (node.terms()["start"], node.terms()["start_kind"]) == (digest, "settled")


def test_the_last_three_are_kept_and_the_rest_are_freed_at_once(world, agent):
    job, node = world.submit(), Node(agent)
    for step in range(5):
        node.save({"step": f"step-{step}"})
    assert kept(job) == ["step-2", "step-3", "step-4"]
    assert [is_on_disk(f"step-{step}") for step in range(5)] == [False, False, True, True, True]
    assert Snapshot.objects.first().task.output.size == bytes_on_disk()


@pytest.mark.parametrize(
    ("kinds", "keeps", "starts"),
    [
        ("settled mid-work mid-work mid-work mid-work", "0234", "4"),
        ("requested settled settled settled final", "0234", "0"),
        ("requested requested settled", "012", "1"),
        ("settled unfinished unfinished unfinished", "03", "0"),
        ("final unfinished settled unfinished", "023", "2"),
        ("unfinished", "0", None),
    ],
)
def test_what_is_kept_and_what_an_attempt_starts_from(world, agent, kinds, keeps, starts):
    job = world.submit()
    for step, kind in enumerate(kinds.split()):
        save(job, {"step": str(step)}, kind)
    assert "".join(kept(job)) == keeps and start(job).get("step") == starts


def test_logs_push_no_checkpoint_out(world, agent):
    job = world.submit()
    save(job, {"step": "1"})
    ids = {
        save(job, {"step": "2", "run/train.log": "line\n" * lines}, growing=["run/train.log"]).id for lines in range(6)
    }
    assert kept(job) == ["1", "2"] and len(ids) == 1 and saved(job)["run/train.log"] == "line\n" * 5


def test_a_requested_checkpoint_is_not_replaced_for_its_logs(world, agent):
    job = world.submit()
    save(job, {"step": "1", "done": "a"}, "requested", growing=["done"])
    save(job, {"step": "1", "done": "ab"}, growing=["done"])
    assert start(job) == {"step": "1", "done": "a"} and saved(job)["done"] == "ab"


def test_a_start_has_the_newest_logs_but_no_other_newer_file(world, agent):
    job, old = world.submit(), {"step": "1", "train.log": "a", "done.txt": "a"}
    save(job, old)
    newer = {"step": "half", "train.log": "ab", "done.txt": "ab", "new.err": "oops", "half/made.log": "x"}
    for _ in range(2):
        save(job, newer, "unfinished", growing=["train.log", "done.txt"])
    space.sweep(job)
    assert start(job) == old | {"train.log": "ab", "new.err": "oops"} and saved(job) == old
    save(job, old, "requested")
    save(job, newer, "unfinished")
    assert start(job) == old


def test_a_last_save_that_was_cut_short_leaves_its_whole_files_to_start_from(world, agent):
    job, node = world.submit(), Node(agent)
    for _ in range(2):
        whole = node.send({"step": "2"})
        assert node.save({"step": "2", "cut": "sho"}, "unfinished", is_last=True, whole=whole) == 204
    assert kept(job) == ["2", "2"] and start(job) == {"step": "2"}


def test_the_next_attempt_gets_it_back_and_the_stale_one_cannot_save(world, agent, settings):
    job, stale = world.submit(), Node(agent)
    assert not stale.assignment.restore_output and stale.save({"step": "5"}) == 204
    late, second = stale.send({"step": "stale"}), world.join("b")
    agent.cut_off()
    world.wait(settings.WORKER_LOST_AFTER + 20)
    node = Node(second)
    assert node.assignment.restore_output
    assert [one.name for one in manifest.read(Remote(node._chunk_request), node.terms()["start"])] == ["step"]
    assert stale.publish(late).status_code == 410 and saved(job) == {"step": "5"}


def test_an_ended_allocation_may_save_until_the_output_is_deleted(world, agent, user):
    job, node = world.submit(), Node(agent)
    agent.end(exit_code=1)
    assert user.delete(f"/api/v1/jobs/{job}/outputs").json() == {"freed": 0}
    assert node.save({"step": "late"}, "final") == 204 and saved(job) == {"step": "late"}
    user.delete(f"/api/v1/jobs/{job}/outputs")
    assert node.request("GET").status_code == 410


def test_a_stage_starts_from_how_the_one_before_ended_but_an_array_shares_nothing(world, agent):
    job, other = world.submit(PIPELINE, num_jobs=2)
    save(job, {"data": "early"}, "requested")
    save(job, first := {"data": "made", "scratch": "mess"}, "final")
    agent.end(other)
    assert not agent.running[-1].restore_output
    agent.end(job)
    assert agent.running[-1].restore_output and start(job, 1) == saved(job, "second") == first
    save(job, {"data": "half", "fit.log": "began"}, "unfinished")
    assert start(job, 1) == first | {"fit.log": "began"}
    save(job, second := {"data": "made", "model": "fit"})
    assert saved(job) == start(job, 1) == second and saved(job, "first") == saved(job, "0") == first


def test_a_save_spares_what_another_member_is_still_sending(world, agent):
    job, slow, quick = world.submit(GROUP), Node(agent, 0), Node(agent, 1)
    digest = slow.send({"weights": "long on its way"})
    for step in range(5):
        age_files(holds.SILENCE / 2)
        slow.status(done=1, total=2)
        assert quick.save({"step": str(step)}) == 204
    assert slow.publish(digest).status_code == 204
    assert saved(job) == {"first/weights": "long on its way", "second/step": "4"}


def test_what_an_abandoned_save_has_sent_is_freed(world, agent, settings):
    world.submit()
    Node(agent).send({"half": "abandoned"})
    space.sweep_due()
    assert is_on_disk("abandoned")
    age_files(holds.SILENCE + 1)
    space.sweep_due()
    assert not list(settings.OUTPUT_DIR.glob("*/*"))


def test_a_save_succeeds_after_an_earlier_one_was_lost_from_the_disk(world, agent, user, settings):
    job = world.submit()
    save(job, {"step": "1"})
    for path in settings.OUTPUT_DIR.glob("chunks/*/*"):
        path.unlink()
    assert "damaged" in user.get(f"/api/v1/jobs/{job}/outputs.tar").json()["detail"]
    save(job, {"step": "2", "a.log": ""}, "unfinished")
    save(job, {"step": "3"})
    assert untar(user.get(f"/api/v1/jobs/{job}/outputs.tar")) == {"step": "3"}


def test_a_worker_reaches_only_its_own_jobs_chunks(world, agent):
    world.submit(num_jobs=2)
    node, other, stranger = Node(agent, 0), Node(agent, 1), world.join("b")
    digest = node.send({"secret": "mine"})
    asked = chunks.pack_digests([digest])
    assert other.request("POST", "/chunks/missing", asked).content == asked
    assert other.publish(digest).status_code == 409
    node.client.defaults["HTTP_AUTHORIZATION"] = f"Bearer {stranger.hello.token}"
    routes = ["GET ", "POST ", "POST /status", "POST /chunks/missing", "PUT /chunks", "POST /chunks/read"]
    assert {node.request(*route.split(" ")).status_code for route in routes} == {404}


def test_a_save_that_is_malformed_is_refused(world, agent):
    job, node = world.submit(), Node(agent)

    def publish(name, mode=stat.S_IFLNK, **fields):
        with Remote(node._chunk_request).sending() as add:
            digest = manifest.write([manifest.Entry(name, mode, **fields)], add)
        return node.publish(digest).status_code

    names = ["../up", "/root", "a//b", "a/./b", "", "nul\0", "x" * 256, "\ud800", "a/" * 101 + "b"]
    assert {publish(name, link="target") for name in names} == {400}
    assert publish("file", stat.S_IFREG, size=1, chunks=("../../signing.key",)) == 400
    assert publish(".", stat.S_IFREG, sha256=chunks.digest_of(b"")) == 400
    assert node.publish("../../signing.key").status_code == node.publish("0" * 64, "best").status_code == 400
    assert {node.request("POST", "", body).status_code for body in ("", "[]", json.dumps({"digest": 1}))} == {400}
    frame = chunks.frame_header(chunks.digest_of(b"promised"), 6) + chunks.encode(b"other")
    assert node.request("PUT", "/chunks", frame).status_code == 400 and not saved(job)


def test_many_files_with_long_names_are_saved(world, agent, user):
    job, node = world.submit(), Node(agent)
    files = {f"{'語' * 60}{number}": "x" for number in range(2000)}
    assert node.save(files) == 204 and saved(job) == files
