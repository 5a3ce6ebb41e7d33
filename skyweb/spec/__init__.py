"""Parses task, pipeline, group and pool files into plain dataclasses. Nothing here reads the disk or needs Django."""

from importlib import import_module
from typing import TYPE_CHECKING

from skyweb.spec.limits import MAX_FILE_BYTES, MAX_JOBS
from skyweb.spec.values import REDACTED, Overrides, Parsed, Problem, Spec, SpecError

if TYPE_CHECKING:
    from skyweb.spec.env_file import read_env_file
    from skyweb.spec.keys import json_schema
    from skyweb.spec.parser import parse
    from skyweb.spec.quantities import parse_accelerator, parse_duration
    from skyweb.spec.text import decode_text
else:
    # These names are imported on first use, so that commands which read no task file do not load PyYAML.
    _MODULES = {
        "decode_text": "text",
        "json_schema": "keys",
        "parse": "parser",
        "parse_accelerator": "quantities",
        "parse_duration": "quantities",
        "read_env_file": "env_file",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = [
    "MAX_FILE_BYTES", "MAX_JOBS", "REDACTED", "Overrides", "Parsed", "Problem", "Spec", "SpecError",
    "decode_text", "json_schema", "parse", "parse_accelerator", "parse_duration", "read_env_file",
]  # fmt: skip
