"""Handles `sky jobs launch`, `cancel` and `logs`, and `wait` in SkyPilot's Python SDK."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from pydantic import BaseModel, Field

from jobs.access import get_job, visible_jobs
from jobs.actions.cancel import cancel as cancel_jobs
from jobs.actions.matching import Matching, choice_of
from jobs.actions.submit import Launch, submit
from jobs.models import Job, Submission
from jobs.routing.shapes import part_of
from skyweb.base.errors import Forbidden, NotFound, Refused
from skyweb.base.web.fields import Id, Text
from skyweb.base.wording import listed
from skyweb.skycompat import signin, task_files, uploads
from skyweb.skycompat.calls import downloads
from skyweb.skycompat.calls.fields import Count, JobIds, WithFiles
from skyweb.skycompat.logs import Source
from skyweb.skycompat.outcomes import NOT_FOUND, Outcome, exception
from skyweb.spec import REDACTED, Overrides, Parsed, Problem, SpecError, parse
from users.access import Caller, caller_of

MAX_COMMAND = 4000


class DagBody(BaseModel):
    dag: str


class LaunchBody(WithFiles):
    task: str
    name: Text | None = None
    pool: Text | None = None
    num_jobs: int | None = None
    job_group_explicit: bool = False
    parent_job_id: Id | None = None
    entrypoint_command: str = ""


class CancelBody(BaseModel):
    job_ids: JobIds | None = None
    name: Text | None = None
    pool: Text | None = None
    all: bool = False
    all_users: bool = False
    task: Count | Text | None = None
    graceful_timeout: float | None = None


class JobSelector(BaseModel):
    """Selects a job by id, by name, or else the caller's latest. `controller` asks for its events, not its log."""

    job_id: Id | None = None
    name: Text | None = None
    task: Count | Text | None = None
    controller: bool = False

    def source(self, caller: Caller) -> Source:
        """Returns the selected log or events. Raises NotFound unless the caller can see that job and task."""
        source = Source(self._job(caller).id, None if self.task is None else str(self.task), events=self.controller)
        source.snapshot(caller)
        return source

    def _job(self, caller: Caller) -> Job:
        if self.job_id is not None:
            return get_job(caller, self.job_id)
        jobs = visible_jobs(caller).filter(**{"name": self.name} if self.name else {}).order_by("-submission", "-id")
        if job := jobs.filter(owner=caller.user).first() or (jobs.first() if self.name else None):
            return job
        raise NotFound(f"There is no job named {self.name!r}." if self.name else "You have no job yet.")


class LogsBody(JobSelector):
    follow: bool = True
    tail: Count | None = None
    tail_offset: Count | None = None


class WaitBody(JobSelector):
    timeout: Annotated[float, Field(ge=0, le=10**9)] | None = None


class DownloadLogsBody(JobSelector):
    env_vars: dict[str, Any] = {}


def validate(request: HttpRequest, body: DagBody) -> HttpResponse:
    try:
        _parse(request, body.dag)
    except SpecError as error:
        return JsonResponse(
            {"detail": exception("ValueError", task_files.without_positions(*error.problems))}, status=400
        )
    return JsonResponse({})


def optimize(request: HttpRequest, body: DagBody) -> Outcome:
    """Describes the requested resources. The client prints this before it asks the user to confirm a launch."""
    tasks = _parse(request, body.dag).spec.tasks
    lines = [f"  {task.name}: {part_of(task, named_pool=False)}" for task in tasks]
    return Outcome(text="\n".join([*lines, "skyweb chooses the machines when there is room."]))


def launch(request: HttpRequest, body: LaunchBody) -> Outcome:
    caller, credential = caller_of(request), signin.credential_of(request)
    caller.require_member("launch jobs")
    if body.job_group_explicit:
        raise Forbidden("skyweb does not do this: a job cannot join a running group. Leave out --job-group.")
    file = task_files.restore(body.task, credential)
    command = body.entrypoint_command.replace(credential, REDACTED).replace("\0", "").encode(errors="replace").decode()
    submitted = submit(
        caller,
        Launch(
            file.yaml,
            task_files.FILE,
            Overrides(name=body.name),
            pool=body.pool,
            workspace=body.workspace,
            num_jobs=body.num_jobs,
            uploads=uploads.import_zip(caller, body.file_mounts_blob_id, file.paths),
            # Store no command line if it is too long. Truncating could leave half a secret, which escapes redaction.
            command=""
            if len(command) > MAX_COMMAND or task_files.contains_credential(command, credential)
            else command,
            git_commit=file.git_commit,
        ),
    )
    group_warnings = (
        [f"it runs by itself, and not in the group of job {body.parent_job_id}"] if body.parent_job_id else []
    )
    message = (
        f"Submitted job {listed(submitted.job_ids)}" + f", as array {submitted.array}" * bool(submitted.array) + "."
    )
    # Reload the warnings as Problems. `submitted.warnings` is text with line numbers that `sky` users cannot use.
    warnings = Submission.objects.get(jobs=submitted.job_ids[0]).get_warnings() if submitted.warnings else []
    text = with_warnings(message, [*warnings, *map(Problem, group_warnings)])
    return Outcome({"job_id": submitted.job_ids, "handle": None}, text)


def cancel(request: HttpRequest, body: CancelBody) -> Outcome:
    if body.task is not None:
        raise Forbidden("skyweb does not do this: only a whole job can be cancelled. Leave out --task.")
    matching = Matching(name=body.name, pool=body.pool, all=body.all and not body.all_users, all_users=body.all_users)
    cancelled = cancel_jobs(caller_of(request), choice_of(body.job_ids or None, matching))
    message = f"Cancelling job {listed(cancelled.job_ids, 100)}." if cancelled.job_ids else "No unfinished job matches."
    if retries := " ".join(map(str, cancelled.running_retries)):
        message += f" A retry has not ended. To cancel it too, run `sky jobs cancel {retries}`."
    ignored = ["--graceful-timeout has no effect: every job gets the server's grace period"] * bool(
        body.graceful_timeout
    )
    return Outcome(text=with_warnings(message, map(Problem, ignored)))


def logs(request: HttpRequest, body: LogsBody) -> Outcome:
    if body.tail_offset:
        raise Refused("skyweb does not do this: leave out tail_offset.")
    try:
        source = replace(body.source(caller_of(request)), tail=body.tail or None).require_readable(caller_of(request))
    except NotFound as error:
        return Outcome(NOT_FOUND, str(error))
    awaited = {"job": source.job_id, "task": source.task} if body.follow else {}
    return Outcome(0, log=source, follow=body.follow, details=awaited)


def wait(request: HttpRequest, body: WaitBody) -> Outcome:
    source = body.source(caller_of(request))
    until = None if body.timeout is None else time.time() + body.timeout
    return Outcome(details={"job": source.job_id, "task": source.task, "until": until})


def download_logs(request: HttpRequest, body: DownloadLogsBody) -> Outcome:
    source = body.source(caller_of(request)).require_readable(caller_of(request))
    name = f"managed-{'controller' if body.controller else 'job'}-{source.job_id}"
    folder = downloads.folder_name("managed_jobs", name, str(body.env_vars.get("SKYPILOT_USER_ID")))
    return downloads.prepare(
        folder, {"controller.log" if body.controller else "run.log": source}, {source.job_id: folder}
    )


def with_warnings(message: str, warnings: Iterable[Problem]) -> str:
    return "\n".join([*(f"Warning: {task_files.without_positions(warning)}" for warning in warnings), message])


def _parse(request: HttpRequest, sent: str) -> Parsed:
    parsed = parse(task_files.restore(sent, signin.credential_of(request)).yaml, task_files.FILE)
    if parsed.unsupported:
        raise SpecError(*parsed.unsupported)
    return parsed
