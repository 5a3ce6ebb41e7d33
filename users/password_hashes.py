"""Password hashes that were made elsewhere. One is kept until its user's next sign-in, which replaces it."""

import re
from typing import Any

from django.contrib.auth.hashers import Argon2PasswordHasher, BasePasswordHasher
from passlib.registry import get_crypt_handler

from skyweb.base.errors import Refused

SCHEMES = ("bcrypt", "sha256_crypt", "sha512_crypt", "apr_md5_crypt", "ldap_sha1", "des_crypt")  # SkyPilot's.
# Any stranger can have a hash checked, so none may take more than a second or two. bcrypt's is an exponent.
MOST_ROUNDS = {"bcrypt": 14, "sha256_crypt": 1_000_000, "sha512_crypt": 1_000_000}
MOST_FOR_ARGON2 = {"memory_cost": 256 << 10, "time_cost": 10, "parallelism": 16}
MAX_PASSWORD = 255
MAX_STORED = 128  # Django's column.

_ARGON2 = re.compile(r"\$argon2(id|i|d)\$v=19\$m=[0-9]+,t=[0-9]+,p=[0-9]+\$[A-Za-z0-9+/]{11,}\$[A-Za-z0-9+/]{22,}")
_KNOWN_START = re.compile(r"\$(2[abxy]?|5|6|apr1|argon2(id|i|d))\$|\{SHA\}")
# How crypt(3), LDAP, Django and Werkzeug name a scheme, then a salt and a digest. In /etc/shadow, ! locks one.
_ANY_SCHEME = re.compile(
    r"!*(\$[A-Za-z0-9-]{1,20}[$,]|\{[A-Z0-9.-]{3,20}\}"
    r"|(argon2|bcrypt|crypt|md5|pbkdf2|scrypt|sha1)(_sha[0-9]+)?[$:])"
    r"[A-Za-z0-9./+=,:${}_-]{22,}"
)
_DES = re.compile(r"[./0-9A-Za-z]{12}[.26AEIMQUYcgkosw]")  # The last letter holds only four bits.
_WORD = re.compile(r"[A-Za-z][a-z]*[0-9]*")  # As people make passwords. One such hash in 50,000 looks so.
_BARE_DIGEST = re.compile(r"(?i)[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}|[0-9a-f]{128}")


class ImportedHasher(BasePasswordHasher):
    """Checks `crypt$HASH`, for a hash of one of SCHEMES. It makes none."""

    algorithm = "crypt"

    def verify(self, password: str, encoded: str) -> bool:
        hashed = encoded.partition("$")[2]
        if len(password) > MAX_PASSWORD:  # Some schemes hash all of it in every round.
            return False
        try:
            scheme, secret = _scheme_of(hashed), password.encode()
            # bcrypt has always read 72 bytes, but its library now refuses more.
            return scheme.verify(secret[:72] if scheme.name == "bcrypt" else secret, hashed)
        except ValueError:
            return False


def is_hash(text: str) -> bool:
    """Of any scheme that names itself. Such a text is never a password."""
    return bool(_ANY_SCHEME.fullmatch(text))


def holds_hash(text: str) -> bool:
    """Also one that was cut short, or has picked up a quote or another stray character."""
    return bool(_ANY_SCHEME.search(text[:MAX_PASSWORD]) or _KNOWN_START.match(text))


def may_be_des(text: str) -> bool:
    """Such a hash names no scheme, so it could as well be a password."""
    return bool(_DES.fullmatch(text)) and not _WORD.fullmatch(text)


def may_be_digest(text: str) -> bool:
    """Generated passwords look the same."""
    return bool(_BARE_DIGEST.fullmatch(text))


def to_stored(hashed: str, field: str) -> str:
    """What goes into a user's `password`."""
    try:
        if _ARGON2.fullmatch(bare := hashed.removeprefix("argon2")):
            stored = f"argon2{bare}"
            costs = Argon2PasswordHasher().decode(stored)
            is_costly = any(costs[name] > most for name, most in MOST_FOR_ARGON2.items())
        else:
            stored, scheme = f"{ImportedHasher.algorithm}${hashed}", _scheme_of(hashed)
            parsed = scheme.from_string(hashed)
            # passlib also reads a salt alone, and does not measure an LDAP digest.
            if not parsed.checksum or (scheme.name == "ldap_sha1" and len(parsed.checksum) != 28):
                raise ValueError("it has no digest")
            is_costly = scheme.name in MOST_ROUNDS and parsed.rounds > MOST_ROUNDS[scheme.name]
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
    """As other programs write it. Empty if there is no password."""
    algorithm, _, rest = stored.partition("$")
    return {"argon2": f"${rest}", ImportedHasher.algorithm: rest}.get(algorithm, "")


def _scheme_of(hashed: str) -> Any:
    for scheme in map(get_crypt_handler, SCHEMES):
        if scheme.identify(hashed):
            return scheme
    raise ValueError("it is of no known scheme")
