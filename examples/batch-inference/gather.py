"""Prints the shards' results in the order of the input: `python gather.py INPUT FOLDER`.

It fails, and prints none, unless every line of the input has exactly one result.
"""

import json
import sys
from collections import Counter
from pathlib import Path

texts = Path(sys.argv[1]).read_text().splitlines()
results, topics = {}, Counter()
for file in Path(sys.argv[2]).glob("*/results.jsonl"):
    for line in file.read_text().splitlines():
        row = json.loads(line)
        if row["line"] in results or texts[row["line"] - 1 : row["line"]] != [row["text"]]:
            sys.exit(f"{file} does not fit the input or the other shards. Download into an empty folder.")
        results[row["line"]] = line
        topics[row["topic"]] += 1
if missing := [number for number in range(1, len(texts) + 1) if number not in results]:
    sys.exit(f"A shard is missing: {len(missing):,} lines have no result, and the first is line {missing[0]}.")
sys.stdout.writelines(results[number] + "\n" for number in sorted(results))
counts = ", ".join(f"{count:,} {topic}" for topic, count in topics.most_common())
print(f"Gathered {len(results):,} results: {counts}.", file=sys.stderr)
