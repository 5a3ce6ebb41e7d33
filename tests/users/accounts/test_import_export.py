"""Importing and exporting users as CSV."""

import csv
import io

import pytest

from users.accounts import import_export
from users.models import User

CLEAN = 'username,password,role,email\nélève,"long, with; signs",viewer,e@example.org\nguest,,admin,\n'
SEMICOLONS = 'username;password;role;email\nélève;"long, with; signs";viewer;e@example.org\nguest;;admin;\n'
SAVED_AS = {
    "clean": CLEAN.encode(),
    "bom-crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac": CLEAN.replace("\n", "\r").encode(),
    "utf-16-tabs": SEMICOLONS.replace(";", "\t").replace("with\t", "with;").encode("utf-16"),
    "semicolons": SEMICOLONS.encode(),
    "sep-line": f"sep=;\n{SEMICOLONS}".encode(),
    "title": f"Username;;;\nThe team, as of May;;;\n;;;\n{SEMICOLONS};;;\n\n".encode(),
    "headings": CLEAN.replace("username,password,role,email", " User Name ,PASSWORD,Role,E-mail").encode(),
    "spaces": CLEAN.replace(",viewer,", " ,  Viewer\u00a0, ").replace("\nguest", "\n\n  guest ").encode(),
    "order": ',role,email,username,password,\n,viewer,e@example.org,élève,"long, with; signs"\n,admin,,guest'.encode(),
    "joined": CLEAN.replace("guest", "\ufeffusername,password,role,email\nguest").encode(),
}


def imported():
    return User.objects.exclude(username__in=["admin", "owner", "teammate", "outsider", "viewer"]).order_by("id")


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_imports_the_same_however_it_was_saved(team, form):
    assert team.admin("POST", "/users.csv", SAVED_AS[form], 201)["created"] == ["élève", "guest"]
    first, second = imported()
    assert (first.role, first.email, first.check_password("long, with; signs")) == ("viewer", "e@example.org", True)
    assert (second.role, second.email, second.has_password) == ("admin", "", False)
    assert [workspace.name for workspace in second.workspaces.all()] == ["default"]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("bad name,,user", "row 5: username: use 1 to 150"),
        (",some hidden words,user", "row 5: username"),
        ("late,hidden,user", "row 5: password: This password is too short"),
        ("late,user,some hidden words", "row 5: role: choose"),
        ("late,some hidden, words,user", "row 5: it has more cells than the header"),
        ('late,"some hidden words,user\nlater,,user', 'row 5 has a stray or unclosed "'),
        ("EARLY,,user", "row 5: the name EARLY is also in row 3"),
        ("Owner,,user", "row 5: the name Owner is taken"),
    ],
)
def test_a_bad_row_is_named_by_number_and_nobody_is_added(team, row, complaint):
    source = f"The team\nusername,password,role\nearly,,user\n\n{row}\n".encode()
    detail = team.admin("POST", "/users.csv?file_name=team.csv", source, 400)
    assert f"team.csv: {complaint}" in detail
    assert "hidden" not in detail
    assert not imported()


def test_a_file_that_is_no_list_of_users_is_explained(team):
    for source, complaint in [
        (b"", "It needs a header row"),
        (b"guest,some long words,user\nother,more long words,viewer\n", "It needs a header row"),
        (b"The team\nUser;Password;E-mail\nguest;;\n", "the header in row 2 has no `username` column"),
        (b"login\nguest\n", "has no `username` column"),
        (b"username\n", "has 0 users"),
        (b"User name,username\na,b\n", "two columns for username"),
        (b"username,active\nguest,maybe\n", "row 2: active: write yes or no"),
        (b"PK\x03\x04\x14\0", "is a workbook"),
        ("username\nélève\n".encode("cp1252"), "at line 2. In Excel, use Save As and choose “CSV UTF-8”"),
        (b"username\nla\0te\n", "is not UTF-8 text, at line 2"),
        (b"username\n" + b"a\n" * 5001, "from 1 to 5,000"),
    ]:
        assert complaint in team.admin("POST", "/users.csv", source, 400)
    assert "Split it" in team.admin("POST", "/users.csv", b"x" * (1 << 20) + b"x", 413)


def test_a_misspelt_column_is_reported(team):
    warnings = team.admin("POST", "/users.csv", b"username,pasword\nguest,some long words\n")["warnings"]
    assert warnings[0] == "The column 'pasword' was ignored."
    assert warnings[1].startswith("No password for 1 user")


def test_hashing_is_bounded_in_count_and_in_time(team, monkeypatch):
    rows = [f"guest{number},some long words\n" for number in range(101)]
    assert "at most 100" in team.admin("POST", "/users.csv", "".join(["username,password\n", *rows]).encode(), 413)
    monkeypatch.setattr(import_export, "HASHING_SECONDS", -1)
    assert "too busy" in team.admin("POST", "/users.csv", CLEAN.encode(), 413)
    assert not imported()


def test_an_export_has_no_formula_or_hash_and_imports_again(team):
    team.admin("POST", "/users", {"username": "robot", "service_account": True, "email": "=1+1@example.org"})
    team.admin("PATCH", "/users/robot", {"active": False, "role": "viewer"})
    before = team.admin("GET", "/users/robot")
    exported = team.admin("GET", "/users.csv").decode("utf-8-sig")
    assert ["robot", "viewer", "'=1+1@example.org", "no", "yes"] in list(csv.reader(io.StringIO(exported)))
    assert "$" not in exported
    team.admin("DELETE", "/users/robot")
    lines = [line for line in exported.splitlines(keepends=True) if line.startswith(("username", "robot"))]
    team.admin("POST", "/users.csv", "".join(lines).encode())
    assert team.admin("GET", "/users/robot") | {"created_at": before["created_at"]} == before


def test_only_admins_import_and_export(team):
    team.owner("POST", "/users.csv", CLEAN.encode(), 403)
    team.owner("GET", "/users.csv", expect=403)
