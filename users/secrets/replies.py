"""How the API shows a secret. The value is never included."""

from datetime import datetime

from typing_extensions import TypedDict

from users.models import Secret


class SecretOut(TypedDict):
    name: str
    scope: str
    workspace: str | None
    owner: str
    updated_at: datetime


def secret_out(secret: Secret) -> SecretOut:
    return {
        "name": secret.name,
        "scope": secret.scope,
        "workspace": secret.workspace.name if secret.workspace else None,
        "owner": secret.owner.username,
        "updated_at": secret.updated_at,
    }
