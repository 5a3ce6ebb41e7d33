"""The tables of users, workspaces, tokens, secrets and the audit log."""

import unicodedata
from typing import Any

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.contrib.auth.hashers import make_password, verify_password
from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Q
from django.utils import timezone
from django.utils.crypto import salted_hmac

from skyweb.base.database import writing
from skyweb.spec.values import split_infra
from users import password_hashes, usernames

DEFAULT_WORKSPACE = "default"
OPERATOR = "skyweb manage"  # The audit log's actor for a command that is run on the server's machine.


def fold(username: str) -> str:
    """Returns the form in which usernames are compared, so that no two users differ only in case or Unicode form.

    This is done in Python because SQLite's `lower` handles only ASCII.
    """
    return unicodedata.normalize("NFKC", username.strip().casefold()).casefold()


class Role(models.TextChoices):
    ADMIN = "admin"
    USER = "user"
    VIEWER = "viewer"


class UserManager(BaseUserManager["User"]):
    def get_by_natural_key(self, username: str | None) -> "User":
        return self.get(folded_name=fold(username or ""))

    def create_superuser(self, username: str, password: str | None = None, email: str = "") -> "User":
        """Creates an admin. Used by Django's `createsuperuser`, and to create the first user."""
        if not usernames.is_valid(username):
            raise ValidationError(usernames.RULE)
        user = User(username=username, email=email, role=Role.ADMIN)
        user.set_password(password)
        with writing(wake=None):
            user.save()
            user.workspaces.set(Workspace.objects.filter(name=DEFAULT_WORKSPACE))
            AuditEntry.objects.create(actor=OPERATOR, action="user.create", detail=f"{user} (admin)")
        return user


class User(AbstractBaseUser):
    username = models.CharField(max_length=150, unique=True)
    folded_name = models.TextField(unique=True, editable=False)  # fold(username), by which users are looked up.
    email = models.EmailField(blank=True)
    role = models.CharField(max_length=10, choices=Role, default=Role.USER)
    is_service = models.BooleanField(
        "service account", default=False, help_text="A service account has tokens and no password."
    )
    is_active = models.BooleanField("active", default=True)
    created_at = models.DateTimeField(default=timezone.now, editable=False)
    # A removed user keeps their row, because jobs refer to it. A constraint keeps them inactive, so unable to sign in.
    removed_at = models.DateTimeField(null=True, blank=True, editable=False)
    # How many times the user has been deactivated. Each increase ends their sessions: see `get_session_auth_hash`.
    deactivations = models.PositiveIntegerField(default=0, editable=False)

    USERNAME_FIELD = "username"
    REQUIRED_FIELDS = ["email"]  # This gives `createsuperuser` its --email.
    objects = UserManager()

    class Meta:
        constraints = [
            models.CheckConstraint(condition=Q(removed_at=None) | Q(is_active=False), name="removed_is_inactive")
        ]

    def save(self, *args: Any, **options: Any) -> None:
        self.folded_name = fold(self.username)
        super().save(*args, **options)

    @property
    def has_password(self) -> bool:
        return bool(self.password) and self.has_usable_password()

    def check_password(self, raw_password: str | None) -> bool:
        """Like Django's, but rejects a typed password that is itself a hash, and is safe against a concurrent reset.

        An outdated hash is upgraded only if it is still the stored one, so that the upgrade cannot undo a reset.
        """
        is_correct, is_outdated = verify_password(raw_password, self.password)
        if not is_correct or password_hashes.is_hash(raw_password or ""):
            return False
        if is_outdated:
            rehashed = make_password(raw_password)
            with writing(wake=None):
                if User.objects.filter(id=self.id, password=self.password).update(password=rehashed):
                    self.password = rehashed
                    return True
            self.refresh_from_db(fields=["password"])
            return self.check_password(raw_password)
        return True

    def get_session_auth_hash(self) -> str:
        """Returns a value that changes with the password and at each deactivation. Django then ends old sessions.

        Counting deactivations keeps old sessions from working again when the user is reactivated.
        """
        password_hmac = super().get_session_auth_hash()
        if not self.deactivations:
            return password_hmac
        return salted_hmac("session", f"{password_hmac} {self.deactivations}", algorithm="sha256").hexdigest()

    # Django admin checks permissions through the next three methods. Each allows exactly the active admins.
    @property
    def is_staff(self) -> bool:
        return self.is_active and self.role == Role.ADMIN

    def has_perm(self, permission: str, obj: object = None) -> bool:
        return self.is_staff

    def has_module_perms(self, app_label: str) -> bool:
        return self.is_staff


class Workspace(models.Model):
    name = models.SlugField(max_length=63, unique=True)
    private = models.BooleanField(default=False, help_text="Only its members and admins see a private workspace.")
    members = models.ManyToManyField(User, blank=True, related_name="workspaces")
    allowed_infra = models.JSONField(
        null=True, blank=True, help_text="A list of `local`, `KIND` and `KIND/NAME`. Null allows any infra."
    )

    def __str__(self) -> str:
        return self.name

    def allows_infra(self, infra: str) -> bool:
        """Whether this workspace's pools may use `infra`. A hand-joined pool has an empty one, which is allowed."""
        if self.allowed_infra is None or not infra:
            return True
        return not {infra.lower(), split_infra(infra.lower()).kind}.isdisjoint(map(str.lower, self.allowed_infra))


class Token(models.Model):
    """An API token or a one-time sign-in link. Only the digest is stored, so the database reveals no usable token."""

    class Purpose(models.TextChoices):
        API = "api"
        SIGN_IN_LINK = "link"

    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=100)
    purpose = models.CharField(max_length=10, choices=Purpose, default=Purpose.API)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)
    # A token's expiry is capped at its parent's, and revoking a token also revokes its descendants. So verifying a
    # token never needs to read its ancestors.
    parent = models.ForeignKey(
        "self",
        models.CASCADE,
        null=True,
        blank=True,
        related_name="+",
        help_text="The token that created this one. This one stops working when that one does.",
    )
    is_sign_in = models.BooleanField(
        "a person's own sign-in",
        default=False,
        help_text="Tokens created with a sign-in have no parent, so they outlive it.",
    )

    def __str__(self) -> str:
        return self.name

    @property
    def status(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= timezone.now() else "active"


class Secret(models.Model):
    """An encrypted value that task files refer to by name. It is for one user, one workspace, or everyone."""

    class Scope(models.TextChoices):  # A secret named with no scope is looked up in this order.
        PERSONAL = "personal"
        WORKSPACE = "workspace"
        GLOBAL = "global"

    name = models.CharField(max_length=255)
    scope = models.CharField(max_length=10, choices=Scope)
    workspace = models.ForeignKey(Workspace, models.CASCADE, null=True, blank=True, related_name="secrets")
    owner = models.ForeignKey(
        User, models.PROTECT, related_name="secrets", help_text="The user who first stored the secret."
    )
    sealed_value = models.TextField(editable=False)
    created_at = models.DateTimeField(null=True, default=timezone.now, editable=False)  # Null if it is not known.
    updated_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["name", "owner"], condition=Q(scope="personal"), name="one_personal_secret"
            ),
            models.UniqueConstraint(fields=["name", "workspace"], name="one_workspace_secret"),
            models.UniqueConstraint(fields=["name"], condition=Q(scope="global"), name="one_global_secret"),
            models.CheckConstraint(
                condition=Q(scope="workspace", workspace__isnull=False) | (~Q(scope="workspace") & Q(workspace=None)),
                name="workspace_fits_scope",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.scope}.{self.name}"


class AuditEntry(models.Model):
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=150)  # A name rather than a foreign key, so the entry outlives the user.
    action = models.CharField(max_length=50)
    detail = models.TextField(blank=True)

    class Meta:
        verbose_name_plural = "audit log"
        indexes = [models.Index(fields=[column, "id"]) for column in ("actor", "action")]

    def __str__(self) -> str:
        return f"{self.actor} {self.action}"
