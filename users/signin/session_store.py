"""Django's database sessions, except that a session created with a token ends when that token does."""

from typing import Any

from django.contrib.sessions.backends import db

from users.access import PARENT_TOKEN_KEY
from users.tokens.queries import live_token


# Django signs sessions with this class's name, so renaming it would sign everyone out.
class SessionStore(db.SessionStore):
    def load(self) -> dict[str, Any]:
        session = super().load()
        if (token_id := session.get(PARENT_TOKEN_KEY)) and not live_token(token_id):
            self._session_key = None  # Forget the session's key, as Django does for an expired session.
            return {}
        return session
