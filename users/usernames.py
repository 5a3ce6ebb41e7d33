"""What a username may be, and which username stands for a name that an identity provider gives."""

import hashlib
import re
import unicodedata

MAX_LENGTH = 150
# A slash would break URLs, and spaces and commas separate the names in a list. `~` marks the names that skyweb makes.
PUNCTUATION = "_.@+-'\\|#:=$"
RULE = (
    f"username: use 1 to {MAX_LENGTH} letters, digits and `{PUNCTUATION}`, with a letter or digit first, and no spaces."
)
# Letters and marks that are drawn as nothing, with which two names would look the same.
INVISIBLE = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
DIGEST_LENGTH = 16
DIGEST_SUFFIX = re.compile(rf"~[0-9a-f]{{{DIGEST_LENGTH}}}\Z")


def is_valid(name: str) -> bool:
    """A name made by `with_digest` is valid, so that an export can be imported."""
    starts_well = re.match(r"\w", name) is not None
    return starts_well and len(name) <= MAX_LENGTH and all(map(_is_allowed, DIGEST_SUFFIX.sub("", name)))


def nearest_valid(name: str) -> str:
    """Returns a valid username that resembles the name, and leaves room for a suffix."""
    text = "".join(char if _is_allowed(char) else " " for char in unicodedata.normalize("NFKC", name))
    return re.sub(r"^\W+", "", "-".join(text.split()))[:100] or "user"


def with_digest(name: str) -> str:
    """Returns a valid username that no other name gives, such as `Ada-King~c8c0...` for `Ada King`."""
    digest = hashlib.sha256(_identity(name).encode()).hexdigest()
    return f"{nearest_valid(name)}~{digest[:DIGEST_LENGTH]}"


def is_same(name: str, other: str) -> bool:
    """Returns whether two names differ at most in case. `fold` also equates look-alikes, such as `ß` and `ss`."""
    return _identity(name) == _identity(other)


def _identity(name: str) -> str:
    # `isascii` tells the Kelvin sign from K, which normalizing would not.
    composed = unicodedata.normalize("NFC", name)
    return f"{name.isascii()} {composed.lower()} {composed.upper()}"


def _is_allowed(char: str) -> bool:
    # The category M has the vowel signs and accents that many scripts need.
    return char in PUNCTUATION or (unicodedata.category(char)[0] in "LMN" and not INVISIBLE.match(char))
