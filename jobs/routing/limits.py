"""The weights, caps and ceilings that admins have set, as they apply to a user in a workspace."""

import math
from collections.abc import Collection, Sequence

from jobs.models import Shape, Submission
from jobs.planner.accounts import Account, Payer
from jobs.planner.placement import could_fit
from jobs.routing import queries
from pools.capacity import SLACK
from pools.workers.rooms import possible_rooms
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.wording import count
from skyweb.spec.limits import MAX_PRIORITY
from users.access import Caller

RANGES = {"weight": (0.01, 1000), "max_gpus": (0, 10**6), "max_jobs": (1, 10**6), "max_priority": (0, MAX_PRIORITY)}


class Limits:
    def __init__(self, payers: Collection[Payer] = ()) -> None:
        """`statuses` is filled for those payers."""
        self._set, self.statuses = queries.limits_and_owner_statuses(RANGES, payers)
        self._accounts: dict[tuple[int | None, int | None], Account] = {}
        self.has_caps = any(values.keys() & {"max_gpus", "max_jobs"} for values in self._set.values())

    def accounts(self, payer: Payer) -> Sequence[Account]:
        """The same objects each time, so that they add up what is taken."""
        return (self._account(payer[0], None), self._account(None, payer[1])) if self._set else ()

    def require_priority(self, caller: Caller, payer: Payer, priority: int) -> None:
        ceiling = min(account.max_priority for account in (Account(), *self.accounts(payer)))
        if priority > ceiling and not caller.is_admin:
            raise Forbidden(
                f"priority: {priority} is above your ceiling of {ceiling:g}. Ask for less, or ask an admin."
            )

    def _account(self, user: int | None, workspace: int | None) -> Account:
        if (user, workspace) not in self._accounts:
            defaults = self._set.get((None, None), {}) if workspace is None else {}
            name = "its owner" if workspace is None else "its workspace"
            self._accounts[user, workspace] = Account(name, **defaults | self._set.get((user, workspace), {}))
        return self._accounts[user, workspace]


def check_submission(caller: Caller, submission: Submission, shapes: Sequence[Shape]) -> None:
    """Refuses what asks for too high a priority, or could never start under a cap."""
    limits, payer = Limits(), (submission.owner_id, submission.workspace_id)
    limits.require_priority(caller, payer, submission.spec.priority)
    for account, whose in zip(
        limits.accounts(payer), (f"user {submission.owner}", f"workspace {submission.workspace}"), strict=False
    ):
        for shape in shapes if account.max_gpus < math.inf else ():
            request, rooms = shape.request, possible_rooms(shape.pool)
            if request.min_gpus > account.max_gpus + SLACK or (
                could_fit(request, rooms) and not could_fit(request, rooms, account.max_gpus)
            ):
                raise Refused(
                    f"The job can never start: it asks for {request}, and {whose} is capped at"
                    f" {count(account.max_gpus, 'GPU')}. Ask for less, or ask an admin to raise the cap."
                )
