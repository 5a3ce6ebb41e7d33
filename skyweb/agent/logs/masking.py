"""Masks secrets in a job's output, including the escaped and encoded forms in which programs print them."""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

MASK = b"***"
MIN_SECRET_LENGTH = 4
# A single line or word of a secret is also masked by itself if it has at least this many characters. Shorter ones are
# mostly punctuation or field names.
MIN_PART_LENGTH = 16
MIN_BASE64_LENGTH = 8
BASE64_PIECE, MAX_TOKEN_LENGTH = 12, 256
BASE64_WIDTHS = (64, 76)  # The line widths of openssl and of base64(1).

_C_ESCAPES = dict(zip("\\'\a\b\x1b\f\n\r\t\v", (rf"\{letter}" for letter in "\\'abEfnrtv"), strict=True))
# Escapes as `html.escape` does. Importing `html` would add a large table to each supervisor's memory.
_IN_HTML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#x27;"})
_URL_SAFE = bytes.maketrans(b"+/", b"-_")


class Masker:
    """Masks secrets in a stream. The result does not depend on how the stream is split into chunks."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = {form.encode(errors="replace") for secret in secrets for form in printed_forms(secret)}
        self._held = b""
        self._masked = 0  # How many leading bytes of `_held` are covered by a mask that was already output.

    def feed(self, data: bytes) -> bytes:
        """Returns the masked output so far. Bytes that could be the start of a secret are held back."""
        if not self._forms:
            return data
        data = self._held + data
        decided = self._first_undecided(data)
        text, done = self._mask(data, self._masked, decided)
        self._held, self._masked = data[decided:], max(0, done - decided)
        return text

    def flush(self) -> bytes:
        held, masked, self._held, self._masked = self._held, self._masked, b"", 0
        return self._mask(held, masked, len(held))[0]

    def whole(self, data: bytes) -> bytes:
        """Masks a complete text that is not part of the stream."""
        return self._mask(data, 0, len(data))[0]

    def _mask(self, data: bytes, done: int, end: int) -> tuple[bytes, int]:
        """Returns `data[done:end]` with one mask for each run of overlapping secrets, and where the last run ends."""
        pieces = []
        for start, stop in sorted(self._spans(data, end)):
            if start >= done:
                pieces += [data[done:start], MASK]
            done = max(done, stop)
        return b"".join([*pieces, data[done:end]]), done

    def _spans(self, data: bytes, end: int) -> Iterator[tuple[int, int]]:
        for form in self._forms:
            at = -1
            while 0 <= (at := data.find(form, at + 1)) < end:
                yield at, at + len(form)

    def _first_undecided(self, data: bytes) -> int:
        """Returns the offset of the longest suffix that more data could turn into a secret."""
        first = len(data)
        for form in self._forms:
            at = max(0, len(data) - len(form) + 1)
            while (at := data.find(form[:1], at, first)) >= 0:
                if form.startswith(data[at:]):
                    first = at
                at += 1
        return first


def printed_forms(secret: str) -> set[str]:
    """Returns every string that is masked for this secret: none if it is shorter than MIN_SECRET_LENGTH."""
    secret = secret.encode(errors="replace").decode()
    text = secret.strip()
    if len(text) < MIN_SECRET_LENGTH:
        return set()
    # The secret as it is, as an unquoted `echo $SECRET` prints it, and with a terminal's CRLF line ends.
    plain = {text, " ".join(text.split()), re.sub("\r?\n", "\r\n", text)}
    encoded = {form for each in {secret, text, " ".join(text.split())} for form in _in_base64(each.encode())}
    escaped = {form for each in plain for form in _escaped(each)}
    # Escaped twice, like a JSON body in a `set -x` line.
    escaped |= {form for each in escaped for form in _quoted(each)}
    # Also mask the secret's long lines and its long runs of letters and digits. Such runs survive any escaping,
    # including kinds that are not listed here.
    parts = {*map(str.strip, text.splitlines()), *re.findall("[A-Za-z0-9]+", text)}
    forms = plain | escaped | encoded | {part for part in parts if len(part) >= MIN_PART_LENGTH}
    return {form for form in forms if len(form) >= MIN_SECRET_LENGTH}


def _quoted(text: str) -> set[str]:
    """Returns the text as it appears inside the string literals of bash, Python and JSON."""
    return {
        text.replace("'", r"'\''"),
        *("".join(_c_escaped(letter, ascii_only) for letter in text) for ascii_only in (False, True)),
        repr(text)[1:-1],
        ascii(text)[1:-1],
        repr(f'{text}"')[1:-2],  # As `repr` shows it in a string that has both kinds of quote.
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
    }


def _escaped(text: str) -> set[str]:
    in_json = json.dumps(text)[1:-1]
    in_urls = {quote(each, safe) for each in (text, in_json) for safe in ("", "/", "!'()*", "!#$%&'()*+,/:;=?@[]")}
    in_urls |= {quote_plus(text), quote_plus(in_json)}
    return {
        *_quoted(text),
        *in_urls,
        *(re.sub("%..", lambda code: code[0].lower(), form) for form in in_urls),
        text.replace("'", "'\"'\"'"),  # shlex.quote.
        re.sub(r'["$`\\]', r"\\\g<0>", text),  # `export -p`.
        re.sub(r"""[ !"$&'()*,;<>?[\\\]^`{|}]|^[#~]|(?<=[:=])~""", r"\\\g<0>", text),  # `printf %q`.
        text.replace("'", "''"),  # YAML and SQL.
        text.replace('"', '""'),  # CSV.
        " ".join(map(_as_traced, text.split())).strip("'"),  # `set -x` of an unquoted variable.
        in_json.replace("/", r"\/"),
        repr(text.encode())[2:-1],
        repr(f'{text}"'.encode())[2:-2],
        text.translate(_IN_HTML),
    }


def _as_traced(word: str) -> str:
    """Quotes a word as bash's `set -x` does."""
    return "'{}'".format(word.replace("'", r"'\''")) if re.search(r"""['"\\|&;()<>!{}*[?\]^$`]|^[#~]""", word) else word


def _c_escaped(letter: str, ascii_only: bool) -> str:
    """Escapes a character as in bash's `$'...'`. bash escapes characters beyond ASCII only in some locales."""
    if letter.isprintable() and (letter.isascii() or not ascii_only):
        return _C_ESCAPES.get(letter, letter)
    return _C_ESCAPES.get(letter) or "".join(rf"\{byte:03o}" for byte in letter.encode())


def _in_base64(data: bytes) -> set[str]:
    alone = [base64.b64encode(each) for each in (data, data + b"\n")]
    forms = {*alone, *(each.rstrip(b"=") for each in alone)}
    forms |= {b"\n".join(re.findall(b".{1,%d}" % width, each)) for each in alone for width in BASE64_WIDTHS}
    # When the secret is encoded as part of longer text, such as `user:TOKEN`, its base64 depends on its offset modulo
    # 3. The characters at each end also depend on the neighbouring bytes, so they are left out.
    for before in range(3):
        first, end = -(-before * 4 // 3), (before + len(data)) * 4 // 3
        forms.add(inner := base64.b64encode(bytes(before) + data)[first:end])
        # Also mask short pieces of the base64, so that a line break at any position leaves only one piece unmasked.
        if len(data) <= MAX_TOKEN_LENGTH:
            starts = {*range(0, len(inner) - BASE64_PIECE, BASE64_PIECE), max(0, len(inner) - BASE64_PIECE)}
            forms |= {inner[start : start + BASE64_PIECE] for start in starts}
    forms |= {form.translate(_URL_SAFE) for form in forms}
    return {form.decode() for form in forms if len(form) >= MIN_BASE64_LENGTH}
