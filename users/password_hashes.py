"""Recognises and checks imported password hashes. An imported hash is replaced at its user's next sign-in."""

import re
from typing import Any

from django.contrib.auth.hashers import Argon2PasswordHasher, BasePasswordHasher
from passlib.registry import get_crypt_handler

from skyweb.base.errors import Refused

# passlib's names for the hash schemes that SkyPilot's server accepts, and that can be imported from it.
SCHEMES = ("bcrypt", "sha256_crypt", "sha512_crypt", "apr_md5_crypt", "ldap_sha1", "des_crypt")
# The highest costs that an imported hash may have. Anyone can trigger a check by trying to sign in, so each must take
# only a second or two. bcrypt's limit is an exponent (2**14 rounds), and `memory_cost` is in KiB.
MAX_ROUNDS = {"bcrypt": 14, "sha256_crypt": 1_000_000, "sha512_crypt": 1_000_000}
MAX_ARGON2_COSTS = {"memory_cost": 256 << 10, "time_cost": 10, "parallelism": 16}
MAX_PASSWORD = 255
MAX_STORED = 128  # The length of Django's `password` column.

_ARGON2 = re.compile(r"\$argon2(id|i|d)\$v=19\$m=[0-9]+,t=[0-9]+,p=[0-9]+\$[A-Za-z0-9+/]{11,}\$[A-Za-z0-9+/]{22,}")
_KNOWN_START = re.compile(r"\$(2[abxy]?|5|6|apr1|argon2(id|i|d))\$|\{SHA\}")
# A scheme's name as crypt(3), LDAP, Django or Werkzeug writes it, then a salt and a digest. A leading ! marks a locked
# account in /etc/shadow.
_ANY_SCHEME = re.compile(
    r"!*(\$[A-Za-z0-9-]{1,20}[$,]|\{[A-Z0-9.-]{3,20}\}"
    r"|(argon2|bcrypt|crypt|md5|pbkdf2|scrypt|sha1)(_sha[0-9]+)?[$:])"
    r"[A-Za-z0-9./+=,:${}_-]{22,}"
)
# 13 characters, of which the last has only 16 possible values.
_DES = re.compile(r"[./0-9A-Za-z]{12}[.26AEIMQUYcgkosw]")
# A typical password: a word, then digits. Only one DES hash in 50,000 has this form.
_WORD = re.compile(r"[A-Za-z][a-z]*[0-9]*")
_BARE_DIGEST = re.compile(r"(?i)[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{128}")


class ImportedHasher(BasePasswordHasher):
    """Verifies a stored `crypt$HASH`, where HASH is of one of SCHEMES. It never creates a hash."""

    algorithm = "crypt"

    def verify(self, password: str, encoded: str) -> bool:
        hashed = encoded.partition("$")[2]
        if len(password) > MAX_PASSWORD:  # Some schemes rehash the whole password in each round, which is slow.
            return False
        try:
            scheme, secret = _scheme_of(hashed), password.encode()
            # bcrypt uses only the first 72 bytes, and its library raises an error if given more.
            return scheme.verify(secret[:72] if scheme.name == "bcrypt" else secret, hashed)
        except ValueError:
            return False


def is_hash(text: str) -> bool:
    """Whether the text is a hash that names its scheme, as `$2b$...` does. No such text is accepted as a password.

    Otherwise, if an import mistook a hash for a password, anyone who had the CSV file could sign in by typing the hash.
    """
    return bool(_ANY_SCHEME.fullmatch(text))


def contains_hash(text: str) -> bool:
    """Like `is_hash`, but also true for a hash that is truncated or has a stray character, such as a quote."""
    return bool(_ANY_SCHEME.search(text[:MAX_PASSWORD]) or _KNOWN_START.match(text))


def may_be_des(text: str) -> bool:
    """Whether the text could be a DES hash. DES hashes name no scheme, so the text could also be a password."""
    return bool(_DES.fullmatch(text)) and not _WORD.fullmatch(text)


def may_be_digest(text: str) -> bool:
    """Whether the text could be a bare hex digest. A generated password can look the same."""
    return bool(_BARE_DIGEST.fullmatch(text))


def to_stored(hashed: str, field: str) -> str:
    """Converts a hash to the form stored in `User.password`. Refuses one that is malformed or too slow to check."""
    try:
        if _ARGON2.fullmatch(bare := hashed.removeprefix("argon2")):
            stored = f"argon2{bare}"
            costs = Argon2PasswordHasher().decode(stored)
            is_costly = any(costs[name] > limit for name, limit in MAX_ARGON2_COSTS.items())
        else:
            stored, scheme = f"{ImportedHasher.algorithm}${hashed}", _scheme_of(hashed)
            parsed = scheme.from_string(hashed)
            # passlib accepts a salt with no digest, and does not check the length of an LDAP digest.
            if not parsed.checksum or (scheme.name == "ldap_sha1" and len(parsed.checksum) != 28):
                raise ValueError("it has no digest")
            is_costly = scheme.name in MAX_ROUNDS and parsed.rounds > MAX_ROUNDS[scheme.name]
        if len(stored) > MAX_STORED and not is_costly:
            raise ValueError("it is too long")
    except ValueError:
        raise Refused(
            f"{field}: this hash is damaged, or is not one of argon2, {', '.join(SCHEMES)}."
            " Give the password itself, or leave the cell empty and reset it later."
        ) from None
    if is_costly:
        raise Refused(f"{field}: this hash is too costly to check. Leave the cell empty, and reset the password later.")
    return stored


def from_stored(stored: str) -> str:
    """Converts `User.password` to a standard hash, without Django's prefix. Returns "" if the user has no password."""
    algorithm, _, rest = stored.partition("$")
    return {"argon2": f"${rest}", ImportedHasher.algorithm: rest}.get(algorithm, "")


def _scheme_of(hashed: str) -> Any:
    for scheme in map(get_crypt_handler, SCHEMES):
        if scheme.identify(hashed):
            return scheme
    raise ValueError("it is of no known scheme")
