"""The methods of `Client` for schedules."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from skyweb.client import replies
from skyweb.client.base import BaseClient, without_none
from skyweb.client.task_file import TaskFile

if TYPE_CHECKING:
    from skyweb.spec.values import Overrides


class _ScheduleOptions(TypedDict, total=False):
    time_zone: str | None
    overlap: str | None
    missed: str | None
    pool: str | None
    num_jobs: int | None
    workspace: str | None


class ScheduleMethods(BaseClient):
    def schedules(self) -> list[replies.ScheduleSummary]:
        return self.read_all("/schedules")["schedules"]

    def schedule(self, schedule_id: int) -> replies.Schedule:
        return self._read(f"/schedules/{int(schedule_id)}")

    def create_schedule(
        self,
        task: TaskFile | str | Path,
        overrides: "Overrides | None" = None,
        *,
        cron: str,
        command_line: Sequence[str] = (),
        **options: Unpack[_ScheduleOptions],
    ) -> replies.ScheduleSummary:
        """Launch a task file whenever `cron` is due. Every run uses the local paths as they are uploaded now."""
        body = self.prepare(task, overrides, command_line=command_line) | without_none({"cron": cron, **options})
        return self._submit("/schedules", body, "The schedule may have been made: see `skyweb schedules`.")

    def update_schedule(
        self,
        schedule_id: int,
        task: TaskFile | str | Path | None = None,
        overrides: "Overrides | None" = None,
        *,
        cron: str | None = None,
        paused: bool | None = None,
        unset: Iterable[str] = (),
        command_line: Sequence[str] = (),
        **options: Unpack[_ScheduleOptions],
    ) -> replies.Schedule:
        """Change only what is given. `unset` names what to remove, such as "gpus", "pool" or "envs.LR"."""
        from skyweb.client.schedule_edits import edit_body
        from skyweb.client.submission import secret_file_names

        stored = self.schedule(schedule_id)

        def prepare(file: TaskFile | str | Path, flags: "Overrides") -> dict[str, Any]:
            return self._prepare(file, flags, False, command_line, stored["secret_files"])

        given = without_none({"cron": cron, "paused": paused, **options})
        if self._secret_files:
            given["secret_files"] = secret_file_names(self._secret_files, ())
        body = edit_body(stored, given, task, overrides, unset, command_line, prepare)
        return self.request("PATCH", f"/schedules/{stored['schedule_id']}", body)

    def delete_schedule(self, schedule_id: int) -> None:
        self.request("DELETE", f"/schedules/{int(schedule_id)}")
