"""The task file's keys and JSON Schema, checked with generated and mutated files."""

import json
import random
from dataclasses import asdict, fields
from pathlib import Path

import jsonschema
import pytest
import yaml

from skyweb.cli.validate import describe
from skyweb.spec import Overrides, SpecError, json_schema, keys, parse, read_env_file
from skyweb.spec.unsupported import UNSUPPORTED

GOOD = [
    """name: train
num_nodes: 2
resources:
  cpus: 4+
  memory: 16GB
  accelerators: {L4: 1, A100: 2}
  ports: [80, 90-92]
  autostop: true
  labels: {team: vision}
  job_recovery: {strategy: failover, recover_on_exit_codes: [3]}
  any_of: [{infra: aws/us-east-1, image_id: {docker: ubuntu}}, {cloud: gcp, disk_size: 1TB}]
envs: {A: &a 1.10, B: *a}
secrets: {S: hidden-value, T: null}
managed_secrets: [U, {V: {mount_path: /secret}}]
workdir: $A
file_mounts: {a: b, /c: {name: c, mode: mount_cached, config: {mount_cached: {transfers: 2}}}}
volumes: {/v: {size: 1Gi}}
config: {skyweb: {time_limit: 4h, sweep: {N: 1..3, M: [x, 2]}}, hooks: [{run: x}]}
run: |
  echo hidden-value
""",
    "name: g\nexecution: parallel\nprimary_tasks: [a]\ntermination_delay: {b: 5s}\n---\nname: a\n---\nname: b\n",
    "name: p\n---\nresources: {accelerators: [L4, T4]}\n---\nresources:\nsecrets: [secrets:A]\nworkdir: {url: 'h:u'}\n",
    "pool: {min_workers: 0, max_workers: 2}\nresources: {gpus: L4}\nconfig: {skyweb: {health_check: x}}\n",
]
BAD = [
    *("num_workers: 2", "num_nodes: 0", "name: a b", "run: [x]", "pool: mine", "execution: fast", "envs: {A-B: x}"),
    *("resources: {memory: 16G}", "resources: {cpus: 0}", "config: {skyweb: {limit: 1}}", "secrets: [A]"),
]
ODD = [None, True, 0, -1, 1.5, 10**30, float("nan"), "", " ", "x", "$A", "$S", "a/", "\0", "*", "1..", "4x", "L4:1"]
ODD += [[], {}, [None], [[]], [{}], ["a", "b"], {"a": None}, {"a": {"b": 1}}, {None: None}, {"docker": 1}]


@pytest.mark.parametrize("source", GOOD)
def test_the_schema_accepts_what_the_parser_does(source):
    assert parse(source).spec.tasks
    for document in yaml.safe_load_all(source):
        jsonschema.validate(document, json_schema())


@pytest.mark.parametrize("source", BAD)
def test_the_schema_refuses_what_the_parser_does(source):
    with pytest.raises(SpecError):
        parse(source)
    assert not jsonschema.Draft7Validator(json_schema()).is_valid(yaml.safe_load(source))


def test_every_effect_is_of_a_real_key():
    sections = {
        "task": keys.TASK,
        "resources": keys.TASK_KEYS["resources"],
        "config": keys.CONFIG,
        "group": keys.HEADER,
    }
    for section, key in (feature.split(".") for feature in UNSUPPORTED if "." in feature):
        assert key in sections[section].schema["properties"]


def test_the_manual_names_every_key():
    reference = Path(__file__).parents[2] / "docs/reference"
    manual = "".join((reference / page).read_text() for page in ("task-files.md", "pool-files.md"))
    internal = {"file_mounts_mapping", "volume_mounts", "skyweb"}
    assert [key for key in keys.FORMAT_KEYS - internal if key[0] != "_" and f"`{key}`" not in manual] == []


def read_or_refuse(source, overrides):
    try:
        parsed = parse(source, overrides=overrides)
    except SpecError as error:
        assert str(error).encode()
        return False
    assert json.dumps([asdict(parsed.spec), describe(parsed)], allow_nan=False, ensure_ascii=False).encode()
    assert list(yaml.parse(parsed.shown_yaml, yaml.CSafeLoader))
    return True


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


@pytest.mark.slow
def test_odd_values_raise_only_spec_errors():
    rng = random.Random(1)
    outcomes = set()
    for _ in range(1500):
        documents = list(yaml.load_all(rng.choice(GOOD), yaml.CSafeLoader))
        for target in rng.choices(list(containers(documents)), k=2):
            own = list(target) if isinstance(target, dict) else range(len(target))
            foreign = isinstance(target, dict) and rng.random() < 0.3
            target[rng.choice(sorted(keys.FORMAT_KEYS) if foreign else own)] = rng.choice(ODD)
        flag = rng.choice(fields(Overrides))
        value = rng.choice([*ODD[:18], "\ud800"])
        overrides = Overrides(**{flag.name: value if flag.default is None else {"A": str(value)}})
        source = yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False)
        outcomes.add(read_or_refuse(source, rng.choice([overrides, Overrides()])))
    assert outcomes == {True, False}


@pytest.mark.slow
def test_damaged_text_raises_only_spec_errors():
    rng = random.Random(2)
    pieces = [bytes([byte]) for byte in b"\0\t\n\r :-#&*!|>'\"%[]{},?\\\xff"]
    pieces += [
        b"",
        b"---\n",
        b"<<: ",
        b"*a",
        b"!!int ",
        b"&b ",
        b"%TAG ",
        b"!%ff ",
        "\u2028".encode(),
        "\ufeff".encode(),
    ]
    outcomes = set()
    for _ in range(2000):
        source = bytearray(rng.choice(GOOD).encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(source))
            source[at : at + rng.randrange(3)] = rng.choice(pieces)
        outcomes.add(read_or_refuse(bytes(source), Overrides()))
        with pytest.raises(SpecError):
            read_env_file(b"not a setting\n" + source[:80].replace(b": ", b"="), ".env")
    assert outcomes == {True, False}
