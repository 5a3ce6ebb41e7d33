"""The users that the tests of this app share."""

import json
from types import SimpleNamespace

import pytest
from django.test import Client


class Actor:
    """Calls the API in this process with a token."""

    def __init__(self, token, caller=None):
        self.token, self.caller = token, caller

    def __call__(self, method, path, body=None, expect=None):
        """Returns the reply's JSON. For an error, `expect` must give the status, and the message is returned."""
        data = body if isinstance(body, bytes) else "" if body is None else json.dumps(body)
        headers = {"Authorization": f"Bearer {self.token}"}
        reply = Client().generic(method, f"/api/v1{path}", data, "application/json", headers=headers)
        assert reply.status_code in ([expect] if expect else [200, 201, 204]), reply.content
        if reply.status_code >= 400:
            return reply.json()["detail"]
        return reply.json() if reply.content and "json" in reply["Content-Type"] else reply.content

    def launch(self, yaml="run: work", **fields):
        return self("POST", "/jobs", {"yaml": yaml, **fields})["job_ids"][0]

    def browser(self):
        client = Client()
        self.caller.user.refresh_from_db()
        client.force_login(self.caller.user, "django.contrib.auth.backends.ModelBackend")
        return client


@pytest.fixture
def team(world, settings, tmp_path):
    """`owner`, `teammate` and `viewer` are in the private workspace `lab`, and `outsider` is not."""
    from users.accounts.actions import create_user
    from users.tokens.issue import issue_token
    from users.workspaces.actions import create_workspace

    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher", *settings.PASSWORD_HASHERS]
    settings.ENCRYPTION_KEY_FILE = tmp_path / "encryption.key"
    cast = {"admin": world.admin}
    for name in ("owner", "teammate", "outsider", "viewer"):
        user = create_user(world.admin, name, f"the old words of {name}", "viewer" if name == "viewer" else "user")
        cast[name] = type(world.admin)(user)
    create_workspace(world.admin, "lab", private=True, members=["owner", "teammate", "viewer"])
    actors = {name: Actor(issue_token(caller.user, "test"), caller) for name, caller in cast.items()}
    return SimpleNamespace(**actors, with_token=Actor, job=lambda job_id: Actor(world.job_token(job_id)))
