"""The page of one job. `?log=STAGE-ATTEMPT-NODE` selects the node whose log and charts it shows."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_safe

from jobs import replies
from jobs.access import Target, get_job
from jobs.actions import tries
from jobs.models import Job
from jobs.models.retention import removal_notices
from jobs.monitoring.charts import Chart, resource_charts
from jobs.outputs import views as output_views
from jobs.queue import explain
from jobs.states import FINAL_STATUS, WAITING, EndReason, Status
from skyweb.base.errors import NotFound
from skyweb.startup_times import format_seconds, parts_of
from users.access import Caller, caller_of

MAX_EVENTS = 200


@dataclass(frozen=True)
class LogChoice:
    """An entry in the log viewer's menu: one node of one attempt."""

    task: replies.TaskOut
    attempt: replies.AttemptOut
    node: replies.NodeOut

    @property
    def numbers(self) -> dict[str, int]:
        return {"task": self.task["task_id"], "attempt": self.attempt["attempt"], "node": self.node["node"]}

    @property
    def key(self) -> str:
        return "-".join(map(str, self.numbers.values()))

    @property
    def query(self) -> str:
        """The API query string for this log. It gives the task's name, since a number could match another's name."""
        return urlencode(self.numbers | {"task": self.task["name"]})

    @property
    def label(self) -> str:
        node = f" · node {self.node['node']}" * (self.task["num_nodes"] > 1)
        return f"{self.task['name']} · attempt {self.attempt['attempt']}{node}"


@require_safe
def show(request: HttpRequest, job_id: int) -> HttpResponse:
    caller, now = caller_of(request), timezone.now()
    job = get_job(caller, job_id)
    detail = replies.job_detail(job, now)
    logs = [
        LogChoice(task, attempt, node)
        for task in detail["tasks"]
        for attempt in task["attempts"]
        for node in attempt["nodes"]
    ]
    log = _choose_log(job, logs, request.GET.get("log", ""))
    events = list(job.events.select_related("task").order_by("-id")[: MAX_EVENTS + 1])
    removed = removal_notices(job.id, "logs", "samples", "outputs") if job.ended_at else {}
    context = {
        "job": detail,
        "may_change": caller.may_change(job.owner_id),
        "on_hold": job.held and job.status in WAITING,
        "why": explain.why(caller, job),
        "logs": logs,
        "removed": removed,
        "outputs": None if "outputs" in removed else output_views.section(job),
        "log": log,
        "log_socket_url": reverse("job-log-socket", urlconf="jobs.sockets", args=[job.id]),
        "charts": log and _charts(job, log),
        "startup": log and _startup(job, log),
        "timeline": _timeline(job, detail["tasks"], now),
        "events": events[:MAX_EVENTS][::-1],
        "more_events": len(events) > MAX_EVENTS,
        "after": detail["after"] and tries.as_targets(tries.by_submission(job.submission.after.all())),
        "retries": tries.as_targets(tries.by_submission(job.retries.all())),
        "dependents": _cancelled_dependents(caller, job),
    }
    return render(request, "jobs/job.html", context)


def _cancelled_dependents(caller: Caller, job: Job) -> list[Target]:
    """The jobs that an earlier try's failure cancelled, and that this retry could now bring back."""
    if not job.retry_of_id or job.latest_try_id or (job.ended_at and job.status != Status.SUCCEEDED):
        return []
    return tries.as_targets(tries.cancelled_dependents(caller, {job.submission_id: [job.id]}))


def _choose_log(job: Job, logs: list[LogChoice], key: str) -> LogChoice | None:
    """The log that `key` names, or a default if `key` is empty.

    The default is the latest attempt of a failed task, or else of a pipeline's current stage or a group's first
    member. Within that attempt it is the first node to fail, or else node 0.
    """
    if key:
        if requested := next((log for log in logs if log.key == key), None):
            return requested
        raise NotFound(f"Job {job.id} has no such log. The job's page lists its logs.")
    if not logs:
        return None
    task = logs[0].task if job.submission.spec.kind == "group" else logs[-1].task
    task = next((log.task for log in logs if log.task["status"].startswith("FAILED")), task)
    latest = [log for log in logs if log.attempt is task["attempts"][-1]]
    failed = job.allocations.filter(task__stage=task["task_id"], attempt__number=latest[0].attempt["attempt"])
    rank = failed.filter(exit_code__gt=0).order_by("ended_at").values_list("rank", flat=True).first()
    return next((log for log in latest if log.node["node"] == rank), latest[0])


def _charts(job: Job, log: LogChoice) -> list[Chart]:
    stage, attempt, rank = log.numbers.values()
    return resource_charts(
        job.allocations.select_related("worker").get(task__stage=stage, attempt__number=attempt, rank=rank)
    )


def _startup(job: Job, log: LogChoice) -> dict[str, Any] | None:
    """The card of the time before `run`. A part's `x` and `width` are percentages of the total."""
    times = log.node["startup"]
    seconds = parts_of(times)
    if not (seconds or times["environments"]):
        return None
    parts, total, passed = [], sum(seconds.values()), 0.0
    for label, spent in seconds.items():
        bar = {"x": f"{100 * passed / total:.2f}", "width": f"{100 * spent / total:.2f}"}
        parts.append({"label": label, "time": format_seconds(spent), **bar})
        passed += spent
    has_setup = bool(job.submission.spec.tasks[log.task["task_id"]].setup)
    is_partial = times["setup"] is None and not log.attempt["end_at"] and (has_setup or not log.attempt["start_at"])
    return {"parts": parts, "total": format_seconds(total) + " so far" * is_partial, "is_partial": is_partial}


def _timeline(job: Job, tasks: list[replies.TaskOut], now: datetime) -> list[dict[str, Any]]:
    """The timeline's rows: one for each attempt, and one for each task with no attempt yet.

    A bar's `x` and `width` are percentages of the time from the job's submission to its end, or to now.
    """
    lifetime = max(((job.ended_at or now) - job.submitted_at).total_seconds(), 0.001)

    def percent(moment: datetime) -> float:
        return min(100, max(0, 100 * (moment - job.submitted_at).total_seconds() / lifetime))

    rows: list[dict[str, Any]] = []
    for task in tasks:
        if not task["attempts"]:
            rows.append({"task": task, "status": task["status"]})
        for attempt in task["attempts"]:
            end = attempt["end_at"] or now
            start = attempt["start_at"] or end
            width = max(percent(end) - percent(start), 0.8)
            bar = {"x": f"{min(percent(start), 100 - width):.2f}", "width": f"{width:.2f}"}
            outcome = {"status": _attempt_status(task, attempt), "duration": max(0, (end - start).total_seconds())}
            # With several nodes, the line of one that only lost its peer would mislead.
            error_line = attempt["nodes"][0]["error_line"] if task["num_nodes"] == 1 else None
            rows.append({"task": task, "attempt": attempt, "error_line": error_line, **bar, **outcome})
    return rows


def _attempt_status(task: replies.TaskOut, attempt: replies.AttemptOut) -> str:
    reason = attempt["end_reason"]
    if reason in (EndReason.WORKER_LOST, EndReason.EVICTED, EndReason.OUTDATED):
        return str(reason).upper()
    return FINAL_STATUS[reason] if reason else task["status"]
