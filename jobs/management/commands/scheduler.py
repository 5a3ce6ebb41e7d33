"""`manage.py scheduler`: becomes the leader, then runs the provisioner, the periodic tasks and the passes."""

import os
import sys
from contextlib import suppress
from typing import Any, NoReturn

from django.core.management.base import BaseCommand

from jobs import background
from jobs.log_stores import registry as log_stores
from jobs.scheduler import loop as scheduler_loop
from pools.provisioning import provisioner
from skyweb.base import watchdog
from skyweb.base.db import leadership, schema


class Command(BaseCommand):
    help = "Runs the scheduler in the foreground. Any others stand by, and one takes over when it ends or hangs."
    requires_system_checks = []
    owns_process = False  # True when run from the command line. False when `skyweb up` forked the process.

    def run_from_argv(self, argv: list[str]) -> None:
        self.owns_process = True
        super().run_from_argv(argv)

    def handle(self, *args: Any, **options: Any) -> None:
        schema.guard()
        log_stores.configured()  # Validate the settings now, so that a standby does not fail only when it takes over.
        with suppress(KeyboardInterrupt):
            leadership.acquire(on_loss=self._start_afresh)
            schema.guard()  # Check again: the database may have been migrated while this process stood by.
            watchdog.start("scheduler", restart=self._start_afresh)
            provisioner.start()
            background.start()
            scheduler_loop.run_forever()

    def _start_afresh(self) -> NoReturn:
        """Re-executes the process, or exits if `skyweb up` will restart it.

        Only replacing or ending the process stops all its threads at once. That is safe, because the scheduler may be
        killed at any moment.
        """
        try:
            if self.owns_process:
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        finally:
            os._exit(1)
