"""What the client checks and redacts before it submits a job."""

import pytest

from skyweb.client import TaskFile
from skyweb.client.submission import check_locally, without_secrets
from skyweb.client.task_file import parse_task
from skyweb.spec import SpecError


def test_the_recorded_command_line_holds_no_secret():
    words = ["skyweb", "--secret", "A=1", "--secret=B=x=y", "--secret", "C", "--env", "N=1", "curl -u hunter22"]
    assert without_secrets(words, ["1", "x=y", "hunter22"]) == (
        "skyweb --secret 'A=***' '--secret=B=***' --secret C --env N=1 'curl -u ***'"
    )


@pytest.mark.parametrize("command", ["true", "123", "a: b # c", "echo '😀' \"$X\"\n  ---\n", " x\t"])
def test_a_bare_command_survives_yaml(command):
    assert parse_task(TaskFile.for_command(command)).spec.tasks[0].run == command


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("workdir: nowhere", "no folder 'nowhere'"),
        ("workdir: file", "no folder 'file'"),
        ("file_mounts: {~/a: ~nobody-here/a}", "no file or folder"),
        ("pool: {workers: 1}", "pool"),
        ("file_mounts: {~/a: 'hf://bucket'}", "file_mounts"),
    ],
)
def test_what_cannot_run_is_refused_locally(tmp_path, monkeypatch, text, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SpecError, match=complaint):
        check_locally(TaskFile(text.encode()), None, as_pool=False)
