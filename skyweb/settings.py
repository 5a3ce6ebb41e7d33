"""Django's settings. Admins configure them with the environment variables listed in docs/reference/settings.md."""

import os
import re
import secrets
import sys
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

from skyweb.base import plugins
from skyweb.base.config import environment, signin_settings

PACKAGE_DIR = Path(__file__).resolve().parent
# A wheel puts the apps inside the package, so that they do not shadow other packages named `jobs` or `users`.
APPS_DIR = PACKAGE_DIR / "_apps" if (PACKAGE_DIR / "_apps").is_dir() else PACKAGE_DIR.parent
sys.path.insert(0, str(APPS_DIR))

GIB = 1 << 30
HOME = environment.home()
LOG_DIR = environment.private_folder(HOME / "logs")
UPLOAD_DIR = environment.private_folder(HOME / "uploads")
OUTPUT_DIR = environment.private_folder(HOME / "outputs")
WAKEUP_DIR = environment.private_folder(HOME / "wakeups")

# The URL at which users and workers reach the server when it is behind a proxy.
PUBLIC_ORIGIN, URL_PREFIX = signin_settings.public_url()
PUBLIC_URL = PUBLIC_ORIGIN + URL_PREFIX
# The URL at which the server's own machine reaches it, for local workers and SSH tunnels. `skyweb up` sets it.
LOCAL_URL = os.environ.get("SKYWEB_LOCAL_URL", "").strip().rstrip("/") or "http://127.0.0.1:8000"
WORKER_LOST_AFTER = environment.number("SKYWEB_WORKER_LOST_AFTER", 120, minimum=1)
HEARTBEAT = min(5, WORKER_LOST_AFTER / 8)
STOP_GRACE = environment.number("SKYWEB_STOP_GRACE", 30)
SHARED_PATHS = environment.paths_for_jobs("SKYWEB_SHARED_PATHS")
CALLBACK_TIME_LIMIT = environment.number("SKYWEB_CALLBACK_TIME_LIMIT", 60, minimum=1)
MAX_LOG_BYTES = int(environment.number("SKYWEB_MAX_LOG_GIB", 4) * GIB)
MAX_PACKED_UPLOAD_BYTES = int(environment.number("SKYWEB_MAX_UPLOAD_GIB", 4) * GIB)
MAX_UNPACKED_UPLOAD_BYTES = int(environment.number("SKYWEB_MAX_UNPACKED_GIB", 16) * GIB)
IDLE_GPU_BELOW = environment.number("SKYWEB_IDLE_GPU_BELOW", 5, minimum=1)
IDLE_GPU_AFTER = min(environment.number("SKYWEB_IDLE_GPU_AFTER", 600, minimum=1), 1e9)
IDLE_GPU_ACTION = environment.choice("SKYWEB_IDLE_GPU_ACTION", "flag", "stop", "ignore")
MAX_OUTPUT_BYTES = int(environment.number("SKYWEB_MAX_OUTPUT_GIB", 0) * GIB)
KEEP_SNAPSHOTS = int(environment.number("SKYWEB_KEEP_SNAPSHOTS", 3, minimum=1))
OUTPUT_INTERVAL = environment.number("SKYWEB_OUTPUT_INTERVAL", 60, minimum=1)
# Seconds for which an output that could not be saved stays on its worker, and for which it keeps a rented machine on.
UNSAVED_KEPT = min(environment.number("SKYWEB_UNSAVED_DAYS", 7), 36_500) * 86400
UNSAVED_MACHINE_KEPT = min(environment.number("SKYWEB_UNSAVED_MACHINE_HOURS", 6) * 3600, UNSAVED_KEPT)
# Maps each kind of data to its retention limits: (maximum age in days, maximum total bytes). 0 means no limit.
KEEP = {
    kind: (
        min(environment.number(f"SKYWEB_KEEP_{kind.upper()}_DAYS", 1 if kind == "requests" else 0), 36_500),
        environment.number(f"SKYWEB_KEEP_{kind.upper()}_GIB", 0) * GIB,
    )
    for kind in ("logs", "samples", "outputs", "uploads", "events", "audit", "requests")
}
DATA_UPLOAD_MAX_MEMORY_SIZE = 8 << 20
ADMIN_POLICY = os.environ.get("SKYWEB_ADMIN_POLICY", "").strip()
LOG_STORES = list(dict.fromkeys(map(str.lower, environment.words("SKYWEB_LOG_STORES"))))
PLUGIN_APPS = list(dict.fromkeys(map(str.lower, environment.words("SKYWEB_PLUGIN_APPS"))))

DEBUG = False
SECRET_KEY = environment.key_file(HOME / "signing.key", lambda: secrets.token_urlsafe(50))
ENCRYPTION_KEY_FILE = HOME / "encryption.key"
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *environment.words("SKYWEB_ALLOWED_HOSTS")]
if PUBLIC_URL:
    ALLOWED_HOSTS.append(urlsplit(PUBLIC_URL).hostname or "")
    CSRF_TRUSTED_ORIGINS = [PUBLIC_ORIGIN]

DATABASES = {"default": environment.database(HOME / "skyweb.sqlite3")}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    # Daphne's `runserver` also serves WebSockets. Daphne is slow to import, so only that command loads it as an app.
    *(["daphne"] if "runserver" in sys.argv else []),
    "users",  # Listed before `auth`, so that its `changepassword` and `createsuperuser` override Django's.
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_htmx",
    "ninja",
    "axes",
    "pools",
    "jobs",
    "skyweb.skycompat",
    "skyweb.ops",
    *map(plugins.app_path, PLUGIN_APPS),
]
MIDDLEWARE = [
    "skyweb.base.web.middleware.content_security_policy",
    "skyweb.base.web.middleware.api_errors_as_json",
    "skyweb.base.web.middleware.compatible_clients_only",
    "skyweb.base.web.middleware.no_null_characters",
    "users.signin.proxy.forwarded_headers_middleware",
    "skyweb.base.web.middleware.health_at_any_host",
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "users.signin.proxy.user_header_middleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "axes.middleware.AxesMiddleware",
    "users.signin.api_links.errors_as_pages",
    "skyweb.base.web.pages.PageMiddleware",
    *(["skyweb.ops.plugin_apps.Guard"] if PLUGIN_APPS else []),
]
ROOT_URLCONF = "skyweb.urls"
ASGI_APPLICATION = "skyweb.asgi.application"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [APPS_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "pools.maintenance.views.context",
                *(["skyweb.ops.plugin_apps.context"] if PLUGIN_APPS else []),
            ],
            "builtins": ["skyweb.base.web.template_filters"],
        },
    }
]
STATIC_URL = f"{URL_PREFIX}/static/"
STATICFILES_DIRS = [PACKAGE_DIR / "static"]

AUTH_USER_MODEL = "users.User"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.Argon2PasswordHasher", "users.password_hashes.ImportedHasher"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("UserAttributeSimilarity", "MinimumLength", "CommonPassword", "NumericPassword")
]
LOGIN_URL = f"{URL_PREFIX}/login/"
LOGIN_DAYS = min(environment.number("SKYWEB_LOGIN_DAYS", 90, minimum=1), 36_500)
AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "django.contrib.auth.backends.ModelBackend"]
# Count failed sign-ins by username and IP address together, so that someone else's guesses cannot lock a user out.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_USERNAME_CALLABLE = "users.passwords.check.throttle_key"
AXES_FAILURE_LIMIT = "users.passwords.check.failure_limit"
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_DISABLE_ACCESS_LOG = True  # skyweb's audit log already records sign-ins.
AXES_ENABLE_ADMIN = AXES_VERBOSE = False

PROXY = signin_settings.proxy()
SSO_ROLE = signin_settings.new_user_role()
if OIDC := signin_settings.oidc():
    INSTALLED_APPS += ["allauth.account", "allauth.socialaccount", "allauth.socialaccount.providers.openid_connect"]
    MIDDLEWARE += ["allauth.account.middleware.AccountMiddleware"]
    SOCIALACCOUNT_ADAPTER = "users.signin.oidc.Adapter"

BEHIND_TLS = PUBLIC_URL.startswith("https:")
# This key of `request.META` is set by users.signin.proxy. It has no HTTP_ prefix, so a client cannot forge it.
SECURE_PROXY_SSL_HEADER = ("skyweb.scheme", "https")
SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = BEHIND_TLS
SECURE_SSL_HOST = urlsplit(PUBLIC_URL).netloc or None
# Only pages are redirected to https. The CLI and agents follow no redirects, and use plain http on the server's own
# machine.
SECURE_REDIRECT_EXEMPT = [
    "^" + re.escape(f"{URL_PREFIX}/"[1:]) + r"(api/|metrics$|agent\.pyz$|sky/(?!auth/|dashboard))"
]
# HSTS binds a whole host and its subdomains, so under a path it is left to the host's owner. 30 days keeps the domain
# off browsers' preload lists, which require a year.
SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = BEHIND_TLS and not URL_PREFIX
SECURE_HSTS_SECONDS = 30 * 86400 if SECURE_HSTS_PRELOAD else 0
SILENCED_SYSTEM_CHECKS = ["security.W004"] if URL_PREFIX else []  # It asks for HSTS.
# Browsers share cookies between all ports of a host, so these names must differ from those of other Django sites. The
# `__Host-` prefix stops a sibling domain from setting these cookies. But it requires `Path=/`, which would send them
# to every other site on a shared host.
_cookie_prefix = ("__Secure-" if URL_PREFIX else "__Host-") if BEHIND_TLS else ""
SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = f"{_cookie_prefix}skyweb_session", f"{_cookie_prefix}skyweb_csrf"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = f"{URL_PREFIX}/"
SESSION_ENGINE = "users.signin.session_store"
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"

TIME_ZONE = "UTC"
# Django is about to put TIME_ZONE in TZ, where the agents that the server starts would take it for the machine's zone.
# `server_log.configure` puts this value back.
MACHINE_TZ = os.environ.get("TZ")
FORMAT_MODULE_PATH = "skyweb.base.web.locale"
USE_I18N = False

LOG_FORMAT = environment.choice("SKYWEB_LOG_FORMAT", "text", "json")
LOGGING_CONFIG = "skyweb.base.config.server_log.configure"
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "line": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s", "datefmt": "%Y-%m-%d %H:%M:%S %Z"}
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django": {"handlers": [], "level": "ERROR"}, "axes": {"level": "ERROR"}},
}
