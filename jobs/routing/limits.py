"""Applies the weights, caps and priority ceilings that admins have set to a user in a workspace."""

import math
from collections.abc import Collection, Sequence

from jobs.models import Submission
from jobs.planner.accounts import Account, Payer
from jobs.planner.placement import could_fit
from jobs.planner.request import Request
from jobs.routing import queries
from pools.capacity import SLACK
from pools.models import Pool
from pools.workers.rooms import possible_rooms
from skyweb.base.errors import Forbidden, Refused
from skyweb.base.wording import count
from skyweb.spec.limits import MAX_PRIORITY
from users.access import Caller

# The lowest and highest value of each field of Limit. The planner's accounts have all but the quota for outputs.
_PLANNED = {"weight": (0.01, 1000), "max_gpus": (0, 10**6), "max_jobs": (1, 10**6), "max_priority": (0, MAX_PRIORITY)}
RANGES = _PLANNED | {"max_output_gib": (0, 10**9)}


class Limits:
    """All Limit rows, read in one query and turned into the planner's accounts."""

    def __init__(self, payers: Collection[Payer] = ()) -> None:
        """Reads the limits. The same query fills `statuses` with the OwnerStatus of each of the `payers`."""
        self._values, self.statuses = queries.limits_and_owner_statuses(_PLANNED, payers)
        self._accounts: dict[tuple[int | None, int | None], Account] = {}
        self.has_caps = any(values.keys() & {"max_gpus", "max_jobs"} for values in self._values.values())

    def accounts(self, payer: Payer) -> Sequence[Account]:
        """Returns the user's and the workspace's accounts, or none if no limit is set at all.

        Each call returns the same objects, so that they add up what the payer's tasks take.
        """
        return (self._account(payer[0], None), self._account(None, payer[1])) if self._values else ()

    def require_priority(self, caller: Caller, payer: Payer, priority: int) -> None:
        ceiling = min(account.max_priority for account in (Account(), *self.accounts(payer)))
        if priority > ceiling and not caller.is_admin:
            raise Forbidden(
                f"priority: {priority} is above your ceiling of {ceiling:g}. Ask for less, or ask an admin."
            )

    def _account(self, user: int | None, workspace: int | None) -> Account:
        if (user, workspace) not in self._accounts:
            defaults = self._values.get((None, None), {}) if workspace is None else {}
            name = "its owner" if workspace is None else "its workspace"
            self._accounts[user, workspace] = Account(name, **defaults | self._values.get((user, workspace), {}))
        return self._accounts[user, workspace]


def check_submission(caller: Caller, submission: Submission, places: Sequence[tuple[Request, Pool | None]]) -> None:
    """Refuses a submission whose priority is above the ceiling, or that could never start under a GPU cap.

    `places` has each task's request, and its pool unless that is yet to be made.
    """
    limits, payer = Limits(), (submission.owner_id, submission.workspace_id)
    limits.require_priority(caller, payer, submission.spec.priority)
    for account, whose in zip(
        limits.accounts(payer), (f"user {submission.owner}", f"workspace {submission.workspace}"), strict=False
    ):
        for request, pool in places if account.max_gpus < math.inf else ():
            rooms = possible_rooms(pool) if pool else []
            if request.min_gpus > account.max_gpus + SLACK or (
                could_fit(request, rooms) and not could_fit(request, rooms, account.max_gpus)
            ):
                raise Refused(
                    f"The job can never start: it asks for {request}, and {whose} is capped at"
                    f" {count(account.max_gpus, 'GPU')}. Ask for less, or ask an admin to raise the cap."
                )
