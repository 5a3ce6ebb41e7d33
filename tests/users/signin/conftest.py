import pytest

from users.models import Role, User


@pytest.fixture
def owner(db, settings):
    """A user whose password is `correct horse`."""
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # Argon2 is slow by design.
    user = User(username="owner", role=Role.USER)
    user.set_password("correct horse")
    user.save()
    return user
