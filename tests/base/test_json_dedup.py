"""Packing and unpacking JSON that has repeated parts."""

import json
import random

from skyweb.base.db.json_dedup import pack, unpack

LONG = "x" * 1000
LEAVES = [None, True, 1, 1.0, 0, False, "", "text", "list", "alike", LONG, LONG + "y", ["text", 0], {}, []]


def anything(draw, depth):
    kind = draw.choice(["leaf", "mapping", "list", "mappings"] if depth else ["leaf"])
    if kind == "leaf":
        return draw.choice(LEAVES)
    if kind == "list":
        return [anything(draw, depth - 1) for _ in range(draw.randrange(3))]
    base = {key: anything(draw, depth - 1) for key in draw.sample("abc", draw.randrange(4))}
    return base if kind == "mapping" else [base | {draw.choice("abcd"): anything(draw, depth - 1)} for _ in range(2)]


def test_any_value_comes_back_as_it_was():
    draw = random.Random(1)
    for _ in range(3000):
        value = anything(draw, 4)
        back = unpack(json.loads(json.dumps(pack(value))))
        assert json.dumps(back, sort_keys=True) == json.dumps(value, sort_keys=True)


def test_what_repeats_is_written_once_and_the_rest_is_left_alone():
    many = {f"NAME_{number}": "v" for number in range(1000)}
    stages = [{"envs": many | {"OWN": str(stage)}, "run": LONG * (stage % 2)} for stage in range(100)]
    assert len(json.dumps(pack(stages))) < len(json.dumps(stages[1])) + 100 * 50
    assert pack([stages[1]]) == [stages[1]]
