"""What the dashboard and the admin ask before a user is deactivated or removed."""

from skyweb.base.web.confirmation import Question
from skyweb.base.wording import count, listed
from users import hookspecs
from users.access import Caller
from users.accounts.actions import require_another_admin
from users.models import Secret, User


def ask_to_deactivate(caller: Caller, user: User) -> Question:
    require_another_admin(user)
    losses = ["They are signed out, and their tokens and schedules stop. Tokens that they gave others are revoked."]
    return Question(f"Deactivate {user}?", "Deactivate", losses, _about_jobs(user))


def ask_to_remove(caller: Caller, user: User) -> Question:
    require_another_admin(user)
    losses = ["Their password, tokens and memberships are lost, and their schedules stop. Their jobs' history stays."]
    if secrets := user.secrets.filter(scope=Secret.Scope.PERSONAL).count():
        losses.append(f"Their {count(secrets, 'personal secret')} will be deleted.")
    return Question(f"Remove {user} for good?", "Remove", losses, _about_jobs(user))


def _about_jobs(user: User) -> list[str]:
    jobs = listed(hookspecs.unfinished_job_ids(user))
    return [f"Of the unfinished jobs of {user}, only those that are running carry on: {jobs}."] * bool(jobs)
