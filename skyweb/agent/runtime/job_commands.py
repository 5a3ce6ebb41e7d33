"""Writes the programs that skyweb gives to jobs, in `WorkerSettings.commands`."""

from pathlib import Path


def install(path: Path, content: bytes) -> None:
    """A running copy keeps its own file, since a new one is renamed into place."""
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f".{path.name}.new")).write_bytes(content)
        draft.chmod(0o755 if content.startswith(b"#!") else 0o644)
        draft.replace(path)
