"""Restoring a task file from the `sky` client's rewritten version."""

import pytest
import yaml

from skyweb.skycompat.task_files import restore
from skyweb.spec import parse

TYPED = """
envs: {PY: 3.10, N: 010, T: 1:30, ON: true, BEATEN: 1.50}
secrets: {PIN: 0123456}
config: {skyweb: {sweep: {LR: [0.10, 1.0e-3], S: 010}}}
"""
SENT = {
    "envs": {"PY": "3.1", "N": "8", "T": "90", "ON": "True", "BEATEN": "2"},
    "secrets": {"PIN": "42798"},
    "resources": {"_cluster_config_overrides": {"skyweb": {"sweep": {"LR": [0.1, 0.001], "S": 8}}}},
}


def test_numbers_are_taken_from_the_users_own_text_when_the_client_sends_it():
    parsed = parse(restore(yaml.safe_dump(SENT | {"_user_specified_yaml": TYPED}), "").yaml)
    assert parsed.spec.tasks[0].envs == {"PY": "3.10", "N": "010", "T": "1:30", "ON": "True", "BEATEN": "2"}
    assert parsed.secret_values == ({"PIN": "0123456"},)
    assert parsed.spec.array.sweep == {"LR": ("0.10", "1.0e-3"), "S": ("010",)}


def test_the_clients_own_spelling_is_not_taken_for_the_users():
    sent = {"envs": {"LR": "1e-05"}, "_user_specified_yaml": yaml.safe_dump({"envs": {"LR": 0.00001}})}
    assert parse(restore(yaml.safe_dump(sent), "").yaml).spec.tasks[0].envs == {"LR": "1e-05"}


@pytest.mark.parametrize(("workdir", "recorded"), [("/code", "abc123-unverified"), ({"url": "https://git.test/a"}, "")])
def test_the_client_does_not_say_whether_its_tree_was_clean(workdir, recorded):
    sent = yaml.safe_dump({"workdir": workdir, "_metadata": {"git_commit": "abc123"}})
    assert restore(sent, "").git_commit == recorded


def test_no_cache_survives_the_clients_rewriting():
    sent = {"setup": "build", "resources": {"_cluster_config_overrides": {"skyweb": {"no_cache": True}}}}
    assert parse(restore(yaml.safe_dump(sent), "").yaml).spec.tasks[0].no_cache
