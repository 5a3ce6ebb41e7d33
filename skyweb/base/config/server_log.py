"""Sets up the server's own log. The JSON format also covers warnings, uncaught errors and Daphne's access log."""

import json
import logging.config
import os
import sys
import threading
import time
from datetime import UTC, datetime
from typing import Any

from django.conf import settings

logger = logging.getLogger("skyweb")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        return json.dumps(line | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def configure(config: dict[str, Any]) -> None:
    _restore_time_zone()
    logging.config.dictConfig(config)
    if settings.LOG_FORMAT != "json":
        return
    for handler in logging.root.handlers:
        handler.setFormatter(JsonFormatter())
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: logger.critical("The process failed", exc_info=error)
    threading.excepthook = sys.unraisablehook = _log_uncaught
    if access := sys.modules.get("daphne.access"):
        access.AccessLogGenerator.write_entry = _write_request


def _restore_time_zone() -> None:
    if settings.MACHINE_TZ is None:
        os.environ.pop("TZ", None)
    else:
        os.environ["TZ"] = settings.MACHINE_TZ
    time.tzset()


def _log_uncaught(event: Any) -> None:
    logger.error("Uncaught exception", exc_info=(event.exc_type, event.exc_value, event.exc_traceback))


def _write_request(access_log: Any, host: str, request: str, status: int | None = None, **_: object) -> None:
    record = logging.LogRecord("daphne.access", logging.INFO, "", 0, "%s %s %s", (host, request, status or "-"), None)
    print(JsonFormatter().format(record), file=access_log.stream, flush=True)
