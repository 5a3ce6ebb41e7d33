"""Shows a log: the job's bytes on stdout, and what skyweb has to say on stderr."""

import sys
import threading
from typing import Any

from skyweb.cli import exit_codes
from skyweb.cli.formatting import outcome
from skyweb.cli.output import Reply, harmless, notice, shorten
from skyweb.client import Client, LogChunk, StatusUpdate

LONGEST_HELD_LINE = 64 * 1024
NOTICEABLE_WAIT = 1.0  # Seconds. Most jobs start sooner, and then there is nothing to explain.


def follow_to_the_end(client: Client, job_id: int, **selection: Any) -> int:
    """Gives the exit code for how the job ended."""
    try:
        return exit_codes.code_for(show_log(client, job_id, follow=True, **selection))
    except KeyboardInterrupt:
        notice(f"\nDetached. Job {job_id} is still running.")
        notice(f"Follow it with `skyweb jobs logs {job_id}`, or stop it with `skyweb jobs cancel {job_id}`.")
        return exit_codes.UNFINISHED


def show_log(client: Client, job_id: int, *, follow: bool, **selection: Any) -> str:
    """Gives the job's last status."""
    printer = LogPrinter(client.job(job_id), selection.get("task"), selection.get("node"))
    latest = StatusUpdate("", "", None, False)
    try:
        for item in client.logs(job_id, follow=follow, **selection):
            if isinstance(item, LogChunk):
                printer.write(item)
            elif not (latest := item).done:
                printer.announce(item.status, outcome(job_id, item.status, item.reason))
    finally:
        printer.stop_waiting()
    printer.finish_lines()
    printer.say(outcome(job_id, latest.status, latest.reason))
    return latest.status


class LogPrinter:
    """One writer's bytes pass unchanged. Where several write at once, each whole line gets a prefix."""

    def __init__(self, job: Reply, task: str | None = None, node: int | None = None) -> None:
        self._names_tasks = job["kind"] == "group" and task is None
        self._names_nodes = node is None
        self._labels_all = job["kind"] == "pipeline" or any(len(task["attempts"]) > 1 for task in job["tasks"])
        self._labelled: set[tuple[int, int]] = set()
        self._partial_lines: dict[bytes, bytes] = {}  # By prefix.
        self._is_mid_line = False
        self._timer: threading.Timer | None = None
        self._waits_for = ""
        self._shows_a_wait = False  # Whether the last line on the screen says that the job is not running.

    def write(self, chunk: LogChunk) -> None:
        self._label(chunk)
        names = [shorten(harmless(chunk.task_name), 24)] if self._names_tasks else []
        names += [f"node {chunk.node}"] if self._names_nodes and chunk.num_nodes > 1 else []
        if not names:
            self._emit(chunk.data)
            return
        prefix = f"({', '.join(names)}) ".encode()
        lines = (self._partial_lines.pop(prefix, b"") + chunk.data).splitlines(keepends=True)
        if lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < LONGEST_HELD_LINE:
            self._partial_lines[prefix] = lines.pop()
        # A progress bar's `\r` ends a line too, or one writer would overwrite another.
        self._emit(b"".join(prefix + line.rstrip(b"\r\n") + b"\n" for line in lines if line != b"\r"))

    def finish_lines(self) -> None:
        for prefix, line in self._partial_lines.items():
            self._emit(prefix + line.rstrip(b"\r") + b"\n")
        self._partial_lines.clear()

    def announce(self, status: str, text: str) -> None:
        """A wait is told once it has lasted, and its end only if the job's own output has not shown it."""
        if status in ("PENDING", "STARTING"):
            self._waits_for = text
            if not (self._timer and self._timer.is_alive()):
                self._timer = threading.Timer(NOTICEABLE_WAIT, lambda: self.say(self._waits_for, is_wait=True))
                self._timer.start()
            return
        self.stop_waiting()
        if status in ("RECOVERING", "CANCELLING") or (status == "RUNNING" and self._shows_a_wait):
            self.say(text, is_wait=status == "RECOVERING")

    def stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()

    def say(self, text: str, is_wait: bool = False) -> None:
        notice("\n" + text if self._is_mid_line else text)
        self._is_mid_line, self._shows_a_wait = False, is_wait

    def _label(self, chunk: LogChunk) -> None:
        if (chunk.task, chunk.attempt) in self._labelled:
            return
        self._labelled.add((chunk.task, chunk.attempt))
        if chunk.attempt > 1 or not self._names_tasks:
            self.finish_lines()
        if self._labels_all or chunk.attempt > 1:
            self.say(f"--- task {chunk.task} ({chunk.task_name}), attempt {chunk.attempt} ---")

    def _emit(self, data: bytes) -> None:
        if data:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            self._is_mid_line, self._shows_a_wait = not data.endswith(b"\n"), False
