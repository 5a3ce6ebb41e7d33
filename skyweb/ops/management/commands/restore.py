"""`skyweb manage restore`."""

import sys
from argparse import ArgumentParser
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import CommandError

from skyweb.ops.backup import key_check
from skyweb.ops.backup.restore import restore
from skyweb.ops.management.base import PlainCommand
from skyweb.ops.management.commands.migrate import convert_files

WARNING = (
    "The restored server runs the same jobs and schedules as the old one, and rents machines for them. Stop the old one"
    " for good before this one takes its URL."
)


class Command(PlainCommand):
    help = "Loads a backup into a new home and an empty database, SQLite or PostgreSQL, and migrates it."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path, help="A file that `skyweb manage backup` wrote.")
        parser.add_argument("-y", "--yes", action="store_true", help="Do not ask for confirmation.")
        parser.add_argument("--drop-unknown", action="store_true", help="Leave out tables that no installed app owns.")
        parser.add_argument(
            "--next-job-id",
            type=int,
            metavar="ID",
            help="The next job's id, if you know the last one. Default: far above any id that could have been used.",
        )

    def handle(
        self, *args: Any, file: Path, yes: bool, drop_unknown: bool, next_job_id: int | None, **options: Any
    ) -> None:
        if next_job_id is not None and not 0 < next_job_id < 10**15:
            raise CommandError("--next-job-id must be a positive number of at most 15 digits.")
        if not yes and sys.stdin.isatty() and input(f"{WARNING}\nRestore? [y/N] ").strip().lower() not in ("y", "yes"):
            raise CommandError("Nothing was restored.")
        header = restore(file, drop_unknown, next_job_id)
        made_at = datetime.fromtimestamp(header.made_at, UTC)
        self.stdout.write(f"Restored the backup of {made_at:%Y-%m-%d %H:%M:%S} UTC into {settings.HOME}.\n{WARNING}")
        if problem := key_check.find_problem():
            self.stderr.write(problem)
        convert_files(self)
