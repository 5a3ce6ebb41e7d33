"""Reads task files and other input files. The parser is imported on first use, since most commands need no YAML."""

from pathlib import Path
from typing import TYPE_CHECKING

from skyweb.client.errors import ClientError

if TYPE_CHECKING:
    from skyweb.spec import Overrides, Parsed


class TaskFile:
    def __init__(self, source: str | bytes, name: str = "task.yaml") -> None:
        """`source` is the YAML text, not a path. `name` is the file name that messages show."""
        self.source = source.encode(errors="surrogatepass") if isinstance(source, str) else source
        self.name = name

    @classmethod
    def read(cls, path: str | Path) -> "TaskFile":
        return cls(read_input(path), str(path))

    @classmethod
    def for_command(cls, command: str) -> "TaskFile":
        import yaml

        task = {"name": "sky-cmd", "run": command}
        return cls(yaml.safe_dump(task, allow_unicode=True, width=1_000_000).encode(), "command")


def parse_task(task: TaskFile, overrides: "Overrides | None" = None, *, as_pool: bool = False) -> "Parsed":
    from skyweb.spec import Overrides, parse

    return parse(task.source, task.name, overrides or Overrides(), as_pool=as_pool)


def local_path(written: str | Path) -> Path:
    try:
        return Path(written).expanduser()
    except RuntimeError:  # The path starts with `~name`, and this machine has no such user.
        return Path(written)


def read_text(path: str) -> str:
    """Reads and decodes a text file. Raises SpecError if it is over MAX_FILE_BYTES."""
    from skyweb.spec import text

    return text.read_text(read_input(path), path)


def read_input(path: str | Path) -> bytes:
    """Reads at most MAX_FILE_BYTES + 1 bytes, which is enough for the parser to refuse an oversized file."""
    from skyweb.spec import MAX_FILE_BYTES

    try:
        with local_path(path).open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ClientError(f"Cannot read {path}: {error.strerror}.") from None
