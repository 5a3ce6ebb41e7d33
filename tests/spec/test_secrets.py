"""Secret values never appear in a parsed spec, the shown YAML or a message."""

import pytest

from skyweb.spec import REDACTED, Overrides, SpecError, parse

MARKER = "s3cr3t-marker"


@pytest.mark.parametrize(
    "source",
    [
        "secrets:\n  A: @  # was @\nrun: x",
        "# héllo 😀\nsecrets: {A: '@', B: b}",
        'secrets: {A: "\\x733cr3t-marker"}',
        "secrets:\n  A: | # @\n    @\n    second line\n\nrun: x # @",
        "secrets:\n  A: >-\n    @\n    folded",
        "secrets:\n  A: !!str @\n    continued",
        "envs: {E: &a @}\nsecrets: {A: *a}",
        "envs: &all {A: @}\nsecrets: {<<: *all}",
        "secrets: {A: &a # @\n    @, B: *a}",
        "secrets: {<<: {A: old-@}, A: @}",
        "secrets: {A: @}\nenvs: {URL: 'db://user:@/x'}",
        "secrets: {A: @}\n---\nenvs: {B: @}",
        'secrets: {A: @}\n_user_specified_yaml: "secrets: {A: @}"',
    ],
)
def test_a_secret_reaches_only_the_job(source):
    """A marker sent as a secret is in nothing that is stored or shown."""
    parsed = parse(source.replace("@", MARKER))
    assert MARKER in parsed.secret_values[0]["A"]
    assert "marker" not in repr(parsed)
    assert parse(parsed.shown_yaml).secret_values[0]["A"] == REDACTED


def test_the_shown_file_keeps_comments_and_layout():
    source = "# Train.\nsecrets:\n  A: {}   # short\n  B: {}\n\n  C:\nrun: |\n  login {}  # now\n"
    parsed = parse(
        source.format("ab", "|\n    line one\n    line two", MARKER), overrides=Overrides(secrets={"A": MARKER})
    )
    assert parsed.shown_yaml == source.format(REDACTED, REDACTED, REDACTED)
    assert [warning.field for warning in parsed.warnings] == ["run"]


@pytest.mark.parametrize("value", ['it\'s "x"', "a: b #c", "back\\slash", "two words", "DACT", "name"])
def test_hiding_a_value_never_breaks_the_file(value):
    source = """name: a\nsetup: 'say it''s "x" a: b #c'\nrun: "back\\\\slash two\n  words DACT name x"\n"""
    parsed = parse(source, overrides=Overrides(secrets={"A": value}))
    [before], [after] = parsed.spec.tasks, parse(parsed.shown_yaml).spec.tasks
    assert after.setup + after.run == (before.setup + before.run).replace(value, REDACTED)


@pytest.mark.parametrize(
    "source",
    [
        "secrets:\n  A: '@",
        "secrets:\n  A: *@",
        "secrets:\n  A: !@",
        "secrets:\n  A: @: x",
        "secrets:\n  A: [@]",
        "secrets:\n  A: {@}",
        "secrets: {A=@}",
        "secrets: {A=@, A=@}",
        "secrets: [A=@]",
        "secrets: A=@",
        "secret: {A: @}",
        "secrets: {'secrets:A': @}",
        "secrets: {A: @, A: other-@}",
        "secrets: {A: &a @}\nnum_nodes: *a",
        "secrets: {A: other}\nsecrets: {B: &b @}\nnum_nodes: *b",
        "secrets: {A: @}\nworkdir: $A",
        "secrets: {A: @}\nenvs: {B: @}\nfile_mounts: {a: $B}",
    ],
)
def test_no_refusal_quotes_a_secret(source):
    with pytest.raises(SpecError) as caught:
        parse(source.replace("@", MARKER))
    assert "marker" not in str(caught.value)


def test_a_respelled_secret_warns_without_its_value():
    parsed = parse("secrets: {A: yes}")
    [warning] = parsed.warnings
    assert "yes" not in warning.message and "True" not in warning.message
    assert parsed.secret_values == ({"A": "True"},)


def test_a_secret_without_a_value_refers_to_a_stored_one():
    source = "secrets: {A: null, 'secrets:global.B': null, C: null}\nmanaged_secrets: [personal.D]"
    source += "\n---\nsecrets: [secrets:E]"
    parsed = parse(source, overrides=Overrides(secrets={"C": "given"}))
    assert parsed.spec.tasks[0].secrets == {"A": "A", "B": "global.B", "C": None, "D": "personal.D"}
    assert parsed.spec.tasks[1].secrets == {"E": "E", "C": None}
    assert parsed.secret_values == ({"C": "given"}, {"C": "given"})


def test_a_plain_env_named_like_a_token_warns():
    parsed = parse("envs: {HF_TOKEN: x, API_KEY: x, DB_PASSWORD: '', MAX_TOKENS: 5, MONKEY: x}")
    assert [warning.field for warning in parsed.warnings] == ["envs.HF_TOKEN", "envs.API_KEY"]
