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
    owns_process = False  # Not when `skyweb up` has forked it.

    def run_from_argv(self, argv: list[str]) -> None:
        self.owns_process = True
        super().run_from_argv(argv)

    def handle(self, *args: Any, **options: Any) -> None:
        schema.guard()
        log_stores.configured()  # A standby must not find a wrong setting only when it takes over.
        with suppress(KeyboardInterrupt):
            leadership.take(on_loss=self._start_afresh)
            schema.guard()  # Again: the database may have been migrated while this one stood by.
            watchdog.start("scheduler", restart=self._start_afresh)
            provisioner.start()
            background.start()
            scheduler_loop.run_forever()

    def _start_afresh(self) -> NoReturn:
        """It is safe to be killed at any instant, and nothing else stops every thread at once."""
        try:
            if self.owns_process:
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        finally:
            os._exit(1)
