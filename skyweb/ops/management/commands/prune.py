"""`skyweb manage prune`."""

import time
from argparse import ArgumentParser
from collections import Counter
from typing import Any

from django.conf import settings
from django.utils import timezone

from jobs import background
from jobs.retention import prune
from skyweb.base.db import schema
from skyweb.base.wording import count
from skyweb.ops.management.base import PlainCommand
from skyweb.sizes import size_text


class Command(PlainCommand):
    help = "Deletes data that exceeds the SKYWEB_KEEP_* limits, as the scheduler does every five minutes."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="Only say what would be removed.")

    def handle(self, *args: Any, dry_run: bool, **options: Any) -> None:
        schema.require_current()  # With the wrong database, files that are in use would look unused.
        counts, sizes = Counter[str](), Counter[str]()
        for kind, items in prune.one_round(timezone.now(), dry_run):
            counts[kind] += len(items)
            sizes[kind] += sum(item.size for item in items)
            time.sleep(background.PAUSE_WHEN_BEHIND)
        for kind, (days, max_bytes) in settings.KEEP.items():
            limits = ", ".join([count(days, "day")] * bool(days) + [size_text(max_bytes)] * bool(max_bytes))
            done = f"{'would remove' if dry_run else 'removed'} {counts[kind]:,} ({size_text(sizes[kind])})"
            self.stdout.write(f"{kind}: {done}; kept within {limits}" if limits else f"{kind}: no limit")
