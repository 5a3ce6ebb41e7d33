"""A schedule and its notification, through the command line and real processes."""

import json

import pytest

from tests.support.harness import eventually
from tests.support.receiver import SECRET, receiving

# Backdates the yearly schedule, as if the scheduler had been down for three of its due times.
TURN_BACK = (
    "from jobs.models import Schedule; row = Schedule.objects.get();"
    " row.next_at = row.next_at.replace(year=row.next_at.year - 3); row.save()"
)


@pytest.mark.slow
def test_a_schedule_runs_its_workdir_once_and_a_killed_scheduler_loses_no_notification(deployment, tmp_path):
    deployment.apart().agent("worker")
    (tmp_path / "report.sh").write_text('echo "as it was, ${#KEY}"; exit 3')
    with receiving() as receiver:
        receiver.answering.clear()
        deployment.cli("destinations", "set", "hook", "--webhook", input=f"{receiver.url}\n{SECRET}\n", check=True)
        flags = [f"--workdir={tmp_path}", "--secret=KEY=hush-hush", "--notify=hook", "--cron=0 0 1 1 *"]
        deployment.cli("schedules", "create", "bash report.sh", *flags, check=True)
        (tmp_path / "report.sh").write_text("echo changed")
        deployment.cli("manage", "shell", "-c", TURN_BACK, check=True)
        eventually(lambda: receiver.requests)
        deployment.restart("scheduler")
        receiver.answering.set()
        eventually(lambda: deployment.api("GET", "/destinations")["destinations"][0]["delivered_at"])
    [job] = deployment.api("GET", "/jobs")["jobs"]
    assert deployment.log(job["job_id"]) == "as it was, 9\n"
    assert len(receiver.requests) > 1 and len({one.raw for one in receiver.requests}) == 1
    assert receiver.requests[0].json["exit_code"] == 3
    shown = json.loads(deployment.cli("schedules", "show", 1, "-o", "json", check=True).stdout)
    assert [run["outcome"] for run in shown["runs"]] == ["LAUNCHED", "MISSED", "MISSED"]
    assert "hush-hush" not in json.dumps([shown, deployment.job(job["job_id"])])
