"""Django's database sessions, except that a session created with a token ends when that token does."""

from typing import Any

from django.contrib.sessions.backends import db

from users.access import PARENT_TOKEN_KEY
from users.tokens.queries import live_token


class SessionStore(db.SessionStore):  # Keep the name: it salts the signature of stored sessions.
    def load(self) -> dict[str, Any]:
        session = super().load()
        if (token_id := session.get(PARENT_TOKEN_KEY)) and not live_token(token_id):
            self._session_key = None  # Django does the same for an expired session.
            return {}
        return session
