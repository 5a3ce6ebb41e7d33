"""The commands of docs/guide/batch-inference.md, which run examples/batch-inference with its real model."""

import json
import os
import re
import secrets
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.harness import BIN, ApiError, eventually
from tests.support.pooling import workers

ROOT = Path(__file__).parents[2]
POOL_FILE, SHARD_FILE = "pool.yaml", "shard.yaml"
TOPICS = {"charged twice": "billing", "has not arrived": "delivery", "forgot my password": "account"}
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


class Reader:
    """Types the page's commands, with less input and one worker."""

    def __init__(self, server, folder):
        self.server, self.folder, self.mark = server, folder, f"TEST_MARK={secrets.token_hex(8)}"
        self.changes = {
            "cp -r examples": f"cp -r {ROOT}/examples",
            "make_tickets.py 10000": "make_tickets.py 60",
            f"-p embed {POOL_FILE}": f"-p embed {POOL_FILE} --workers 1 --env {self.mark}",
            f"200 {SHARD_FILE}": f"4 {SHARD_FILE}",
        }

    def follow(self, block):
        for line in block.splitlines():
            ran = self.type(line)
            assert ran.returncode == 0, ran.stdout + ran.stderr
            if moved := re.search(r"\bcd (\S+)", line):
                self.folder /= moved[1]
            if launched := re.search(r"Submitted array (A\d+)", ran.stderr):
                self.changes[" A1"] = f" {launched[1]}"

    def type(self, line):
        for theirs, ours in self.changes.items():
            line = line.replace(theirs, ours)
        env = self.server.env | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-ec", line], env=env, cwd=self.folder, **streams)

    def model_servers(self):
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_server = (process / "cmdline").read_bytes().endswith(b"\0serve.py\0")
                if is_server and self.mark.encode() in (process / "environ").read_bytes():
                    yield int(process.name)


@pytest.fixture
def reader(server, tmp_path):
    yield Reader(server, tmp_path)
    with suppress(ApiError):  # The page brings the pool down, unless the test fails first.
        server.api("DELETE", "/pools/embed", force=True)


def test_the_page_gathers_every_result_and_a_missing_shard_or_a_dead_model_is_noticed(server, reader):
    page = (ROOT / "docs/guide/batch-inference.md").read_text()
    *steps, last = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    for block in steps:
        reader.follow(block)
    rows = [json.loads(line) for line in (reader.folder / "results.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == (reader.folder / "job/tickets.txt").read_text().splitlines()
    assert (len(rows), {len(row["embedding"]) for row in rows}) == (60, {384})
    for words, topic in TOPICS.items():
        assert {row["topic"] for row in rows if words in row["text"]} == {topic}

    gathered = reader.type("rm -r shards/2; python3 gather.py job/tickets.txt shards")
    assert (gathered.returncode, gathered.stdout, "15 lines have no result" in gathered.stderr) == (1, "", True)

    [pid] = reader.model_servers()
    os.kill(pid, signal.SIGKILL)
    script = server.api("GET", "/pools/embed")["health_check"]
    server.api("PUT", "/pools/embed/health-check", {"script": script, "interval": 1})
    eventually(lambda: "The model server does not answer" in (workers(server, "embed")[0]["detail"] or ""))
    reader.follow(last)
