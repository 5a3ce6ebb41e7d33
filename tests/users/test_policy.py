"""The admin policy."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.core.checks import run_checks

from jobs.models import Job
from pools.models import Pool
from skyweb.spec.values import Resources
from users.policy import Refusal

POOL = {"yaml": "pool: {workers: 1}\nsetup: prepare"}


@pytest.fixture
def use_policy(settings, monkeypatch):
    def use(function):
        monkeypatch.setitem(sys.modules, "site_policy", SimpleNamespace(review=function))
        settings.ADMIN_POLICY = "site_policy.review"

    return use


@pytest.fixture
def documented(use_policy):
    names = {}
    manual = (Path(__file__).parents[2] / "docs/operations/admin-policy.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], names)
    return names["review"]


def with_task(request, **changes):
    return replace(request.spec, tasks=(replace(request.spec.tasks[0], **changes),))


def test_the_documented_policy_caps_time_and_refuses_high_priorities(team, world, use_policy, documented):
    use_policy(documented)
    agent = world.join("machine")
    assert team.owner("POST", "/jobs", {"yaml": "run: work"})["warnings"] == ["The admin policy changed time_limit."]
    assert team.owner("POST", "/jobs", {"yaml": "run: work", "time_limit": "1h"})["warnings"] == []
    team.admin.launch(priority=500)
    detail = team.owner("POST", "/jobs", {"yaml": "run: work", "priority": 500}, 403)
    assert detail == "Refused by the admin policy: only admins may use a priority over 100."
    world.settle()
    assert {assignment.time_limit for assignment in agent.running} == {86400, 3600, None}


def test_a_retry_meets_the_policy_of_today(team, world, use_policy, documented):
    agent = world.join("machine")
    plain, urgent = (world.submit(caller=team.owner.caller, priority=priority) for priority in (0, 500))
    agent.end(plain, exit_code=1)
    agent.end(urgent, exit_code=1)
    use_policy(documented)
    assert "priority over 100" in team.admin("POST", "/jobs/retry", {"job_ids": [plain, urgent]}, 403)
    assert team.owner("POST", "/jobs/retry", {"job_ids": [plain]})["warnings"] == [
        "The admin policy changed time_limit."
    ]
    world.settle()
    assert [assignment.time_limit for assignment in agent.running] == [86400]


def test_a_policy_sees_who_and_where_but_no_secret(team, use_policy):
    seen = []
    use_policy(seen.append)
    team.owner.launch(workspace="lab", num_jobs=3, secrets={"KEY": "marker"})
    team.admin("PUT", "/pools/desk", POOL)
    assert [(one.action, one.user, one.role, one.workspace, one.pool, one.num_jobs) for one in seen] == [
        ("launch", "owner", "user", "lab", None, 3),
        ("pool", "admin", "admin", "default", "desk", 0),
    ]
    assert "marker" not in repr(seen)


def test_a_policy_changes_or_refuses_a_pool_file(team, use_policy):
    def refuse(request):
        raise Refusal("no pools today.")

    use_policy(refuse)
    assert "no pools today" in team.admin("PUT", "/pools/desk", POOL, 403)
    assert not Pool.objects.filter(name="desk").exists()
    use_policy(lambda request: request.spec.tasks[0].envs.update(SITE="north"))
    team.admin("PUT", "/pools/desk", POOL)
    assert Pool.objects.get(name="desk").version.spec.tasks[0].envs == {"SITE": "north"}


def test_a_policy_that_fails_refuses_and_tells_only_the_log(team, use_policy, caplog):
    for policy, logged in [
        (lambda request: {}["private detail"], "private detail"),
        (lambda request: sys.exit(0), "SystemExit"),
        (lambda request: False, "not bool"),
        (lambda request: replace(request.spec, tasks=()), "add or remove tasks"),
        (lambda request: replace(request.spec, workspace="lab"), "may not change workspace"),
        (lambda request: with_task(request, workdir="/etc"), "may not change workdir"),
        (lambda request: with_task(request, num_nodes=0), "impossible value for num_nodes"),
        (lambda request: with_task(request, resources=(Resources(cpus=-1),)), "impossible value for resources"),
        (lambda request: with_task(request, envs={"A B": "1"}), "impossible value for envs"),
        (lambda request: with_task(request, time_limit="4h"), "time_limit"),
    ]:
        caplog.clear()
        use_policy(policy)
        detail = team.owner("POST", "/jobs", {"yaml": "run: work"}, 403)
        assert detail.startswith("The admin policy failed") and logged not in detail
        assert logged in caplog.text
    assert not Job.objects.exists()


@pytest.mark.parametrize("setting", ["review", "no_such_module.review", "json.no_such_function", "math.pi"])
def test_a_wrong_setting_fails_the_check_and_every_launch(team, settings, setting):
    settings.ADMIN_POLICY = setting
    [problem] = [message for message in run_checks() if message.id == "users.E001"]
    assert f"SKYWEB_ADMIN_POLICY is {setting!r}" in problem.msg
    team.owner("POST", "/jobs", {"yaml": "run: work"}, 403)


@pytest.mark.slow
def test_up_does_not_start_with_a_wrong_setting(deployment):
    result = deployment.cli("up", "--port=0", "--no-worker", env={"SKYWEB_ADMIN_POLICY": "no_such_module.review"})
    assert result.returncode == 1
    assert result.stderr.startswith("Error: SKYWEB_ADMIN_POLICY is 'no_such_module.review', but it cannot be imported")
