"""The launch request that a schedule keeps: what users may see of it, and how an edit changes it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from cryptography.fernet import InvalidToken

from jobs.actions.submit import Launch, stored_overrides
from jobs.models import Schedule, Submission
from skyweb.base.db.json_values import from_json
from skyweb.base.errors import Forbidden, Refused
from skyweb.spec import REDACTED, Overrides, Parsed, SpecError, parse
from skyweb.spec.redaction import MIN_REDACTED_LENGTH
from skyweb.spec.resources import INFRA_PARTS
from users.access import Caller
from users.encryption import seal, unseal
from users.secrets.unredact import restore_secrets

FLAGS = [one.name for one in fields(Overrides)]
KEYED_FLAGS = ("envs", "secrets", "sweep")


def launch_of(schedule: Schedule) -> Launch:
    try:
        return from_json(Launch, unseal(schedule.sealed_launch))
    except InvalidToken:
        raise Refused("It cannot be decrypted. Restore encryption.key, or make the schedule again.") from None


def owner_of(schedule: Schedule) -> Caller:
    """Returns the caller that a run is launched as. Raises Forbidden if the owner may no longer launch jobs."""
    if not (owner := schedule.owner).is_active or owner.removed_at:
        raise Forbidden(f"Its owner, {owner}, has been deactivated or removed.")
    Caller(owner).require_member("launch jobs")
    return Caller(owner)


@dataclass(frozen=True)
class Frozen:
    launch: Launch
    shown_yaml: str

    @classmethod
    def for_display(cls, schedule: Schedule) -> "Frozen":
        """A launch that cannot be decrypted shows only its file."""
        try:
            return cls(launch_of(schedule), schedule.yaml)
        except Refused:
            return cls(Launch(schedule.yaml), schedule.yaml)

    @cached_property
    def parsed(self) -> Parsed | None:
        """None if this version of skyweb no longer accepts the file."""
        try:
            return parse(self.launch.yaml, self.launch.file_name, self.launch.overrides)
        except SpecError:
            return None

    @cached_property
    def shown_flags(self) -> dict[str, Any]:
        """The flags that were given, without secrets or the variables that may hold one."""
        if self.parsed:
            return stored_overrides(self.launch.overrides, self.parsed)
        given = vars(replace(self.launch.overrides, envs={}, secrets={}))
        return {name: value for name, value in given.items() if value not in (None, {})}

    @property
    def hidden_variables(self) -> dict[str, str]:
        """The secrets that flags gave, and the variables that `shown_flags` leaves out."""
        overrides, shown = self.launch.overrides, self.shown_flags.get("envs", {})
        return {name: value for name, value in overrides.envs.items() if name not in shown} | overrides.secrets

    @property
    def has_secrets(self) -> bool:
        return not self.parsed or any(task.secrets for task in self.parsed.spec.tasks)

    def edited(self, changes: Mapping[str, Any]) -> Launch:
        """Applies `changes`, whose keys are fields of Launch and of Overrides. None removes a value."""
        launch = replace(self.launch, **{name: changes[name] for name in vars(self.launch) if name in changes})
        launch = replace(launch, overrides=self._edited_flags(changes), uploads=self.launch.uploads | launch.uploads)
        launch = replace(launch, pool=launch.pool or None)
        if _lines(launch.yaml) in (_lines(self.shown_yaml), _lines(self.launch.yaml)):
            return replace(launch, yaml=self.launch.yaml)
        if self.parsed:
            sealed = seal(list(self.parsed.secret_values))
            text, _ = restore_secrets(launch.yaml, self.shown_yaml, self.parsed.spec, sealed, launch.file_name)
            launch = replace(launch, yaml=text)
        if launch.yaml.count(REDACTED) > self.launch.yaml.count(REDACTED) and REDACTED in self.shown_yaml:
            raise Refused(
                f"yaml: {REDACTED} keeps a value only under `secrets`, and with the same name."
                " Elsewhere, use the secret's variable."
            )
        return launch

    def _edited_flags(self, changes: Mapping[str, Any]) -> Overrides:
        flags = dict(vars(self.launch.overrides))
        # The parser refuses `infra` beside its parts, so a new pin replaces the whole of an old one.
        if changes.get("infra") or changes.get("cloud"):
            flags |= dict.fromkeys(("infra", *INFRA_PARTS))
        # Users know a hidden variable as a secret, so a change to that secret replaces it.
        secrets, hidden = changes.get("secrets", {}), self.hidden_variables.keys()
        replaced = hidden if secrets is None else hidden & secrets
        flags["envs"] = {name: value for name, value in flags["envs"].items() if name not in replaced}
        for name in changes.keys() & FLAGS:
            if name in KEYED_FLAGS:
                merged = {} if changes[name] is None else flags[name] | changes[name]
                flags[name] = {key: value for key, value in merged.items() if value is not None}
            else:
                flags[name] = changes[name]
        return Overrides(**flags)

    def require_secrets_hidden(self, edited: Submission) -> None:
        """Refuses an edit that shows an old secret, whose value a script or a variable also holds."""
        values = [*self.hidden_variables.items()]
        values += [pair for own in (self.parsed.secret_values if self.parsed else ()) for pair in own.items()]
        before = [self.shown_yaml, *self.shown_flags.get("envs", {}).values()]
        after = [edited.yaml, *edited.overrides_json.get("envs", {}).values()]
        for name, value in values:
            is_shown, was_shown = (any(value in text for text in texts) for texts in (after, before))
            if is_shown and not was_shown and len(value) >= MIN_REDACTED_LENGTH:
                raise Refused(
                    f"This would show the old value of the secret {name}, which the file or a variable also holds."
                    " Take it out of there too."
                )


def _lines(text: str) -> list[str]:
    return text.rstrip().splitlines()
