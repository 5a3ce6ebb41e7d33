import shlex

from jobs.actions.submit import Launch, submit
from jobs.models import Submission
from skyweb.spec import Overrides


def test_a_secret_repeated_in_a_flag_or_the_command_is_stored_only_sealed(world):
    flags = Overrides(secrets={"KEY": "hidden-value"}, envs={"COPY": "hidden-value", "RATE": "0.1"}, cpus="2")
    submit(world.admin, Launch("run: work", overrides=flags, command="launch --env COPY=hidden-value"))
    stored = Submission.objects.values().get()
    assert "hidden-value" not in repr(stored)
    assert stored["overrides_json"] == {"envs": {"RATE": "0.1"}, "cpus": "2"}


def test_a_secret_that_the_command_quotes_is_hidden_too(world):
    secret = "it's hush"
    command = shlex.join(["launch", "--env", f"COPY={secret}"])
    submit(world.admin, Launch("run: work", overrides=Overrides(secrets={"KEY": secret}), command=command))
    assert Submission.objects.get().command == "launch --env 'COPY=REDACTED'"
