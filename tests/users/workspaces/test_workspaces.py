"""Workspaces and their members."""

import pytest

from pools.models import Pool
from users.models import Secret, Workspace


def test_a_private_workspace_looks_like_none_at_all_to_an_outsider(team):
    team.owner("POST", "/pools", {"name": "desk", "workspace": "lab"})
    team.owner.launch(workspace="lab")
    team.owner("PUT", "/secrets/KEY", {"value": "words", "workspace": "lab"})

    def attempts(name):
        return [
            team.outsider("GET", f"/workspaces/{name}", expect=404),
            team.outsider("DELETE", f"/workspaces/{name}", expect=403),
            team.outsider("POST", "/workspaces", {"name": name}, 403),
            team.outsider("POST", "/jobs", {"yaml": "run: work", "workspace": name}, 404),
            team.outsider("PUT", "/secrets/KEY", {"value": "words", "workspace": name}, 404),
            team.outsider("DELETE", f"/secrets/KEY?workspace={name}", expect=404),
        ]

    assert attempts("lab") == [text.replace("void", "lab") for text in attempts("void")]
    assert team.outsider("GET", "/jobs")["total_no_filter"] == 0
    for path in ("/workspaces", "/pools", "/secrets", "/me"):
        assert '"lab"' not in str(team.outsider("GET", path)).replace("'", '"')


def test_sight_follows_membership_and_privacy(team):
    job = team.owner.launch(workspace="lab")
    for change, status in [
        (("PUT", "/workspaces/lab/members/OUTSIDER"), 200),
        (("DELETE", "/workspaces/lab/members/outsider"), 404),
        (("PATCH", "/workspaces/lab", {"private": False}), 200),
    ]:
        team.admin(*change)
        team.outsider("GET", f"/jobs/{job}", expect=status)


def test_a_change_touches_only_the_fields_that_it_gives(team):
    team.admin("PATCH", "/workspaces/lab", {"allowed_infra": [" SSH/Rack", "local", "local"]})
    changed = team.admin("PATCH", "/workspaces/lab", {"members": ["Owner"]})
    assert changed == {"name": "lab", "private": True, "members": ["owner"], "allowed_infra": ["local", "ssh/rack"]}
    assert team.admin("PATCH", "/workspaces/lab", {"allowed_infra": None})["allowed_infra"] is None


def test_a_refused_change_leaves_all_as_it_was(team):
    before = team.admin("GET", "/workspaces")
    assert "'nobody'" in team.admin("PATCH", "/workspaces/lab", {"private": False, "members": ["nobody"]}, 404)
    assert "'nobody'" in team.admin("POST", "/workspaces", {"name": "side", "members": ["nobody"]}, 404)
    assert "'gcp' is not" in team.admin("PATCH", "/workspaces/lab", {"allowed_infra": ["gcp"]}, 400)
    assert "taken" in team.admin("POST", "/workspaces", {"name": "LAB"}, 409)
    assert "name: use" in team.admin("POST", "/workspaces", {"name": "a/b"}, 400)
    team.owner("PATCH", "/workspaces/lab", {"private": False}, 403)
    team.owner("PUT", "/workspaces/lab/members/outsider", expect=403)
    assert team.admin("GET", "/workspaces") == before


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (None, ["", "local", "ssh/Rack", "ssh/rack2"]),
        ([], [""]),
        (["local"], ["", "local"]),
        (["ssh"], ["", "ssh/Rack", "ssh/rack2"]),
        (["ssh/rack"], ["", "ssh/Rack"]),
    ],
)
def test_which_infra_a_list_allows(allowed, expected):
    workspace = Workspace(allowed_infra=allowed)
    assert list(filter(workspace.allows_infra, ["", "local", "ssh/Rack", "ssh/rack2"])) == expected


def test_allowed_infra_holds_for_new_pools_and_cannot_strand_one_that_is_up(team):
    body = {"yaml": "pool: {workers: 1}\nresources: {infra: local}", "workspace": "lab"}
    team.admin("PATCH", "/workspaces/lab", {"allowed_infra": ["ssh"]})
    assert "local" in team.admin("PUT", "/pools/desk", body, 403)
    team.admin("PATCH", "/workspaces/lab", {"allowed_infra": ["local"]})
    team.admin("PUT", "/pools/desk", body)
    assert "Pool desk" in team.admin("PATCH", "/workspaces/lab", {"allowed_infra": []}, 409)


def test_a_workspace_can_be_deleted_once_its_pools_are_down(team, world):
    team.owner("POST", "/pools", {"name": "desk", "workspace": "lab"})
    team.owner("PUT", "/secrets/KEY", {"value": "words", "workspace": "lab"})
    assert "has pool desk" in team.admin("DELETE", "/workspaces/lab", expect=409)
    team.owner("DELETE", "/pools/desk")
    world.settle()
    assert Pool.objects.get(name="desk").removed_at
    team.admin("DELETE", "/workspaces/lab")
    assert [workspace.name for workspace in Workspace.objects.all()] == ["default"]
    assert not Secret.objects.exists()


def test_the_default_workspace_and_one_with_jobs_stay(team):
    team.owner.launch(workspace="lab")
    assert "history of 1 job" in team.admin("DELETE", "/workspaces/lab", expect=409)
    assert "cannot be deleted" in team.admin("DELETE", "/workspaces/default", expect=409)


@pytest.mark.parametrize(("workspace", "holder"), [("default", "job {}"), ("lab", "another job")])
def test_a_job_waits_behind_a_private_one_without_learning_its_id(team, world, workspace, holder):
    world.join("shared", cpus=4)
    team.outsider.launch(cpus="2")
    world.settle()
    large = team.owner.launch(cpus="4", workspace=workspace)
    world.settle()
    small = team.outsider.launch(cpus="1")
    world.settle()
    assert world.job(small)["pending_reason"].startswith(f"Waiting behind {holder.format(large)}:")
