"""Stored secrets, and rotating the encryption key."""

import fcntl
from io import StringIO

import pytest
from cryptography.fernet import Fernet
from django.core.management import CommandError, call_command

from jobs.models import Job, Submission
from pools.models import PoolVersion
from users import encryption
from users.management.commands import rotate_key
from users.models import Secret

NEEDS_KEY = "secrets: {KEY: }\nrun: work"


def received(job_id):
    return encryption.unseal(Job.objects.get(id=job_id).submission.sealed_secrets)


@pytest.fixture
def stored(team):
    team.owner("PUT", "/secrets/KEY", {"value": "of the owner"})
    team.owner("PUT", "/secrets/KEY", {"value": "of the lab", "workspace": "lab"})
    team.admin("PUT", "/secrets/global.KEY", {"value": "of everyone"})


def test_lookup_is_personal_then_workspace_then_global(team, stored):
    assert received(team.owner.launch(NEEDS_KEY, workspace="lab")) == [{"KEY": "of the owner"}]
    assert received(team.teammate.launch(NEEDS_KEY, workspace="lab")) == [{"KEY": "of the lab"}]
    assert received(team.teammate.launch(NEEDS_KEY)) == [{"KEY": "of everyone"}]
    assert received(team.admin.launch(NEEDS_KEY)) == [{"KEY": "of everyone"}]
    assert received(team.owner.launch(NEEDS_KEY, secrets={"KEY": "of the flag"})) == [{"KEY": "of the flag"}]


def test_each_way_to_write_a_reference_works_for_its_own_task(team, stored):
    stages = [
        "secrets: [secrets:global.KEY]",
        "secrets: {'secrets:workspace.KEY': , OTHER: inline}",
        "managed_secrets: [personal.KEY]",
        "",
    ]
    yaml = "name: all\n" + "".join(f"---\nname: s{number}\nrun: work\n{text}\n" for number, text in enumerate(stages))
    assert received(team.owner.launch(yaml, workspace="lab")) == [
        {"KEY": "of everyone"},
        {"KEY": "of the lab", "OTHER": "inline"},
        {"KEY": "of the owner"},
        {},
    ]


def test_missing_secrets_refuse_the_submission_by_name(team, stored):
    detail = team.teammate("POST", "/jobs", {"yaml": "managed_secrets: [workspace.KEY, OTHER]\nrun: work"}, 400)
    assert "Pass --secret OTHER=VALUE, or store it with `skyweb secrets set OTHER`" in detail
    assert "`skyweb secrets set KEY --workspace default`" in detail
    assert not Job.objects.exists()


def test_a_job_keeps_the_value_from_submission_and_its_retry_looks_it_up_again(team, world, stored):
    agent, job = world.join("machine"), team.owner.launch(NEEDS_KEY)
    team.owner("DELETE", "/secrets/KEY")
    world.settle()
    assert agent.running[0].secrets["KEY"] == "of the owner"
    agent.end(job, exit_code=1)
    assert received(team.owner("POST", "/jobs/retry", {"job_ids": [job]})["job_ids"][0]) == [{"KEY": "of everyone"}]


def test_a_jobs_token_reaches_neither_personal_secrets_nor_another_workspaces(team, stored):
    job = team.job(team.owner.launch())
    assert received(job.launch(NEEDS_KEY)) == [{"KEY": "of everyone"}]
    for scope in ("personal", "workspace"):
        assert "job's token" in job("POST", "/jobs", {"yaml": f"managed_secrets: [{scope}.KEY]\nrun: work"}, 400)
    job("POST", "/jobs", {"yaml": NEEDS_KEY, "workspace": "lab"}, 404)
    assert [secret["scope"] for secret in job("GET", "/secrets")["secrets"]] == ["global"]


def test_lists_have_names_within_reach_and_no_values(team, stored):
    lists = {name: getattr(team, name)("GET", "/secrets")["secrets"] for name in ("owner", "admin", "outsider")}
    assert {name: [secret["scope"] for secret in found] for name, found in lists.items()} == {
        "owner": ["personal", "workspace", "global"],
        "admin": ["workspace", "global"],
        "outsider": ["global"],
    }
    assert "of the" not in str([lists, *Secret.objects.values()])


def test_who_may_store_and_change_each_scope(team, stored):
    in_lab = {"value": "new", "workspace": "lab"}
    team.viewer("PUT", "/secrets/OTHER", {"value": "new"}, 403)
    team.viewer("PUT", "/secrets/OTHER", in_lab, 403)
    team.owner("PUT", "/secrets/global.OTHER", {"value": "new"}, 403)
    team.owner("DELETE", "/secrets/global.KEY", expect=403)
    team.teammate("PUT", "/secrets/KEY", in_lab, 403)
    team.teammate("DELETE", "/secrets/KEY?workspace=lab", expect=403)
    team.teammate("DELETE", "/secrets/KEY", expect=404)
    team.teammate("PUT", "/secrets/OTHER", in_lab)
    team.admin("PATCH", "/workspaces/lab", {"private": False})
    assert "Only its members" in team.outsider("PUT", "/secrets/THIRD", in_lab, 403)
    assert team.admin("PUT", "/secrets/KEY", in_lab)["owner"] == "owner"
    assert received(team.teammate.launch(NEEDS_KEY, workspace="lab")) == [{"KEY": "new"}]
    team.owner("DELETE", "/secrets/workspace.KEY?workspace=lab")


def test_a_bad_name_or_value_is_refused_without_being_repeated(team):
    for name, body, status in [
        ("KEY=marker", {"value": "x"}, 400),
        ("team.KEY", {"value": "marker"}, 400),
        ("global.KEY", {"value": "marker", "workspace": "lab"}, 400),
        ("KEY", {"value": ""}, 400),
        ("KEY", {"value": "marker\0"}, 422),
        ("KEY", {"value": "marker\ud800"}, 422),
        ("KEY", {"value": "marker" + "é" * 70_000}, 400),
        ("KEY", {"value": "marker" * 30_000}, 422),
    ]:
        assert "marker" not in team.admin("PUT", f"/secrets/{name}", body, status)
    assert not Secret.objects.exists()


def test_stored_secrets_count_towards_the_size_of_the_environment(team):
    names = [f"KEY{number}" for number in range(9)]
    for name in names:
        team.owner("PUT", f"/secrets/{name}", {"value": "x" * 130_000})
    assert "bytes of variables" in team.owner("POST", "/jobs", {"yaml": f"managed_secrets: {names}\nrun: work"}, 400)


def test_a_lost_key_refuses_the_submission_and_says_what_to_do(team, stored, settings):
    settings.ENCRYPTION_KEY_FILE.unlink()
    assert "personal.KEY cannot be decrypted" in team.owner("POST", "/jobs", {"yaml": NEEDS_KEY}, 409)


@pytest.fixture
def sealed(team, stored):
    """Returns a function that reads every sealed value: of stored secrets, a submission and a pool."""
    team.owner.launch(NEEDS_KEY)
    team.owner.launch()
    team.admin("PUT", "/pools/desk", {"yaml": "pool: {workers: 1}\nsecrets: {KEY: }"})
    return lambda: [
        *Secret.objects.order_by("id").values_list("sealed_value", flat=True),
        *Submission.objects.exclude(sealed_secrets="").values_list("sealed_secrets", flat=True),
        *PoolVersion.objects.values_list("sealed_secrets", flat=True),
    ]


def rotate(*flags):
    call_command("rotate_key", *flags, stdout=(output := StringIO()))
    return output.getvalue()


def test_rotation_reseals_every_column_and_old_keys_go_on_request(sealed, settings):
    values, [old_key] = list(map(encryption.unseal, sealed())), encryption.current_keys()
    assert "Encrypted 5 values" in rotate()
    new_key, kept = encryption.current_keys()
    assert kept == old_key
    assert all(Fernet(new_key).decrypt(value) for value in sealed())
    assert "Dropped 1 old key" in rotate("--forget-old")
    assert encryption.current_keys() == [new_key]
    assert list(map(encryption.unseal, sealed())) == values
    assert settings.ENCRYPTION_KEY_FILE.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("writes", range(4))
def test_an_interrupted_rotation_loses_nothing(sealed, monkeypatch, writes):
    values, writing, allowed = list(map(encryption.unseal, sealed())), rotate_key.writing, [None] * writes

    def interrupted(wake):
        if not allowed:
            raise InterruptedError
        return writing(allowed.pop())

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(rotate_key, "BATCH", 2)
        patch.setattr(rotate_key, "writing", interrupted)
        rotate()
    assert list(map(encryption.unseal, sealed())) == values
    rotate("--forget-old")
    assert list(map(encryption.unseal, sealed())) == values


def test_a_value_stored_during_a_rotation_is_not_put_back(team, stored, monkeypatch):
    writing, count = rotate_key.writing, iter(range(100))

    def racing(wake):
        if next(count) == 1:  # The secrets have been read, and are about to be written.
            team.owner("PUT", "/secrets/KEY", {"value": "newer"})
        return writing(wake)

    monkeypatch.setattr(rotate_key, "writing", racing)
    assert "Encrypted 2 values" in rotate()
    assert received(team.owner.launch(NEEDS_KEY)) == [{"KEY": "newer"}]


def test_rotation_stops_short_of_harm(sealed, settings):
    file, before = settings.ENCRYPTION_KEY_FILE, sealed()
    with file.with_suffix(".lock").open("w") as lock, pytest.raises(CommandError, match="Another rotate_key"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        rotate()
    for content, complaint in [("", "damaged"), ("no key", "damaged"), (encryption.new_key(), "fits 5 values")]:
        file.write_text(content)
        with pytest.raises(CommandError, match=complaint):
            rotate("--forget-old")
    file.unlink()
    with pytest.raises(CommandError, match="is missing"):
        rotate()
    assert sealed() == before
