"""Importing and exporting users with password hashes, as in SkyPilot's export."""

import base64
import csv
import io

import pytest
from django.contrib.auth.hashers import make_password
from django.test import Client
from passlib import hash as schemes

from users.models import AuditEntry, User

PASSWORD = "sésame, open up"
HASHES = {
    "bcrypt": schemes.bcrypt.using(rounds=4).hash(PASSWORD),
    "bcrypt of htpasswd": schemes.bcrypt.using(rounds=4, ident="2y").hash(PASSWORD),
    "sha256_crypt": schemes.sha256_crypt.using(rounds=1000).hash(PASSWORD),
    "sha512_crypt": schemes.sha512_crypt.using(rounds=1000).hash(PASSWORD),
    "apr_md5_crypt": schemes.apr_md5_crypt.hash(PASSWORD),
    "ldap_sha1": schemes.ldap_sha1.hash(PASSWORD),
    "des_crypt": schemes.des_crypt.hash(PASSWORD),
    "argon2": schemes.argon2.using(memory_cost=64, rounds=1, parallelism=1).hash(PASSWORD),
}
BCRYPT, DES = HASHES["bcrypt"], HASHES["des_crypt"]


def file_of(*cells, column="password"):
    rows = [f'guest{number},"{cell}",admin' for number, cell in enumerate(cells)]
    return "\n".join([f"username,{column},role", *rows]).encode()


def signs_in(name, password):
    reply = Client().post("/api/v1/login", {"username": name, "password": password}, "application/json")
    assert reply.status_code in (200, 401)
    return reply.status_code == 200


def stored(name):
    return User.objects.get(username=name).password


@pytest.mark.parametrize("column", ["password", "password_hash"])
@pytest.mark.parametrize("scheme", HASHES)
def test_people_keep_their_passwords_and_the_hash_is_none(team, scheme, column):
    team.admin("POST", "/users.csv", file_of(HASHES[scheme], column=column))
    assert not signs_in("guest0", HASHES[scheme]) and not signs_in("guest0", stored("guest0"))
    assert signs_in("guest0", PASSWORD)
    assert stored("guest0").startswith("md5$")  # These tests use the fast MD5 hasher.
    assert signs_in("guest0", PASSWORD) and not signs_in("guest0", HASHES[scheme])


def test_the_first_sign_in_keeps_its_session(team, client):
    team.admin("POST", "/users.csv", file_of(BCRYPT))
    client.post("/login/", {"username": "guest0", "password": PASSWORD})
    assert client.get("/api/v1/me").json()["username"] == "guest0"


def test_rehashing_does_not_undo_a_reset(team):
    team.admin("POST", "/users.csv", file_of(BCRYPT))
    signing_in = User.objects.get(username="guest0")
    team.admin("PUT", "/users/guest0/password", {"password": "quite some new words"})
    signing_in.check_password(PASSWORD)
    assert signs_in("guest0", "quite some new words") and not signs_in("guest0", PASSWORD)


def test_a_password_longer_than_bcrypt_reads_still_works(team):
    long = "é" + "long words " * 10
    team.admin("POST", "/users.csv", file_of(schemes.bcrypt.using(rounds=4).hash(long.encode()[:72])))
    assert signs_in("guest0", long) and not signs_in("guest0", long[:-1])


def test_no_guess_breaks_the_check_or_makes_it_slow(team, monkeypatch):
    team.admin("POST", "/users.csv", file_of(*HASHES.values()))
    assert not any(user.check_password(guess) for user in User.objects.all() for guess in ("", "a\0b"))
    monkeypatch.setattr(schemes.sha512_crypt, "verify", None)  # Its cost grows with the password's length.
    assert not signs_in("guest3", "x" * 4096)


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        (BCRYPT.replace("$04$", "$31$"), "too costly"),
        (HASHES["sha256_crypt"].replace("=1000$", "=999999999$"), "too costly"),
        (HASHES["sha512_crypt"].replace("=1000$", "=1000001$"), "too costly"),
        (HASHES["argon2"].replace("m=64", "m=4000000"), "too costly"),
        (HASHES["argon2"].replace("t=1", "t=4000000"), "too costly"),
        (HASHES["argon2"].replace("p=1", "p=4000"), "too costly"),
        (BCRYPT[:-1], "is damaged, or"),
        (f"'{BCRYPT}'", "is damaged, or"),
        (f"\u200b{BCRYPT}", "is damaged, or"),
        (BCRYPT[:12], "is damaged, or"),
        (BCRYPT[:29], "is damaged, or"),
        (HASHES["argon2"].rpartition("$")[0], "is damaged, or"),
        ("{SHA}cut-short", "is damaged, or"),
        ("!" + HASHES["sha512_crypt"], "is damaged, or"),
        (schemes.md5_crypt.hash(PASSWORD), "is damaged, or"),
        (schemes.ldap_salted_sha1.hash(PASSWORD), "is damaged, or"),
        (schemes.pbkdf2_sha256.using(rounds=1).hash(PASSWORD), "is damaged, or"),
        (schemes.django_pbkdf2_sha256.using(rounds=1).hash(PASSWORD), "is damaged, or"),
        (schemes.phpass.using(rounds=7).hash(PASSWORD), "is damaged, or"),
        ("$y$j9T$F5Jx5fExrKuPp53xLKQ..1$X3DX6M94c7o.9agCG9G317fhZg9SqC.5i5rd.RhAtQ7", "is damaged, or"),
        ("scrypt:32768:8:1$saltsaltsalt$" + "0f" * 64, "is damaged, or"),
    ],
    ids=lambda value: value[:3],  # Leaves out the salt, which differs between test processes.
)
def test_a_hash_that_cannot_be_taken_is_refused_and_not_quoted(team, cell, complaint):
    detail = team.admin("POST", "/users.csv", file_of(cell), 400)
    assert "row 2: password: " in detail and complaint in detail and cell not in detail


@pytest.mark.parametrize(
    "password",
    [
        "$ave the 2 $ilver $poons",
        "$money$talks",
        "{curly}braces",
        "Summer2024abd",
        "cryptography:is-a-rather-long-word",
    ],
)
def test_a_password_with_such_signs_is_still_a_password(team, password):
    assert team.admin("POST", "/users.csv", file_of(password))["warnings"] == []
    assert signs_in("guest0", password)


@pytest.mark.parametrize("password", ["correcthorses", "Sunflower2026", "tangerine1232"])
@pytest.mark.parametrize("others", [[], ["some plain words"]])
def test_a_word_as_long_as_a_des_hash_is_a_password(team, password, others):
    assert team.admin("POST", "/users.csv", file_of(password, *others))["warnings"] == []
    assert signs_in("guest0", password)


def test_a_cell_that_could_be_either_is_never_taken_silently(team):
    assert "password_hash" in team.admin("POST", "/users.csv", file_of(DES, "some plain words"), 400)
    digest = "5f4dcc3b5aa765d61d8327deb882cf99"
    warnings = team.admin("POST", "/users.csv", file_of(DES, BCRYPT, digest))["warnings"]
    assert "Row 2" in warnings[0] and "taken as a DES hash" in warnings[0]
    assert "Row 4" in warnings[1] and "taken as the password" in warnings[1]
    assert signs_in("guest0", PASSWORD) and signs_in("guest2", digest)


def test_a_row_has_one_password_and_a_service_account_none(team):
    for row, complaint in [
        (f"guest,some plain words,{BCRYPT},no", "Keep one"),
        (f"guest,,{BCRYPT},yes", "a service account has none"),
        ("guest,,some plain words,no", "password_hash: "),
    ]:
        source = f"username,password,password_hash,service_account\n{row}".encode()
        assert complaint in team.admin("POST", "/users.csv", source, 400)


def test_hashes_do_not_count_as_passwords_to_hash(team):
    assert len(team.admin("POST", "/users.csv", file_of(*[BCRYPT] * 101))["created"]) == 101


def test_a_hash_is_refused_as_a_new_password(team):
    assert "import" in team.admin("POST", "/users", {"username": "guest", "password": BCRYPT}, 400)
    assert "import" in team.admin("PUT", "/users/owner/password", {"password": BCRYPT}, 400)


@pytest.mark.parametrize("scheme", sorted(HASHES.keys() - {"des_crypt"}))
def test_a_hash_that_was_stored_as_the_password_signs_nobody_in(team, scheme):
    User.objects.filter(username="owner").update(password=make_password(HASHES[scheme]))
    assert not signs_in("owner", HASHES[scheme])


def test_two_users_with_one_hash_are_not_taken_for_each_other(team, settings):
    settings.PASSWORD_HASHERS = settings.PASSWORD_HASHERS[1:]
    team.admin("POST", "/users.csv", file_of(*[make_password(PASSWORD)] * 2))
    headers = {"Authorization": "Basic " + base64.b64encode(f"guest1:{PASSWORD}".encode()).decode()}
    names = [Client().get("/sky/api/health", headers=headers).json()["user"]["name"] for _ in range(2)]
    assert names == ["guest1", "guest1"]


def test_a_round_trip_keeps_passwords(team, settings):
    settings.PASSWORD_HASHERS = settings.PASSWORD_HASHERS[1:]
    team.admin("POST", "/users.csv", file_of(PASSWORD, BCRYPT, DES, ""))
    assert b"$" not in team.admin("GET", "/users.csv")
    team.owner("GET", "/users.csv?password_hashes=true", expect=403)
    reply = team.admin.browser().get("/api/v1/users.csv?password_hashes=true")
    assert "no-store" in reply["Cache-Control"]
    assert AuditEntry.objects.filter(action="user.export").latest("id").detail == "with password hashes"
    lines = [line for line in reply.content.decode("utf-8-sig").splitlines() if line.startswith(("username", "guest"))]
    exported = [row["password_hash"] for row in csv.DictReader(io.StringIO("\n".join(lines)))]
    assert exported[0].startswith("$argon2id$") and exported[1:] == [BCRYPT, DES, ""]
    for number in range(4):
        team.admin("DELETE", f"/users/guest{number}")
    team.admin("POST", "/users.csv", "\n".join(lines).encode())
    assert [signs_in(f"guest{number}", PASSWORD) for number in range(4)] == [True, True, True, False]
