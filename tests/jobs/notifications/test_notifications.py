import re
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from jobs.actions.cancel import cancel
from jobs.actions.submit import Launch, submit
from jobs.models import Destination, Notification
from jobs.notifications.actions import delete_destination, send_test, set_destination
from jobs.notifications.queries import FIRST_OF_EACH
from jobs.notifications.sender import HISTORY_PERIOD, NotificationSender
from jobs.scheduler import loop as scheduler_loop
from skyweb.base.errors import Refused
from skyweb.spec import Overrides, SpecError, parse
from tests.support.harness import eventually
from tests.support.receiver import SECRET, receiving
from users.workspaces.actions import create_workspace

MANUAL = Path(__file__).parents[3] / "docs/guide/notifications.md"


@pytest.fixture
def hook(world):
    """A destination for tests that read the outbox and send nothing."""
    return set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET)


def told():
    return [(one.payload["event"], one.payload["title"]) for one in Notification.objects.order_by("id")]


def deliver(world):
    sender = NotificationSender()
    while sender.send_due(world.now):
        pass


def test_a_failure_arrives_signed_on_the_third_try_under_one_id(world):
    agent = world.join("a")
    with receiving(500, 500) as receiver:
        set_destination(world.admin, "Hook", receiver.url, SECRET)
        job = world.submit(name="train", notify="HOOK")
        agent.end(job, exit_code=7, error_line="OSError: no shard")
        for pause, tries in ((0, 1), (0.5, 1), (0.5, 2), (2, 3), (3600, 3)):
            world.now += timedelta(seconds=pause)
            deliver(world)
            assert len(receiver.requests) == tries
    last = receiver.requests[-1]
    assert {one.headers["webhook-id"] for one in receiver.requests} == {last.json["id"]}
    manual = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], manual)
    assert manual["is_genuine"](last.headers, last.raw, SECRET)
    assert not manual["is_genuine"](last.headers, last.raw + b" ", SECRET)
    assert [last.json[key] for key in ("event", "job_id", "status", "exit_code")] == ["failure", job, "FAILED", 7]
    assert re.search("exit code 7 .* Log: OSError: no shard$", last.json["reason"])


def test_links_lead_to_the_job_the_array_and_the_destinations(world, hook, settings):
    settings.PUBLIC_URL = "https://skyweb.test"
    agent = world.join("a")
    agent.end(job := world.submit(notify="hook"))
    array = submit(world.admin, Launch("run: work", overrides=Overrides(notify="hook"), num_jobs=2))
    world.settle()
    for member in array.job_ids:
        agent.end(member)
    send_test(world.admin, "hook")
    paths = [f"/jobs/{job}/", f"/jobs/{array.array}/", "/destinations/"]
    assert [one.payload["url"] for one in Notification.objects.order_by("id")] == [
        settings.PUBLIC_URL + path for path in paths
    ]


def test_a_destination_that_hangs_holds_up_neither_another_nor_the_queue(world):
    agent, sender = world.join("a"), NotificationSender()
    with receiving() as stuck, receiving() as alive:
        stuck.answering.clear()
        set_destination(world.admin, "stuck", stuck.url, SECRET)
        set_destination(world.admin, "alive", alive.url, SECRET)
        for count in (1, 2, 3):
            agent.end(world.submit(notify="stuck, alive"))
            delivered = Notification.objects.exclude(delivered_at=None)
            eventually(lambda: (sender.send_due(world.now), stuck.requests and delivered.count() == count)[1])  # noqa: B023
        assert (len(stuck.requests), len(alive.requests)) == (1, 3)


@pytest.mark.parametrize("kind", ["webhook", "apprise"])
def test_a_redirect_is_not_followed_and_the_url_is_told_to_nobody(world, kind, caplog):
    with receiving(307) as receiver:
        url = receiver.url if kind == "webhook" else receiver.url.replace("http:", "json:") + "?redirect=yes"
        set_destination(world.admin, "hook", url, SECRET if kind == "webhook" else "")
        world.join("a").end(job := world.submit(name="train", notify="hook"))
        deliver(world)
        assert [one.path for one in receiver.requests] == ["/hook/t0ken"]
        assert (error := Notification.objects.get().error)
        world.now += timedelta(seconds=1)
        deliver(world)
    assert receiver.requests[-1].json["title"] == f"Job {job} (train) succeeded"
    assert Notification.objects.get().delivered_at
    assert "t0ken" not in error + caplog.text + str(list(Destination.objects.values()))


def test_an_email_arrives(world):
    def take_one_mail(listener):
        with listener.accept()[0] as link, link.makefile("rb") as lines:
            link.sendall(b"220 ready\r\n")
            while next(lines).upper() != b"DATA\r\n":
                link.sendall(b"250 ok\r\n")
            link.sendall(b"354 go on\r\n")
            mail = b"".join(iter(lines.readline, b".\r\n"))
            link.sendall(b"250 ok\r\n221 bye\r\n")
            lines.readline()
        return mail

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(60)
        mail = threads.submit(take_one_mail, listener)
        url = f"mailto://127.0.0.1:{listener.getsockname()[1]}?smtp=127.0.0.1&from=skyweb@team.test&to=ml@team.test"
        assert set_destination(world.admin, "mail", url).kind == "E-Mail"
        world.join("a").end(job := world.submit(name="train", notify="mail"), exit_code=1)
        deliver(world)
    assert f"Subject: Job {job} (train) failed".encode() in mail.result()
    assert Notification.objects.get().delivered_at


def test_after_a_day_it_gives_up_and_says_so_on_the_job(world):
    with receiving(*[503] * 50) as receiver:
        set_destination(world.admin, "hook", receiver.url, SECRET)
        world.join("a").end(job := world.submit(notify="hook"))
        while due_at := Notification.objects.get().due_at:
            world.now = due_at
            deliver(world)
    assert timedelta(hours=24) <= world.now - Notification.objects.get().created_at < timedelta(hours=25)
    assert world.events(job)[-1] == "Gave up notifying hook. It answered with status 503."


def test_old_notifications_go_unless_they_keep_an_unended_array_from_telling_again(world, hook):
    agent = world.join("a")
    agent.end(world.submit(notify="hook"))
    send_test(world.admin, "hook")
    array = world.submit(num_jobs=2, notify="hook", notify_on="recovery", max_restarts_on_errors=1)
    agent.end(array[0], exit_code=1)
    world.wait(3)
    agent.end(array[0])
    Notification.objects.update(due_at=None)
    sender = NotificationSender()
    for days, kept in ((-1, ["success", "test", "recovery"]), (1, ["recovery"])):
        sender.send_due(world.now + HISTORY_PERIOD + timedelta(days=days))
        assert [kind for kind, _ in told()] == kept


def test_looking_for_what_is_due_reads_no_history(world):
    explain, whole_read = ("EXPLAIN QUERY PLAN", "SCAN") if connection.vendor == "sqlite" else ("EXPLAIN", "Seq Scan")
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("SET LOCAL enable_seqscan = off")  # PostgreSQL prefers to scan an empty table.
        cursor.execute(f"{explain} SELECT * FROM jobs_notification WHERE {FIRST_OF_EACH}", [str(world.now)])
        assert whole_read not in str(cursor.fetchall())


def test_only_the_chosen_events_are_told_and_a_restart_is_no_failure(world, hook):
    agent = world.join("a")
    job = world.submit(name="j", notify="hook", notify_on="recovery,failure", max_restarts_on_errors=2)
    for _ in range(3):
        agent.end(job, exit_code=1)
        world.wait(3)
    agent.end(world.submit(notify="hook", notify_on="failure"))
    cancel(world.admin, [world.submit(notify="hook")])
    world.settle()
    assert told() == [("recovery", f"Job {job} (j) is recovering")] * 2 + [("failure", f"Job {job} (j) failed")]


@pytest.mark.parametrize(("code", "event"), [(0, "success"), (3, "failure")])
def test_an_array_is_told_of_once(world, hook, code, event):
    agent = world.join("a")
    jobs = world.submit(num_jobs=3, notify="hook", notify_on="success,failure,recovery", max_restarts_on_errors=1)
    for job in jobs:
        agent.end(job, exit_code=1)
    world.wait(3)
    agent.end(jobs[1], exit_code=code)
    agent.end(jobs[0])
    assert [kind for kind, _ in told()] == ["recovery"]
    agent.end(jobs[2])
    assert [kind for kind, _ in told()] == ["recovery", event]
    payload = Notification.objects.latest("id").payload
    assert payload["status_counts"] == ({"SUCCEEDED": 2, "FAILED": 1} if code else {"SUCCEEDED": 3})
    assert not code or payload["job_id"] == jobs[1]


def test_a_move_that_is_rolled_back_takes_its_notification_along(world, hook, monkeypatch):
    agent = world.join("a")
    job = world.submit(notify="hook")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scheduler_loop.callbacks, "dispatch", lambda pass_state: 1 / 0)
        agent.end(job)
    assert (world.status(job), told()) == ("RUNNING", [])
    world.settle()
    assert (world.status(job), len(told())) == ("SUCCEEDED", 1)


def test_a_job_without_notify_costs_no_query(world, hook):
    agent = world.join("a")
    with CaptureQueriesContext(connection) as queries:
        agent.end(world.submit())
    assert not [one for one in queries if "jobs_destination" in one["sql"] or "jobs_notification" in one["sql"]]


def test_a_destination_serves_only_the_workspace_that_it_is_for(world, hook):
    agent, member = world.join("a"), world.user("member")
    create_workspace(world.admin, "lab")
    agent.end(world.submit(caller=member, notify="hook"))  # This one is still waiting to be sent.
    job = world.submit(caller=member, notify="hook")
    set_destination(world.admin, "hook", "http://127.0.0.1/", SECRET, "lab")
    with pytest.raises(Refused, match="workspace default has no destination named 'hook'"):
        world.submit(caller=member, notify="hook")
    agent.end(job)
    assert told() == []
    assert submit(member, Launch("run: work", overrides=Overrides(notify="hook"), workspace="lab")).job_ids
    send_test(world.admin, "hook")
    assert told() == [("test", "A test from skyweb")]
    delete_destination(world.admin, "hook")
    assert told() == []


@pytest.mark.parametrize(
    ("name", "url", "secret", "problem"),
    [
        ("a b", "http://127.0.0.1/t0ken", SECRET, "name: use"),
        ("hook", "http://127.0.0.1/t0ken", "short", "secret: use 16"),
        ("hook", "http://127.0.0.1/t0ken", "", "give a webhook its secret"),
        ("hook", "http://127.0.0.1:port/t0ken", SECRET, "url: a webhook URL"),
        ("hook", "file:///t0ken", SECRET, "url: a webhook URL"),
        ("hook", "nothing://t0ken", "", "url: Apprise cannot"),
        ("hook", "http://127.0.0.1/\nt0ken", SECRET, "on one line"),
    ],
)
def test_a_bad_destination_is_refused_without_quoting_it(world, name, url, secret, problem, caplog):
    with pytest.raises(Refused, match=problem) as refusal:
        set_destination(world.admin, name, url, secret)
    assert "t0ken" not in str(refusal.value) + caplog.text


def test_a_file_names_destinations_and_never_a_url():
    spec = parse("run: a\nconfig: {skyweb: {notify: [Team, pager], notify_on: 'Failure, idle'}}").spec
    assert (spec.notify, spec.notify_on) == (("team", "pager"), ("failure", "idle"))
    for keys, problem in (("notify: 'http://127.0.0.1/'", "a destination's name"), ("notify_on: fail", "`failure`")):
        with pytest.raises(SpecError, match=problem):
            parse(f"run: a\nconfig: {{skyweb: {{{keys}}}}}")
    assert "no effect without `notify`" in str(parse("run: a", overrides=Overrides(notify_on="idle")).warnings[0])
