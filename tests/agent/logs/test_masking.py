"""Masking secrets in a job's output."""

import base64
import random
import re
import subprocess
import sys

import pytest

from skyweb.agent.logs.masking import Masker

KEY = "-----BEGIN KEY-----\n0123456789abcdefghij\n}\n"


@pytest.mark.parametrize(
    ("secrets", "output", "log"),
    [
        (["hunter2"], "a hunter2 b hunter", "a *** b hunter"),
        (["abc", ""], "abc", "abc"),
        (["pass", "password"], "password pass passw", "*** *** ***w"),
        (["a.*b", "päßword"], "a.*b axxb päßword", "*** axxb ***"),
        ([KEY], KEY, "***\n"),
        ([KEY], " ".join(KEY.split()), "***"),
        ([KEY], "line 2: 0123456789abcdefghij }", "line 2: *** }"),
    ],
)
def test_secrets_are_masked_even_a_byte_at_a_time(secrets, output, log):
    masker = Masker(secrets)
    assert b"".join(masker.feed(bytes([byte])) for byte in output.encode()) + masker.flush() == log.encode()


def test_only_a_possible_start_of_a_secret_is_held_back():
    masker = Masker(["hunter2"])
    assert masker.feed(b"progress 50%") == b"progress 50%"
    assert masker.feed(b" hunt") == b" "
    assert masker.feed(b"ing") == b"hunting"


def test_masking_does_not_depend_on_where_the_output_is_cut():
    chance = random.Random(0)
    for _ in range(2000):
        secrets = ["".join(chance.choices("ab", k=chance.randint(4, 7))) for _ in range(3)]
        output = bytes(chance.choices(b"ab", k=40))
        whole, cut = Masker(secrets), Masker(secrets)
        cuts = [0, *sorted(chance.sample(range(40), 8)), 40]
        log = b"".join(cut.feed(output[cuts[at] : cuts[at + 1]]) for at in range(9)) + cut.flush()
        assert log == whole.feed(output) + whole.flush()
        assert not any(secret.encode() in log for secret in secrets)


def test_a_phrase_is_masked_when_bash_traces_it_word_by_word():
    assert "Z" not in logged("Zone it's Ztwo (Z3) Z", "bash", "-c", "set -x; : $S")


def test_secrets_that_overlap_leave_nothing_of_either():
    assert Masker(["abcdef", "defghi"]).whole(b"< abcdefghi >") == b"< *** >"


# Every word of these secrets has a Z, so a log with no Z shows that every word was masked.
AWKWARD = [
    "Zone'Ztwo",
    'Zone"Ztwo',
    "Zone\\Ztwo",
    "Zone\nZtwo",
    "Zone/Ztwo+Z3==",
    "Zone Z$two`Z3!Z,~#Z",
    "Zone'Z\"Z\\Z\tZé€Z\n",
    '{"Zkey": "-----Z-----\\nZone/Z+\\n",\n "Zid": 1}',
]
IN_BASH = [
    'set -x; : "$S"',
    'set -x; A=$S; : "Bearer $S"',
    'printf "%q" "$S"',
    'echo "${S@Q}"',
    "export -p | sed -n '/ S=/,$p' | sed '/^declare -x [^S]/,$d'",
    "echo $S",
    'echo "$S" | sed "s/$/\\r/"',
]
IN_PYTHON = """
import html, json, os, shlex, urllib.parse as url
s = os.environ["S"]
print(repr(s), {"key": s}, repr(s.encode()), repr(f"it's {s}"), repr(json.dumps(s)), shlex.quote(s), html.escape(s))
print(json.dumps(s), json.dumps(s, ensure_ascii=False), json.dumps(json.dumps({"key": s})))
print(url.quote(s), url.quote(s, safe=""), url.urlencode({"key": s}), url.quote(json.dumps(s)), ascii(s))
"""


def logged(secret, *command, locale="C.UTF-8"):
    env = {"S": secret, "LC_ALL": locale, "PATH": "/usr/bin:/bin"}
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout
    masker = Masker([secret])
    return (b"".join(masker.feed(bytes([byte])) for byte in printed) + masker.flush()).decode()


@pytest.mark.parametrize("secret", AWKWARD)
def test_a_secret_is_masked_as_bash_and_python_print_it(secret):
    logs = [logged(secret, "bash", "-c", script, locale=locale) for script in IN_BASH for locale in ("C", "C.UTF-8")]
    for log in (*logs, logged(secret, sys.executable, "-ISc", IN_PYTHON)):
        assert "***" in log
        assert "Z" not in log


@pytest.mark.parametrize("size", [6, 7, 8, 40, 200])
def test_a_secret_is_masked_in_base64(size):
    secret = "".join(random.Random(size).choices("ab/+?>~", k=size))
    for script in ('echo "$S" | base64', 'printf %s "$S" | base64', 'printf %s "$S" | base64 -w64'):
        assert logged(secret, "bash", "-c", script) == "***\n"
    for before in range(76) if size > 20 else ():  # The line breaks fall at each place in turn.
        wrapped = base64.encodebytes(bytes(before) + secret.encode())
        shown = re.sub(rb"[*\n=]", b"", Masker([secret]).whole(wrapped)).lstrip(b"A")
        assert len(shown) < 12 * wrapped.count(b"\n") + 5  # Each break can leave one piece unmasked.
    for user in ("me:", "you:", "them:") if size > 7 else ():
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            before, after = Masker([secret]).whole(encode(f"{user}{secret}!".encode())).split(b"***")
            assert len(before) <= len(user) * 4 // 3 + 1
            assert len(after.rstrip(b"=")) <= 3
