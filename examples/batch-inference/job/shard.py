"""Embeds this job's share of the lines, and gives each its nearest topic, with the model that the worker has loaded."""

import json
import operator
import os
import sys
from pathlib import Path

from model import embed

BATCH = 64
TOPICS = {
    "billing": "A question about a payment, a charge, an invoice or a refund.",
    "delivery": "A problem with the shipping or delivery of a package.",
    "account": "Trouble with a login, a password or account settings.",
}

rank, shards = int(os.environ["SKYPILOT_JOB_RANK"]), int(os.environ["SKYPILOT_NUM_JOBS"])
lines = list(enumerate(Path(sys.argv[1]).read_text().splitlines(), 1))[rank::shards]
topics = dict(zip(TOPICS, embed(list(TOPICS.values())), strict=True))
rows = []
for start in range(0, len(lines), BATCH):
    batch = lines[start : start + BATCH]
    for (number, text), vector in zip(batch, embed([text for _, text in batch]), strict=True):
        scores = {topic: sum(map(operator.mul, vector, other)) for topic, other in topics.items()}
        row = {"line": number, "text": text, "topic": max(scores, key=scores.get), "embedding": vector}
        rows.append(json.dumps(row) + "\n")
# The file is written last, so a shard that fails leaves no part of a result.
Path(os.environ["SKYWEB_OUTPUT"], "results.jsonl").write_text("".join(rows))
print(f"Embedded {len(rows)} lines.")
