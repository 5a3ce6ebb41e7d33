"""Django's sessions in the database, but one that was made with a token ends with it."""

from typing import Any

from django.contrib.sessions.backends import db

from users.access import PARENT_TOKEN_KEY
from users.tokens.queries import live_token


class SessionStore(db.SessionStore):  # Sessions are signed with this name.
    def load(self) -> dict[str, Any]:
        session = super().load()
        if (token_id := session.get(PARENT_TOKEN_KEY)) and not live_token(token_id):
            self._session_key = None  # As Django does for an expired one.
            return {}
        return session
