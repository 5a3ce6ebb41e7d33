import csv
import io
import random
from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from jobs.actions.submit import Launch, submit
from jobs.models import JobCost, Usage
from jobs.usage import meter
from jobs.usage.prices import PriceIn, current_prices, set_price
from jobs.usage.report import Question, as_csv, report
from jobs.usage.shares import Holding, divide
from pools import actions
from pools.models import Pool, Worker
from skyweb.base.errors import Forbidden, Refused
from tests.support.harness import eventually
from tests.support.pages import agree, form_with, question_of
from users.models import Workspace

HOUR = 3600
PRICE_PAGE = "/usage/price/?pool=default"


@pytest.fixture
def rig(world, settings, monkeypatch):
    """A worker with 8 CPUs and 4 GPUs, on a clock that starts at a midnight and moves an hour at a time."""
    settings.HEARTBEAT, settings.WORKER_LOST_AFTER = HOUR / 2, 100 * HOUR
    world.now = datetime(timezone.now().year + 2, 1, 1, tzinfo=UTC)
    monkeypatch.setattr("django.utils.timezone.now", lambda: world.now)
    return world.join("rig", cpus=8, memory=32, gpus=["L4"] * 4)


def price(world, hourly, **wish):
    set_price(world.admin, PriceIn(hourly=hourly, **{"pool": "default"} | wish))


def table(caller, *columns, **question):
    rows = report(caller, Question(**question))["rows"]
    return {
        "/".join(map(str, row["group"].values())): [row[name] and round(row[name], 3) for name in columns or ["cost"]]
        for row in rows
    }


def test_jobs_and_idle_time_share_a_workers_price(world, rig):
    price(world, 8)
    ann = world.submit("run: x\nresources: {accelerators: 'L4:2', labels: {team: vision}}", world.user("ann"))
    bob = world.submit("run: x\nresources: {cpus: 2}", world.user("bob"))
    world.wait(HOUR)
    rig.end(bob)
    world.wait(HOUR)
    assert [world.job(job)["cost"] for job in (ann, bob)] == pytest.approx([8, 2], abs=0.001)
    amounts = ("gpu_hours", "idle_gpu_hours", "cost", "idle_cost")
    assert table(world.admin, *amounts) == {"ann": [4, 0, 8, 0], "bob": [0, 0, 2, 0], "None": [4, 4, 6, 6]}
    assert table(world.admin, *amounts, by="Pool, workspace") == {"default/default": [8, 4, 16, 6]}
    assert table(world.admin, by="label:team") == {"vision": [8], "None": [8]}
    assert table(world.admin, label="team = vision") == table(world.admin, user="ANN") == {"ann": [8]}
    assert table(world.admin, label="team=Vision") == table(world.admin, label="eam") == {}
    assert [world.job(job)["cost"] for job in (ann, bob)] == pytest.approx([8, 2], abs=0.001)


def test_a_new_price_leaves_the_past_alone_and_the_narrowest_counts(world, rig):
    job = world.submit("run: x", pool="default")
    world.wait(HOUR)
    assert world.job(job)["cost"] is None
    for hourly, wish in [(1, {"per_gpu": True}), (10, {"worker": "rig"}), (None, {"worker": "rig"}), (None, {})]:
        price(world, hourly, **wish)
        world.wait(HOUR)
    by_hour = table(world.admin, by="hour", user="admin")
    assert [cost or 0 for [cost] in by_hour.values()][:5] == [0, 4, 10, 4, 0]
    assert current_prices(world.admin) == []
    with pytest.raises(Forbidden):
        set_price(world.user("ann"), PriceIn(hourly=1, pool="default"))
    with pytest.raises(Refused, match="Say what the price applies to"):
        set_price(world.admin, PriceIn(hourly=1, worker="rig"))


def test_a_job_that_ended_while_its_worker_was_silent_pays_only_until_then(world, rig):
    price(world, 1)
    job = world.submit("run: x", pool="default")
    rig.cut_off()
    world.wait(HOUR)
    rig.end(job)
    world.wait(5 * HOUR)
    meter.advance()
    rig.connect()
    assert table(world.admin) == {"admin": [1], "None": [5]}


def test_a_rented_machine_of_a_jobs_own_charges_it_from_boot_to_removal(world, rig):
    job = world.submit("run: x\nresources: {cpus: 1}")
    world.wait(HOUR)
    rig.end(job)
    actions.remove_worker(world.admin, rig.row)
    world.settle()
    times = {"made_at": world.now - timedelta(hours=2), "gone_at": world.now + timedelta(hours=1)}
    Worker.objects.update(hourly_cost=3, infra="aws/main", **times)
    Pool.objects.update(job_id=job)
    world.now += timedelta(hours=2)
    assert world.job(job)["cost"] == pytest.approx(9)
    assert table(world.admin, "cost", "idle_cost", by="user,pool") == {"admin/aws/main": [9, 8.625]}
    assert [JobCost.objects.get().cost, world.job(job)["cost"]] == pytest.approx([9, 9])


def test_the_sums_are_the_same_however_the_meter_steps_or_races(world, rig, monkeypatch):
    monkeypatch.setattr(meter, "MAX_ALLOCATIONS", 2)
    price(world, 8)
    world.submit("run: x\nresources: {cpus: 4}")
    for _ in range(3):
        jobs = world.submit("run: x\nresources: {cpus: 1}", num_jobs=3)
        world.wait(HOUR)
        for job in jobs:
            rig.end(job)
    commit = meter._commit
    monkeypatch.setattr(meter, "_commit", lambda readings: [commit(readings), commit(readings)])
    while meter.advance():
        pass
    assert table(world.admin, "cpu_hours", "cost") == {"admin": [21, 21], "None": [3, 3]}
    assert Usage.objects.count() <= 2 * 4


def test_a_private_workspace_is_absent_from_an_outsiders_report(world, rig):
    price(world, 8)
    Workspace.objects.create(name="lab", private=True)
    submit(world.admin, Launch("run: x\nresources: {cpus: 2, labels: {secret: plan}}", workspace="lab"))
    world.settle()
    world.wait(HOUR)
    assert table(world.admin, by="workspace") == {"lab": [2], "default": [6]}
    assert table(outsider := world.user("out"), by="workspace,label:secret") == {"default/None": [6]}
    assert table(outsider, workspace="lab") == {}


def test_csv_keeps_formulas_as_text(world, rig):
    world.submit("run: x\nresources: {cpus: 2, labels: {team: '=SUM(1,2)'}}")
    world.wait(HOUR)
    content = as_csv(report(world.admin, Question(by="label:team", label="team"))).decode("utf-8-sig")
    [row] = csv.DictReader(io.StringIO(content))
    assert (row["label:team"], row["cpu_hours"], row["cost"]) == ("'=SUM(1,2)", "2.000000", "")


def test_a_period_is_whole_hours_and_includes_its_last_day(world, rig):
    world.wait(50 * HOUR)
    day = f"{world.now.year}-01-02"
    assert table(world.admin, "gpu_hours", since=day, until=day) == {"None": [96]}
    assert table(world.admin, "gpu_hours", since=f"{day}T01:30+01:00", until=f"{day} 02:01") == {"None": [12]}
    for wrong in [{"since": "last week"}, {"until": "9999-12-31"}, {"since": "1h", "until": "2w"}, {"by": "label"}]:
        with pytest.raises(Refused, match=f"^{min(wrong)}: "):
            report(world.admin, Question(**wrong))


def test_the_page_charts_usage_and_sets_a_price(world, rig, client):
    client.force_login(world.admin.user)
    form_with(client, PRICE_PAGE, "Save").send(hourly="1.5", per_gpu="on")
    job = world.submit("run: x\nresources: {accelerators: L4, labels: {team: <b>}}")
    world.wait(HOUR)
    page = client.get("/usage/?by=label:team").text
    assert "-01-01: $6.00, of which $4.50 idle" in page
    assert "&lt;b&gt;" in page
    assert '<dd id="cost">$1.50</dd>' in client.get(f"/jobs/{job}/").text


def test_the_price_form_keeps_the_unit_and_shows_a_newer_change(world, client):
    client.force_login(world.admin.user)
    price(world, 1.25, per_gpu=True)
    form_with(client, PRICE_PAGE, "Save").send(hourly="2")
    assert [(one["hourly"], one["per_gpu"]) for one in current_prices(world.admin)] == [(2, True)]
    stale = form_with(client, PRICE_PAGE, "Save")
    price(world, 2)
    stale.send()
    asked = stale.send(hourly="3")
    assert question_of(asked) and not current_prices(world.admin)[0]["per_gpu"]
    agree(asked)
    assert [(one["hourly"], one["per_gpu"]) for one in current_prices(world.admin)] == [(3, True)]


@pytest.mark.parametrize("field", ["by", "since", "until", "time_zone"])
def test_a_bad_filter_is_shown_beside_its_field(world, client, field):
    client.force_login(world.admin.user)
    page = client.get("/usage/", {"pool": "kept", field: "soon"})
    assert list(page.context["form"].errors) == [field]
    assert f'id="id_{field}_error"' in page.text and 'value="kept"' in page.text and 'value="soon"' in page.text


def test_days_are_those_of_the_time_zone(world, client):
    first = datetime(2026, 10, 23, tzinfo=UTC)
    hours = (first + timedelta(hours=number) for number in range(120))
    Usage.objects.bulk_create(Usage(hour=hour, pool="p", labels="{}", idle=True, gpu_hours=1) for hour in hours)
    days = {"since": "2026-10-24", "until": "2026-10-25"}
    for zone, lengths in {"Europe/Berlin": [24, 25], "Asia/Kolkata": [24, 24], "UTC": [24, 24]}.items():
        by_day = table(world.admin, "gpu_hours", by="day", time_zone=zone, **days)
        assert by_day == {"2026-10-24": lengths[:1], "2026-10-25": lengths[1:]}
    by_hour = list(table(world.admin, by="hour", time_zone="Europe/Berlin", **days))
    assert by_hour[26:28] == ["2026-10-25T02:00+02:00", "2026-10-25T02:00+01:00"]
    client.force_login(world.admin.user)
    client.cookies["skyweb_zone"] = "Europe/Berlin"
    page = client.get("/usage/", {"by": "day", **days})
    assert page.context["report"]["total"]["gpu_hours"] == 49
    assert "Day (Europe/Berlin)" in page.text and "time_zone=Europe%2FBerlin" in page.text


def test_the_command_sets_a_price_and_reports(server):
    assert server.cli("usage", "price", "lots", "--pool=default").returncode == 2
    server.cli("usage", "price", "$3.60", "--pool=default", check=True)
    assert server.until(server.launch("run: 'true'\nresources: {labels: {billed: me}}"))["cost"] > 0
    server.api("POST", "/prices", {"pool": "default", "hourly": None})
    # If the server has a local pool, its machine is metered only up to the oldest of its workers' last heartbeats.
    eventually(lambda: "<$0.01" in server.cli("usage", "--by=label:billed", "--label=billed", check=True).stdout)


@pytest.mark.parametrize("seed", range(20))
def test_shares_add_up_to_the_price(seed):
    dice = random.Random(seed)
    holdings = [
        Holding(job, start, start + dice.uniform(-10, 9000), dice.randint(0, 8), dice.randint(0, 32), dice.random())
        for job in range(1, 15)
        for start in [dice.uniform(-2000, 12_000)]
    ]
    amounts = divide(Holding(0, 1800, 12_600, 8, 32, 16), holdings, [(0, 2), (9000, 5)]).values()
    assert min(amount.cost for amount in amounts) >= 0
    assert sum(amount.cost for amount in amounts) == pytest.approx(2 * 2 + 5)
    assert sum(amount.gpu_hours for amount in amounts) == pytest.approx(16 * 3)
