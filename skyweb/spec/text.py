"""Text files as editors save them, and `.env` files."""

import codecs
import re

from skyweb.spec.limits import MAX_FILE_BYTES, MAX_VARIABLE_BYTES
from skyweb.spec.values import Problem, SpecError

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


def decode_text(source: bytes, file: str) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark. Every line of the result ends in LF."""
    encoding = _encoding(source)
    try:
        return _tidy(source.decode(encoding))
    except UnicodeDecodeError as error:
        line = _tidy(source[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise SpecError(Problem("this is not UTF-8 or UTF-16 text; save the file as UTF-8", file, line)) from None


def read_text(source: str | bytes, file: str) -> str:
    """Like `decode_text`, within the limit on a file's size."""
    if len(source if isinstance(source, bytes) else source.encode(errors="replace")) > MAX_FILE_BYTES:
        raise SpecError(Problem(f"the file is over {MAX_FILE_BYTES:,} bytes; move code and data to the workdir", file))
    return decode_text(source, file) if isinstance(source, bytes) else _tidy(source)


def trim_secret(text: str) -> str:
    """`echo` and editors add a line break to a token, but a key of several lines needs its last one."""
    return text if "\n" in text.rstrip("\n") else text.rstrip("\n")


def unfit_for_exec(name: str, value: str) -> str | None:
    """Why a process could not be given this variable, if it could not."""
    if reason := unfit_text(value):
        return reason
    if len(f"{name}={value}\0".encode()) > MAX_VARIABLE_BYTES:
        return f"a variable holds at most {MAX_VARIABLE_BYTES:,} bytes; pass this one as a file"
    return None


def unfit_text(text: str) -> str | None:
    if re.search("[\0\ud800-\udfff]", text):
        return "this holds a NUL or a character that is not valid Unicode; remove it, or use base64"
    return None


def _encoding(source: bytes) -> str:
    if source.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows as the zero byte beside each ASCII character.
    even, odd = source[0::2].count(0), source[1::2].count(0)
    if max(even, odd) * 8 > len(source):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _tidy(text: str) -> str:
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves byte order marks at the start of lines; DOS tools end a file with Ctrl-Z.
    return re.sub("(?m)^\ufeff+", "", text).removesuffix("\x1a")
