"""What this worker has been given and how that ended, kept for a server that is restored from an earlier backup.

It is a file of lines that is only added to, and never synced. When it is full it replaces the one before it.

    S KEY TEXT              a submission's receipt, once a file
    R ID KEY TEXT           an allocation's receipt
    C ID REASON             its job was cancelled
    E ID HAD_OUTPUT JSON    its last observation, when it is forgotten
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from skyweb.protocol import MAX_MESSAGE, Desired, Journal, JournalEntry, Observation, Phase, build

FILE_BYTES = 16 << 20
PAGE_ENTRIES = 100


class JournalFile:
    def __init__(
        self, folder: Path, remembered: Callable[[], list[Observation]], has_output: Callable[[int], bool]
    ) -> None:
        """`remembered` gives the allocations that are not yet forgotten."""
        self._path, self._earlier, self._own = folder / "current", folder / "earlier", folder / "receipt"
        self._remembered, self._has_output = remembered, has_output
        self._submissions: set[str] = set()  # Those known to be in the current file.

    def own_receipt(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return self._own.read_text()
        return ""

    def keep_own_receipt(self, receipt: str) -> None:
        """Call it at each Welcome. It also makes the folder, which a full disk may have refused before."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            if receipt:
                (draft := self._own.with_suffix(".new")).write_text(receipt)
                draft.replace(self._own)

    def note_desired(self, desired: Desired) -> None:
        """Call it before any of them starts."""
        new = {key: text for key, text in desired.submissions.items() if key not in self._submissions}
        lines = [f"S {key} {text}" for key, text in new.items()]
        lines += [f"R {receipt.id} {receipt.submission} {receipt.text}" for receipt in desired.receipts]
        lines += [f"C {wanted.id} {wanted.cancelled}" for wanted in desired.allocations if wanted.cancelled]
        if lines and self._add(lines):
            self._submissions.update(new)

    def note_end(self, end: Observation) -> None:
        self._add([f"E {end.id} {self._has_output(end.id):d} {json.dumps(vars(end), separators=(',', ':'))}"])

    def pages(self) -> Iterator[Journal]:
        """All that it knows, oldest first."""
        entries, submissions = _read([self._earlier, self._path])
        for seen in self._remembered():
            entry = entries.setdefault(seen.id, JournalEntry(seen.id))
            entry.observation, entry.forgotten = replace(seen), False
            entry.had_output = seen.phase == Phase.ENDED and self._has_output(seen.id)
        page, size = Journal(), 0
        for _, entry in sorted(entries.items()):
            if not entry.observation:  # It was never started, or its end could not be written.
                continue
            submission = submissions.get(entry.submission, "")
            own = 400 + len(entry.receipt) + 12 * len(entry.observation.detail)
            if len(page.entries) == PAGE_ENTRIES or size + own + len(submission) > MAX_MESSAGE * 0.9:
                yield replace(page, clock=time.time())
                page, size = Journal(), 0
            size += own + len(submission) * (entry.submission not in page.submissions)
            page.entries.append(entry)
            page.submissions[entry.submission] = submission
        yield replace(page, clock=time.time(), is_last=True)

    def make_room(self) -> None:
        """Starts a new file if it is time, with the receipts of what is still running."""
        with contextlib.suppress(OSError):
            if self._path.stat().st_size < FILE_BYTES:
                return
            entries, submissions = _read([self._earlier, self._path], only={seen.id for seen in self._remembered()})
            keys = {entry.submission for entry in entries.values()} & submissions.keys()
            lines = [f"S {key} {submissions[key]}" for key in keys]
            lines += [f"R {one.id} {one.submission} {one.receipt}" for one in entries.values() if one.receipt]
            lines += [f"C {one.id} {one.cancelled}" for one in entries.values() if one.cancelled]
            self._path.replace(self._earlier)
            self._submissions = keys if self._add(lines) else set()

    def _add(self, lines: list[str]) -> bool:
        """Jobs go on without it when the disk is full. The first newline ends a line that was cut short."""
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
                submissions[key] = max(rest, submissions.get(key, ""), key=len)  # One may have been cut short.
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
