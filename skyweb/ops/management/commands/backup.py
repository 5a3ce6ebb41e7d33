"""`skyweb manage backup`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings

from skyweb.base.wording import count, listed
from skyweb.ops.backup.create import back_up
from skyweb.ops.management.base import PlainCommand


class Command(PlainCommand):
    help = "Writes the database, logs, outputs and uploads to one file. Safe while the server runs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path, help="The file to write. It may replace an earlier backup.")
        parser.add_argument("--with-key", action="store_true", help="Add the keys. The file then reveals every secret.")
        parser.add_argument("--database-only", action="store_true", help="Leave out logs, outputs and uploads.")

    def handle(self, *args: Any, file: Path, with_key: bool, database_only: bool, **options: Any) -> None:
        counts = back_up(file, with_key, database_only)
        nouns = ["job"] if database_only else ["job", "log", "output", "upload"]
        held = listed(f"{counts[noun]:,} {noun}{'s' * (counts[noun] != 1)}" for noun in nouns)
        self.stdout.write(f"Wrote {file} ({file.stat().st_size / 2**20:,.1f} MiB): {held}.")
        if counts["missing"]:
            lacking = count(counts["missing"], "piece")
            self.stderr.write(f"{settings.HOME} lacks {lacking} of uploads or saved outputs. The backup has the rest.")
        if not with_key:
            self.stdout.write(
                f"The backup has no keys. To restore secrets, keep a copy of {settings.ENCRYPTION_KEY_FILE}."
            )
