"""Decodes every text file that a user gives to skyweb, and checks text that becomes an environment variable."""

import re

import webencodings  # type: ignore[import-untyped]

from skyweb.spec.limits import MAX_FILE_BYTES, MAX_VARIABLE_BYTES
from skyweb.spec.values import Problem, SpecError

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"


def decode_text(source: bytes, file: str) -> str:
    """Decodes UTF-8, or UTF-16 with a byte-order mark, and converts line ends to LF.

    Raises SpecError for any other encoding, and for text that contains a NUL.
    """
    try:
        text, _ = webencodings.decode(source, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = _line_after(error.object[: error.start].decode(error.encoding))
        message = "this is not UTF-8, or UTF-16 with a byte-order mark; save the file as UTF-8"
        raise SpecError(Problem(message, file, line)) from None
    if "\0" in text:  # UTF-16 with no byte-order mark decodes as UTF-8, with a NUL beside each ASCII letter.
        message = "this has a NUL, as in UTF-16 with no byte-order mark, UTF-32 or binary data; save the file as UTF-8"
        raise SpecError(Problem(message, file, _line_after(text.partition("\0")[0])))
    return _normalize_lines(text)


def read_text(source: str | bytes, file: str) -> str:
    """Like `decode_text`, but also accepts decoded text, and refuses a file over MAX_FILE_BYTES."""
    if len(source if isinstance(source, bytes) else source.encode(errors="replace")) > MAX_FILE_BYTES:
        raise SpecError(Problem(f"the file is over {MAX_FILE_BYTES:,} bytes; move code and data to the workdir", file))
    return decode_text(source, file) if isinstance(source, bytes) else _normalize_lines(source)


def trim_secret(text: str) -> str:
    """Removes the final line break that `echo` or an editor adds. A multi-line value, such as a PEM key, keeps it."""
    return text if "\n" in text.rstrip("\n") else text.rstrip("\n")


def unfit_for_exec(name: str, value: str) -> str | None:
    """The reason why this cannot be an environment variable of a process, or None if it can."""
    if reason := unfit_text(value):
        return reason
    if len(f"{name}={value}\0".encode()) > MAX_VARIABLE_BYTES:
        return f"a variable holds at most {MAX_VARIABLE_BYTES:,} bytes; pass this one as a file"
    return None


def unfit_text(text: str) -> str | None:
    """The reason why this text cannot be stored or passed to a process, or None if it can."""
    if re.search("[\0\ud800-\udfff]", text):
        return "this holds a NUL or a character that is not valid Unicode; remove it, or use base64"
    return None


def _normalize_lines(text: str) -> str:
    # CR CR LF is a CRLF that was converted twice. It counts as one newline: a blank line would break a `\` in a script.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text)
    # Concatenating files leaves byte-order marks at the start of lines, and Windows' `copy` appends a Ctrl-Z.
    return re.sub("(?m)^\ufeff+", "", text).removesuffix("\x1a")


def _line_after(prefix: str) -> int:
    """The line number of the character that follows `prefix`."""
    return _normalize_lines(prefix).count("\n") + 1
