import random
import time

import pytest
from django.core.exceptions import ImproperlyConfigured

from jobs import background
from jobs.log_stores import forwarder, lines
from jobs.log_stores import registry as log_stores
from jobs.log_stores.base import BadBatch, LogStore, StoreError
from jobs.log_stores.otlp import Otlp
from jobs.models import Forwarding
from skyweb.base import plugins


class Memory(LogStore):
    def __init__(self):
        self.batches, self.tries, self.fault = [], 0, lambda batch: None

    def send(self, batch):
        self.tries += 1
        if error := self.fault(batch):
            raise error
        self.batches.append(batch)

    def texts(self, job_id):
        return [line.text for one in self.batches if one.labels["job_id"] == str(job_id) for line in one.lines]


@pytest.fixture
def store(rig):
    made = Memory()
    rig.start("memory", lambda: made)
    return made


@pytest.mark.parametrize(
    ("output", "texts"),
    [
        (b"a\r\n\nlast", ["a", "", "last"]),
        (b"\r 1%\r50%\r100%\r\n\x1b[1;32mdone\x1b[0m\n", ["100%", "done"]),
        (b"\x1b]0;title\x07a \x1b]8;;file:///x\x1b\\link\x1b]8;;\x1b\\\x1b(B b\n", ["a link b"]),
        (b"\x1b]0;never closed\nnext\x07 \x00\n", ["\x1b]0;never closed", "next\x07 \x00"]),
        (b"caf\xc3\xa9 \xff\x00\n", ["café \\xff\0"]),
        (b"x" * lines.MAX_LINE_BYTES + b"\r\n", ["x" * lines.MAX_LINE_BYTES]),
        (("x" + "é" * lines.MAX_LINE_BYTES).encode(), ["x" + "é" * 16383, "é" * 16384, "é"]),
        (b"".join(b"\r%09d" % step for step in range(5000)), ["000003275", "000004999"]),
    ],
    ids=["endings", "terminal", "title and link", "unclosed title", "bytes", "longest", "too long", "endless bar"],
)
def test_lines_are_the_same_however_the_bytes_arrive(output, texts):
    for seed in range(5):
        found, offset, size, chance = [], 0, 0, random.Random(seed)
        while offset < len(output):
            size = min(len(output), size + chance.randint(1, len(output)))
            some, offset = lines.cut(output[offset:size], offset, final=size == len(output))
            found += some
        assert [line.text for line in found] == texts


def test_with_no_store_nothing_runs_or_is_asked(world, django_assert_num_queries):
    with django_assert_num_queries(0):
        assert log_stores.unsent_jobs() == set()
        assert not [task for task in background.periodic_tasks() if "forwarder" in task.name]


def test_a_new_store_gets_what_runs_and_no_history(rig, django_assert_num_queries):
    rig.run(b"old\n")
    job_id, store = rig.run(b"one\ntw", end=False), Memory()
    rig.start("memory", lambda: store)
    assert rig.forward().waiting_bytes == 2
    assert [[line.text for line in batch.lines] for batch in store.batches] == [["one"]]
    where = {"task": "train", "attempt": "1", "node": "0", "user": "admin", "workspace": "default"}
    assert store.batches[0].labels == {"job_id": str(job_id), "job_name": "train", **where}
    with django_assert_num_queries(3):
        assert not rig.forwarder.forward()

    rig.print(b"o\nthree")
    rig.agent.end()
    assert log_stores.unsent_jobs() == {job_id}
    assert rig.forward().waiting_bytes == 0
    assert store.texts(job_id) == ["one", "two", "three"]
    assert log_stores.unsent_jobs() == set()


def test_an_outage_and_a_restart_lose_nothing(rig, store, monkeypatch):
    monkeypatch.setattr(forwarder, "MAX_ENDED_LOGS", 2)
    first = rig.run(b"before\n", end=False)
    rig.forward()
    store.fault, began = lambda batch: StoreError("It is down.", retry_after=100), rig.world.now
    rig.print(b"during\n")
    rig.agent.end()
    unseen = [rig.run(b"%d\n" % number) for number in range(4)] + [rig.run(b"")]
    rig.forward()
    tries, status = store.tries, rig.forward(after=99)
    assert store.tries == tries
    assert (status.waiting_bytes, status.error) == (15, "It is down.") and status.behind_since >= began
    assert len(Forwarding.objects.get().open_logs) == 2
    assert log_stores.unsent_jobs() == {first, *unseen}

    store.fault = lambda batch: None
    rig.start("memory", lambda: store)
    status = rig.forward()
    assert (status.waiting_bytes, status.behind_since, log_stores.unsent_jobs()) == (0, None, set())
    assert list(map(store.texts, [first, *unseen])) == [["before", "during"], ["0"], ["1"], ["2"], ["3"], []]


def test_a_long_log_and_one_that_always_fails_hold_up_no_other(rig, store):
    long, short = rig.run(b"".join(b"%0200d\n" % number for number in range(2500))), rig.run(b"\n" * 1001)
    assert rig.forwarder.forward()
    assert (len(store.texts(long)), len(store.texts(short))) == (lines.BLOCK // 201, lines.MAX_LINES)
    stuck = rig.run(b"never\n")
    store.fault = lambda batch: batch.labels["job_id"] == str(stuck) and RuntimeError("a bug")
    for _ in range(3):
        status = rig.forward(after=2)
    assert store.texts(long) == [f"{number:0200}" for number in range(2500)]
    assert (status.error, log_stores.unsent_jobs()) == ("RuntimeError: a bug", {stuck})


def test_only_a_line_that_is_bad_by_itself_is_given_up(rig, store):
    job_id = rig.run(b"a\nb\npoison\nc\nd\n")
    store.fault = lambda batch: BadBatch("Wrong project.")
    status = rig.forward()
    assert (status.refused_lines, status.waiting_bytes, status.error) == (0, 15, "Wrong project.")
    store.fault = lambda batch: any(line.text == "poison" for line in batch.lines) and BadBatch("No.")
    status = rig.forward(after=2)
    assert store.texts(job_id) == ["a", "b", forwarder.REFUSED_NOTICE, "c", "d"]
    assert (status.refused_lines, status.error) == (1, f"The store refused a line of job {job_id}: No.")


def test_lines_that_are_too_old_for_the_store_go_with_the_present_time(rig, store):
    store.fault = lambda batch: batch.time < time.time() - 3600 and BadBatch("Entry too far behind.")
    late, recent = rig.run(b"a\nb\n", age=3 * 3600), rig.run(b"c\n", age=1000)
    status = rig.forward()
    assert (status.waiting_bytes, status.refused_lines, store.texts(late)) == (0, 0, ["a", "b"])
    assert [one.time < time.time() - 900 for one in store.batches if one.labels["job_id"] == str(recent)] == [True]


def test_a_stores_name_may_begin_with_anothers(settings, monkeypatch):
    settings.LOG_STORES = ["otlp", "otlp_eu"]
    monkeypatch.setattr(plugins, "load", lambda kind, name: Otlp)
    monkeypatch.setenv("SKYWEB_LOGS_OTLP_ENDPOINT", "https://us.test")
    monkeypatch.setenv("SKYWEB_LOGS_OTLP_EU_ENDPOINT", "https://eu.test")
    made = [make() for make in log_stores.configured().values()]
    assert [store.options.endpoint for store in made] == ["https://us.test", "https://eu.test"]


@pytest.mark.parametrize(
    ("name", "variables", "said"),
    [
        ("loki", {}, "No log store named 'loki' is installed. There is aws, gcp and otlp."),
        ("otlp", {}, "SKYWEB_LOGS_OTLP_ENDPOINT: Field required."),
        ("otlp", {"ENDPOINT": "https://c.test", "HEADERS": "s3cret"}, "SKYWEB_LOGS_OTLP_HEADERS: write KEY=VALUE"),
        ("otlp", {"ENDPOINT": "https://c.test", "HEADERS": "k=s3cret%0A"}, "SKYWEB_LOGS_OTLP_HEADERS: a header's"),
        ("aws", {"GROUP": "g"}, "SKYWEB_LOGS_AWS_GROUP: Extra inputs are not permitted. The options of"),
    ],
)
def test_a_wrong_setting_is_named_and_its_value_is_not(settings, monkeypatch, name, variables, said):
    settings.LOG_STORES = [name]
    for option, value in variables.items():
        monkeypatch.setenv(f"SKYWEB_LOGS_{name.upper()}_{option}", value)
    with pytest.raises(ImproperlyConfigured) as caught:
        log_stores.configured()
    assert said in str(caught.value) and "s3cret" not in str(caught.value)
