from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from django.db import OperationalError

from jobs.actions.submit import Launch
from jobs.models import Job, Limit, Notification, Schedule, ScheduledRun
from jobs.notifications.actions import set_destination
from jobs.schedules import cron, launcher
from jobs.schedules.actions import Timing, create_schedule, delete_schedule, set_paused
from skyweb.base.errors import Refused
from skyweb.spec import Overrides
from tests.support.receiver import SECRET
from users.models import User
from users.secrets.actions import set_secret
from users.workspaces.actions import create_workspace, delete_workspace, set_membership

HOUR = timedelta(hours=1)


def hourly(world, yaml="run: work", caller=None, launch=None, **timing):
    """Creates an hourly schedule, and returns a function that takes a number of hours.

    That function runs the launcher so long after the first due time, and returns the outcomes of all runs so far.
    """
    schedule, _ = create_schedule(caller or world.admin, Launch(yaml, **launch or {}), Timing("0 * * * *", **timing))

    def launch_at(hours):
        launcher.launch_due(schedule.next_at + hours * HOUR)
        world.settle()
        return [run.outcome for run in schedule.runs.order_by("due_at")]

    return launch_at


@pytest.mark.parametrize(("missed", "latest", "jobs"), [("once", "LAUNCHED", 1), ("skip", "MISSED", 0)])
def test_after_three_due_times_at_most_one_run_is_made_up_and_the_rest_are_shown(world, client, missed, latest, jobs):
    launch_at = hourly(world, missed=missed, overlap="allow")
    assert launch_at(-0.01) == []
    assert launch_at(2.5) == launch_at(2.6) == ["MISSED", "MISSED", latest]
    assert Job.objects.count() == jobs
    client.force_login(world.admin.user)
    assert client.get(f"/schedules/{Schedule.objects.get().id}/").text.count(">Missed<") == 3 - jobs
    assert launch_at(3)[3:] == ["LAUNCHED"]


@pytest.mark.parametrize(
    ("overlap", "second", "statuses"),
    [
        ("skip", "SKIPPED", ["RUNNING"]),
        ("allow", "LAUNCHED", ["RUNNING", "RUNNING"]),
        ("replace", "LAUNCHED", ["CANCELLED", "RUNNING"]),
    ],
)
def test_overlap(world, overlap, second, statuses):
    agent, launch_at = world.join("a"), hourly(world, overlap=overlap)
    launch_at(0)
    assert launch_at(1) == ["LAUNCHED", second]
    assert [job.status for job in Job.objects.order_by("id")] == statuses
    agent.end()
    assert launch_at(2)[-1] == "LAUNCHED"


def test_a_run_is_launched_once_through_a_crash_and_beside_a_second_launcher(world, monkeypatch):
    launch_at = hourly(world, overlap="allow")

    def crash(*arguments, **options):
        raise OperationalError

    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(ScheduledRun.objects, "bulk_create", crash)  # The jobs have been written by then.
        launch_at(0)
    assert not Job.objects.exists()
    prepare = launcher._prepare

    def overtaken(schedule):
        monkeypatch.setattr(launcher, "_prepare", prepare)
        launch_at(0)
        return prepare(schedule)

    monkeypatch.setattr(launcher, "_prepare", overtaken)
    assert launch_at(0) == ["LAUNCHED"] and Job.objects.count() == 1


def test_a_run_has_the_given_secrets_and_the_stored_ones_of_its_moment(world):
    agent = world.join("a")
    set_secret(world.admin, "STORED", "before")
    launch_at = hourly(world, "run: work\nsecrets: {STORED: null, GIVEN: hush-hush}")
    set_secret(world.admin, "STORED", "after")
    launch_at(0)
    assert agent.running[0].secrets.items() >= {"STORED": "after", "GIVEN": "hush-hush"}.items()
    assert "hush-hush" not in str(list(Schedule.objects.values()))


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"role": "viewer"}, "A viewer may not"), ({"is_active": False}, "deactivated"), (None, "no workspace named")],
)
def test_a_run_needs_its_owners_rights_of_the_moment_and_a_refusal_is_told(world, change, reason):
    member = world.user("member")
    create_workspace(world.admin, "lab", private=True, members=["member"])
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)  # This test sends nothing.
    launch_at = hourly(world, caller=member, launch={"workspace": "lab", "overrides": Overrides(notify="hook")})
    if change:
        User.objects.filter(id=member.user.id).update(**change)
    else:
        set_membership(world.admin, "lab", "member", False)
    assert launch_at(0) == ["REFUSED"] and not Job.objects.exists()
    assert reason in ScheduledRun.objects.get().message == Notification.objects.get().payload["reason"]
    assert Notification.objects.get().payload["url"].endswith(f"/schedules/{Schedule.objects.get().id}/")


def test_a_pause_is_not_made_up_and_deleting_leaves_the_jobs(world, monkeypatch):
    launch_at = hourly(world)
    schedule = Schedule.objects.get()
    set_paused(world.admin, schedule.id, True)
    assert launch_at(5.5) == []
    with monkeypatch.context() as patch:
        patch.setattr("django.utils.timezone.now", lambda: schedule.next_at + 5.5 * HOUR)
        set_paused(world.admin, schedule.id, False)
    assert launch_at(6) == ["LAUNCHED"]
    delete_schedule(world.admin, schedule.id)
    assert Job.objects.count() == 1 and not ScheduledRun.objects.exists()


@pytest.mark.parametrize("damage", [{"time_zone": "Gone/Away"}, {"cron": "nonsense"}, {"sealed_launch": "garbled"}])
def test_a_damaged_schedule_says_so_and_stops_no_other(world, damage):
    damaged, sound = hourly(world, "name: damaged\nrun: a"), hourly(world, "name: sound\nrun: a")
    Schedule.objects.filter(name="damaged").update(**damage)
    assert (sound(0), damaged(0)) == (["LAUNCHED"], ["REFUSED"])


def test_a_workspace_does_not_take_its_schedules_with_it(world):
    create_workspace(world.admin, "lab")
    hourly(world, launch={"workspace": "lab"})
    with pytest.raises(Refused, match="has schedule"):
        delete_workspace(world.admin, "lab")


def test_a_long_outage_leaves_a_bounded_history(world):
    launch_at = hourly(world)
    launch_at(0)
    assert launch_at(5000) == ["MISSED"] * (launcher.MAX_RUN_HISTORY - 1) + ["SKIPPED"]


@pytest.mark.parametrize(
    ("expression", "after", "expected"),
    [
        ("30 2 * * *", "03-28 12:00", ["03-29 01:00", "03-30 00:30"]),  # 02:30 does not exist, so it runs at 03:00.
        ("0,30 2 * * *", "03-28 12:00", ["03-29 01:00", "03-30 00:00"]),
        ("30 2 * * *", "10-24 12:00", ["10-25 00:30", "10-26 01:30"]),  # 02:30 comes twice, and it runs once.
        ("30 2 * * *", "10-25 01:10", ["10-26 01:30"]),
        ("0 * * * *", "10-24 23:30", ["10-25 00:00", "10-25 01:00", "10-25 02:00"]),
    ],
)
def test_daylight_saving_in_berlin(expression, after, expected):
    times = cron.times_after(expression, "Europe/Berlin", datetime.fromisoformat(f"2026-{after}Z"))
    assert [f"{at:%m-%d %H:%M}" for at in islice(times, len(expected))] == expected


@pytest.mark.parametrize(
    ("expression", "zone", "problem"),
    [
        ("61 * * * *", "UTC", "has a bad minute"),
        ("0 0 30 2 *", "UTC", "has a bad day-of-month"),
        ("0 0 */31 2 MON#5", "UTC", "is never due"),
        ("* * * * * *", "UTC", "does not have five fields"),
        ("", "UTC", "does not have five fields"),
        ("@daily", "America/New York", "such as America/New_York"),
        ("@daily", "../../etc/passwd", "is not known"),
    ],
)
def test_a_wrong_expression_or_zone_is_refused_with_the_cause(expression, zone, problem):
    with pytest.raises(Refused, match=problem):
        cron.checked(expression, zone, datetime.now(UTC))


def test_spaces_and_case_do_not_matter():
    assert cron.checked(" 0  2 * * mon ", " europe/berlin", datetime.now(UTC)) == ("0 2 * * mon", "Europe/Berlin")


def test_what_a_launch_would_refuse_and_a_taken_name_are_refused_at_once(world):
    world.join("a")
    hourly(world)
    for yaml, problem in (("run: work", "admin already has schedule"), ("run: a\nresources: {cpus: 99}", "never fit")):
        with pytest.raises(Refused, match=problem):
            hourly(world, yaml)
    Limit.objects.create(max_priority=0)
    with pytest.raises(Refused, match="priority"):
        hourly(world, "name: b\nrun: a\nresources: {priority: 9}", world.user("member"))
    assert (Schedule.objects.count(), Job.objects.count()) == (1, 0)


def test_the_admin_console_acts_and_shows_nothing_sealed(world, client):
    hourly(world)(0)
    schedule, hook = Schedule.objects.get(), set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)
    client.force_login(world.admin.user)
    client.post("/admin/jobs/schedule/", {"action": "pause", "_selected_action": schedule.id})
    client.post("/admin/jobs/destination/", {"action": "send_a_test", "_selected_action": hook.id})
    assert Schedule.objects.get().next_at is None
    for row in (schedule, hook, Notification.objects.get()):
        for path in ("", f"{row.id}/change/"):
            page = client.get(f"/admin/jobs/{row._meta.model_name}/{path}")
            assert page.status_code == 200 and "gAAAA" not in page.text
