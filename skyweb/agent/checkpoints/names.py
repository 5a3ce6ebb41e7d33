"""What a file's name and first bytes say about how a job writes it."""

import re

_CHECKPOINT = re.compile(
    r"(?i)(checkpoint|ckpt|model|optim|weights|shard)(?!.*\.(csv|tsv|jsonl|ndjson)$)"
    r"|\.(pt|pth|safetensors|msgpack|keras|distcp|gguf|onnx|pkl|pickle|json|npz|zip)$"
)
_CHECKPOINT_FOLDER = re.compile(r"(?i)((checkpoint|ckpt|step|epoch|iter)\D*)?\d+\D*")
_TEMPORARY = re.compile(r"(?i)(^|[^a-z])(tmp|temp|part|partial|incomplete|scratch)|\.new$|~$")
_NUMBER = re.compile(r"\d+")
_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_SUFFIX = re.compile(r"-(wal|shm|journal)$")


def is_checkpoint(name: str) -> bool:
    """Whether the file is of a kind that is useless until it is complete."""
    return bool(_CHECKPOINT.search(name.rpartition("/")[2]))


def checkpoint_folder(name: str) -> str:
    """Returns the outermost folder around `name` that is named like one checkpoint, such as `checkpoint-500`, or ""."""
    parts = name.split("/")[:-1]
    depth = next((depth for depth, part in enumerate(parts, 1) if _CHECKPOINT_FOLDER.fullmatch(part)), 0)
    return "/".join(parts[:depth])


def is_temporary(name: str) -> bool:
    return bool(_TEMPORARY.search(name))


def family(name: str) -> str:
    """Returns the name without its numbers. The same file of two checkpoints has the same family."""
    return _NUMBER.sub("#", name)


def numbers(name: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(name)]


def is_database(name: str, head: bytes) -> bool:
    """Whether the file is SQLite's, which recovers from a copy of its files at any instant."""
    return head.startswith(_SQLITE_HEADER) or bool(_SQLITE_SUFFIX.search(name))


def is_text(head: bytes) -> bool:
    """Whether the first bytes of a file could be those of a log."""
    return not head or (b"\0" not in head and (b"\n" in head or b"\r" in head))
