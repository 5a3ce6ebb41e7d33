"""Turns output that was written for a terminal into plain text."""

import re

# CSI sequences (colours, cursor moves), OSC sequences (window titles, link targets) and character set selection.
ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()].)")


def strip_escapes(text: str) -> str:
    return ESCAPES.sub("", text)


def plain_text(output: bytes) -> str:
    """Decodes `output` without its escape sequences, and keeps only the last state of each progress bar."""
    lines = strip_escapes(output.decode(errors="replace")).replace("\0", "").split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
