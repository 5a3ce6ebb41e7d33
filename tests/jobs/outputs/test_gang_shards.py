"""Whether a merged folder has every node's share of a checkpoint."""

import stat

import pytest

from jobs.outputs.gangs.merge import Gang
from jobs.outputs.gangs.shards import whole_entries
from skyweb.snapshots.manifest import Entry

GANG = Gang(0, 2)
STEP_1, STEP_2 = (f"step-{step}/shard-0:0@{step}0 step-{step}/shard-1:1@{step}0" for step in (1, 2))
IN_PLACE = "shard-0:0@10 shard-1:1@10"


def entries(text):
    """Each word is NAME:RANKS@SECONDS."""
    found = []
    for name, ranks, seconds in (word.replace("@", ":").split(":") for word in text.split()):
        entry = Entry(name, stat.S_IFREG | 0o644, int(seconds) * 10**9, sha256=seconds)
        found.append(GANG.mark(entry, sum(1 << int(rank) for rank in ranks)))
    return sorted(found)


def whole(before, merged, cut="", max_gap=None):
    return whole_entries(GANG, entries(before), entries(merged), set(cut.split()), max_gap)


@pytest.mark.parametrize(
    ("before", "merged"),
    [
        (STEP_1, STEP_2),
        (STEP_1, f"{STEP_2} step-1/shard-1:1@10"),
        (STEP_1, f"{STEP_1} step-2/model.pt:0@20"),
        ("step-1/model.pt:0@10", "step-2/model.pt:0@20 args.json:01@1"),
        ("", "rank-0/step-5/model.pt:0@50 rank-1/step-2/model.pt:1@20"),
        (f"{STEP_1} step-2/shard-0:0@20", f"{STEP_1} step-2/shard-0:0@20 step-3/shard-0:0@30"),
        ("1/a.png:0@1 1/b.png:1@1", "1/a.png:0@1 1/b.png:1@1 2/a.png:0@2"),
        (IN_PLACE, "shard-0:0@20 shard-1:1@40"),
        ("model-0.pt:0@10 model-1.pt:1@500", "model-0.pt:0@900 model-1.pt:1@500"),
        ("result-0.csv:0@10 result-1.csv:1@10", "result-0.csv:0@20 result-1.csv:1@10"),
    ],
)
def test_whole_checkpoints_and_the_work_of_independent_nodes_are_kept(before, merged):
    assert whole(before, merged) == entries(merged)


@pytest.mark.parametrize(
    ("before", "kept", "more", "cut"),
    [
        ("", f"{STEP_1} latest:0@11", "step-2/shard-0:0@20", ""),
        (STEP_1, STEP_2, "step-3/shard-1:1@30", ""),
        ("", f"{STEP_1} args.json:01@1 info-0.json:0@1 info-1.json:1@1", STEP_2, "step-2 step-2/shard-1"),
        ("", "data.bin:0@1", STEP_1, "step-1 step-1/shard-1"),
        ("", "ckpt-1.pt:0@10", "ckpt-2.pt:0@20", "ckpt-2.pt"),
    ],
)
def test_a_new_checkpoint_that_lacks_a_shard_is_left_out(before, kept, more, cut):
    assert whole(before, f"{kept} {more}", cut) == entries(kept)


@pytest.mark.parametrize(
    ("before", "merged", "cut"),
    [
        (STEP_1, "step-2/shard-0:0@20 step-1/shard-1:1@10", ""),
        (STEP_1, "step-2/shard-0:0@20", ""),
        (STEP_1, f"{STEP_2} step-1/shard-1:1@10", "step-2 step-2/shard-1"),
        ("", f"{STEP_1} step-2/shard-0:0@20 latest:0@21", ""),
        (IN_PLACE, "shard-0:0@20 shard-1:1@10", ""),
        (IN_PLACE, "shard-0:0@30 shard-1:1@20 shard-1.tmp:1@30", "shard-1.tmp"),
        ("ckpt-1-rank0:0@10 ckpt-1-rank1:1@10", "ckpt-3-rank0:0@30 ckpt-2-rank1:1@20", ""),
    ],
)
def test_shards_of_different_steps_are_not_started_from(before, merged, cut):
    assert whole(before, merged, cut) is None


def test_after_a_stop_in_the_middle_of_work_shards_must_be_of_about_one_time():
    assert whole(IN_PLACE, "shard-0:0@30 shard-1:1@31", max_gap=5)
    assert whole(IN_PLACE, "shard-0:0@30 shard-1:1@20", max_gap=5) is None
