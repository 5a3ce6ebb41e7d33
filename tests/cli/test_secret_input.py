"""Passwords and tokens that are piped in."""

import os

import click
import pytest
from click.testing import CliRunner

from skyweb.cli.options import read_secret
from skyweb.spec import SpecError


@click.command()
def read_two():
    click.echo([read_secret("Old"), read_secret("New")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["clé\n two \n", "clé\r\n two \r\n", "clé\n two "])
def test_each_line_is_one_secret(text, encoding):
    assert CliRunner().invoke(read_two, input=text.encode(encoding)).output == "['clé', ' two ']\n"


@pytest.mark.parametrize("data", ["clé\ntwo\n".encode("latin-1"), "one\ntwo\n".encode("utf-16-le")])
def test_another_encoding_is_refused(data):
    with pytest.raises(SpecError, match=r"<stdin>:1: .*UTF-8"):
        CliRunner().invoke(read_two, input=data, catch_exceptions=False)


def test_a_missing_line_is_named():
    assert "New: nothing came on stdin" in CliRunner().invoke(read_two, input=b"one\n").output


def test_a_line_is_read_while_the_pipe_stays_open(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "wb", 0) as pipe, click.Context(read_two):
        monkeypatch.setattr("sys.stdin", stdin)
        for word in ("one", "two"):
            pipe.write(f"{word}\n".encode())
            assert read_secret("Password") == word
