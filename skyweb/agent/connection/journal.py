"""Records which allocations this worker was given and how they ended, for a server that is restored from a backup.

The journal is an append-only file of lines, which is never synced to disk. When the file is full it is rotated, and
one previous file is kept.

    S KEY TEXT              a submission's receipt, written once in each file
    R ID KEY TEXT           an allocation's receipt
    C ID REASON             the allocation's job was cancelled
    E ID HAD_OUTPUT JSON    the allocation's last observation, written when the reconciler forgets it
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from skyweb.protocol import MAX_MESSAGE, Desired, Journal, JournalEntry, Observation, Phase, build

MAX_FILE_BYTES = 16 << 20
MAX_PAGE_ENTRIES = 100


class JournalFile:
    def __init__(
        self, folder: Path, tracked: Callable[[], list[Observation]], has_output: Callable[[int], bool]
    ) -> None:
        """`tracked` returns the latest observation of each allocation that the reconciler still tracks."""
        self._path, self._previous_path, self._receipt_path = folder / "current", folder / "earlier", folder / "receipt"
        self._tracked, self._has_output = tracked, has_output
        self._submissions: set[str] = set()  # The submissions whose S line is known to be in the current file.

    def worker_receipt(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return self._receipt_path.read_text()
        return ""

    def save_worker_receipt(self, receipt: str) -> None:
        """Stores the worker's receipt, and creates the journal's folder if it is missing.

        Call it at every Welcome, since a full disk may have prevented either before.
        """
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            if receipt:
                (draft := self._receipt_path.with_suffix(".new")).write_text(receipt)
                draft.replace(self._receipt_path)

    def record_desired(self, desired: Desired) -> None:
        """Call it before the allocations in `desired` start, so that none runs without its receipt on disk."""
        if desired.receipt:
            self.save_worker_receipt(desired.receipt)
        new = {key: text for key, text in desired.submissions.items() if key not in self._submissions}
        lines = [f"S {key} {text}" for key, text in new.items()]
        lines += [f"R {receipt.id} {receipt.submission} {receipt.text}" for receipt in desired.receipts]
        lines += [f"C {wanted.id} {wanted.cancelled}" for wanted in desired.allocations if wanted.cancelled]
        if lines and self._append(lines):
            self._submissions.update(new)

    def record_end(self, end: Observation) -> None:
        text = json.dumps(vars(end), default=vars, separators=(",", ":"))
        self._append([f"E {end.id} {self._has_output(end.id):d} {text}"])

    def pages(self) -> Iterator[Journal]:
        """Yields the whole journal, oldest allocation first, in messages that fit within MAX_MESSAGE."""
        entries, submissions = _read([self._previous_path, self._path])
        for seen in self._tracked():
            entry = entries.setdefault(seen.id, JournalEntry(seen.id))
            entry.observation, entry.forgotten = replace(seen), False
            entry.had_output = seen.phase == Phase.ENDED and self._has_output(seen.id)
        page, size = Journal(), 0
        for _, entry in sorted(entries.items()):
            if not entry.observation:  # The allocation never started, or its end could not be recorded.
                continue
            submission = submissions.get(entry.submission, "")
            entry_size = 400 + len(entry.receipt) + 12 * len(entry.observation.detail)
            if len(page.entries) == MAX_PAGE_ENTRIES or size + entry_size + len(submission) > MAX_MESSAGE * 0.9:
                yield replace(page, clock=time.time())
                page, size = Journal(), 0
            size += entry_size + len(submission) * (entry.submission not in page.submissions)
            page.entries.append(entry)
            page.submissions[entry.submission] = submission
        yield replace(page, clock=time.time(), is_last=True)

    def rotate_if_full(self) -> None:
        """Starts a new journal file at MAX_FILE_BYTES, and copies in the lines of allocations not yet forgotten."""
        with contextlib.suppress(OSError):
            if self._path.stat().st_size < MAX_FILE_BYTES:
                return
            entries, submissions = _read([self._previous_path, self._path], only={seen.id for seen in self._tracked()})
            keys = {entry.submission for entry in entries.values()} & submissions.keys()
            lines = [f"S {key} {submissions[key]}" for key in keys]
            lines += [f"R {one.id} {one.submission} {one.receipt}" for one in entries.values() if one.receipt]
            lines += [f"C {one.id} {one.cancelled}" for one in entries.values() if one.cancelled]
            self._path.replace(self._previous_path)
            self._submissions = keys if self._append(lines) else set()

    def _append(self, lines: list[str]) -> bool:
        """Returns whether all was written. Errors are ignored, so that a full disk does not stop jobs.

        Each line starts with a newline, which terminates any partial line that a failed write left.
        """
        data = "".join(f"\n{line}" for line in lines).encode()
        try:
            file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                return os.write(file, data) == len(data)
            finally:
                os.close(file)
        except OSError:
            return False


def _read(paths: Iterable[Path], only: set[int] | None = None) -> tuple[dict[int, JournalEntry], dict[str, str]]:
    entries: dict[int, JournalEntry] = {}
    submissions: dict[str, str] = {}
    for line in _lines(paths):
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            kind, key, rest = line.rstrip("\n").split(" ", 2)
            if kind == "S":
                # Keep the longest copy of the receipt, since a shorter one was cut off by a failed write.
                submissions[key] = max(rest, submissions.get(key, ""), key=len)
            elif only is None or int(key) in only:
                entry = entries.setdefault(int(key), JournalEntry(int(key)))
                first, _, text = rest.partition(" ")
                if kind == "R":
                    entry.submission, entry.receipt = first, text
                elif kind == "C":
                    entry.cancelled = first
                elif kind == "E":
                    entry.observation, entry.had_output = build(Observation, json.loads(text)), first == "1"
    return entries, submissions


def _lines(paths: Iterable[Path]) -> Iterator[str]:
    for path in paths:
        with contextlib.suppress(OSError), path.open(errors="replace") as file:
            yield from file
