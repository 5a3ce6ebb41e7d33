"""Prints a job's log: the job's output on stdout, and skyweb's own messages on stderr."""

import sys
import threading
from typing import Any

from skyweb.cli import exit_codes
from skyweb.cli.formatting import outcome
from skyweb.cli.output import Reply, notice, shorten, strip_controls
from skyweb.client import Client, LogChunk, StatusUpdate

MAX_BUFFERED_LINE = 64 * 1024
WAIT_NOTICE_DELAY = 1.0  # Seconds before saying why a job is waiting. Most jobs start sooner.


def follow_until_end(client: Client, job_id: int, **selection: Any) -> int:
    """Prints the log until the job ends or the user presses Ctrl-C, and returns the exit code."""
    try:
        return exit_codes.code_for(show_log(client, job_id, follow=True, **selection))
    except KeyboardInterrupt:
        notice(f"\nDetached. Job {job_id} is still running.")
        notice(f"Follow it with `skyweb jobs logs {job_id}`, or stop it with `skyweb jobs cancel {job_id}`.")
        return exit_codes.UNFINISHED


def show_log(client: Client, job_id: int, *, follow: bool, **selection: Any) -> str:
    """Prints the log, and returns the job's last status."""
    printer = LogPrinter(client.job(job_id), selection.get("task"), selection.get("node"))
    latest = StatusUpdate("", "", None, False)
    try:
        for item in client.logs(job_id, follow=follow, **selection):
            if isinstance(item, LogChunk):
                printer.write(item)
            elif not (latest := item).done:
                printer.announce(item.status, outcome(job_id, item.status, item.reason))
    finally:
        printer.cancel_wait_notice()
    printer.finish_lines()
    printer.say(outcome(job_id, latest.status, latest.reason))
    return latest.status


class LogPrinter:
    """Prints log chunks. If several nodes or tasks of a group share the log, each line is prefixed with its source."""

    def __init__(self, job: Reply, task: str | None = None, node: int | None = None) -> None:
        self._prefix_tasks = job["kind"] == "group" and task is None
        self._prefix_nodes = node is None
        has_second_attempt = any(len(task["attempts"]) > 1 for task in job["tasks"])
        self._always_print_headers = job["kind"] == "pipeline" or has_second_attempt
        self._headers_printed: set[tuple[int, int]] = set()
        # Each node's unfinished last line, by the prefix that its lines are printed with, such as `(node 1) `.
        self._partial_lines: dict[bytes, bytes] = {}
        self._is_mid_line = False
        self._timer: threading.Timer | None = None
        self._pending_notice = ""
        self._last_line_is_wait = False  # Whether the last line printed says that the job is waiting.

    def write(self, chunk: LogChunk) -> None:
        self._print_header(chunk)
        names = [shorten(strip_controls(chunk.task_name), 24)] if self._prefix_tasks else []
        names += [f"node {chunk.node}"] if self._prefix_nodes and chunk.num_nodes > 1 else []
        if not names:
            self._emit(chunk.data)
            return
        prefix = f"({', '.join(names)}) ".encode()
        lines = (self._partial_lines.pop(prefix, b"") + chunk.data).splitlines(keepends=True)
        if lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < MAX_BUFFERED_LINE:
            self._partial_lines[prefix] = lines.pop()
        # Treat a progress bar's `\r` as a line end, so that one node's output does not overwrite another's.
        self._emit(b"".join(prefix + line.rstrip(b"\r\n") + b"\n" for line in lines if line != b"\r"))

    def finish_lines(self) -> None:
        for prefix, line in self._partial_lines.items():
            self._emit(prefix + line.rstrip(b"\r") + b"\n")
        self._partial_lines.clear()

    def announce(self, status: str, text: str) -> None:
        """Prints the status changes that explain a pause in the log.

        PENDING and STARTING are printed only if they last WAIT_NOTICE_DELAY. RUNNING is printed only if the last line
        said that the job was waiting.
        """
        if status in ("PENDING", "STARTING"):
            self._pending_notice = text
            if not (self._timer and self._timer.is_alive()):
                self._timer = threading.Timer(WAIT_NOTICE_DELAY, lambda: self.say(self._pending_notice, is_wait=True))
                self._timer.start()
            return
        self.cancel_wait_notice()
        if status in ("RECOVERING", "CANCELLING") or (status == "RUNNING" and self._last_line_is_wait):
            self.say(text, is_wait=status == "RECOVERING")

    def cancel_wait_notice(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()

    def say(self, text: str, is_wait: bool = False) -> None:
        notice("\n" + text if self._is_mid_line else text)
        self._is_mid_line, self._last_line_is_wait = False, is_wait

    def _print_header(self, chunk: LogChunk) -> None:
        if (chunk.task, chunk.attempt) in self._headers_printed:
            return
        self._headers_printed.add((chunk.task, chunk.attempt))
        if chunk.attempt > 1 or not self._prefix_tasks:
            self.finish_lines()
        if self._always_print_headers or chunk.attempt > 1:
            self.say(f"--- task {chunk.task} ({chunk.task_name}), attempt {chunk.attempt} ---")

    def _emit(self, data: bytes) -> None:
        if data:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            self._is_mid_line, self._last_line_is_wait = not data.endswith(b"\n"), False
