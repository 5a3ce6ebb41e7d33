"""One-time links that sign a browser in."""

from datetime import timedelta

from skyweb.base.web.url_prefix import route_path
from users.access import Caller
from users.models import Token, User
from users.tokens.issue import digest_of, new_secret, store_token
from users.tokens.queries import usable_token

LINK_LIFETIME = timedelta(hours=24)


def create_sign_in_link(user: User, parent_token_id: int | None = None) -> str:
    """Stores a new sign-in link for the user, and returns the path to append to the server's URL."""
    secret, creator = new_secret(), Caller(user, parent_token_id=parent_token_id)
    store_token(creator, user, "sign-in link", digest_of(secret), LINK_LIFETIME, purpose=Token.Purpose.SIGN_IN_LINK)
    # Use only the sign-in URLconf. The root one would make `skyweb up`, which also calls this, import every view.
    return route_path("login-link", "users.signin.urls", [secret])


def redeem_sign_in_link(secret: str) -> Caller | None:
    """Uses up a sign-in link, and returns whom it signs in, or None. Of two racing requests, only one succeeds."""
    link = usable_token(digest_of(secret), Token.Purpose.SIGN_IN_LINK)
    if link and Token.objects.filter(id=link.id).delete()[0]:
        return Caller(link.user, parent_token_id=link.parent_id)
    return None
