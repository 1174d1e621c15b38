"""Django settings. Operators change them through the variables in docs/configuration.md."""

from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import django_stubs_ext
from django.core.exceptions import ImproperlyConfigured
from django.utils.csp import CSP

from kernova_site import env_file, environment
from kernova_site.data_directory import get_or_create_key
from kernova_site.navigation import SIDEBAR

# Lets annotations such as `ModelAdmin[Agent]` be evaluated.
django_stubs_ext.monkeypatch()
env_file.load_env_file()

KERNOVA_HOME = environment.read_data_directory()
# Empty means the catalogue that ships with Kernova.
KERNOVA_MODELS_FILE = environment.read_string("KERNOVA_MODELS_FILE")
KERNOVA_LEASE_SECONDS = environment.read_positive_number("KERNOVA_LEASE_SECONDS", 30)
KERNOVA_ALLOW_PRIVATE_HOSTS = environment.read_list("KERNOVA_ALLOW_PRIVATE_HOSTS")
# The first key encrypts; every key decrypts.
KERNOVA_ENCRYPTION_KEYS = (
    environment.read_list("KERNOVA_ENCRYPTION_KEYS") or get_or_create_key(KERNOVA_HOME, "encryption_keys").split()
)
KERNOVA_WEB_THREADS = max(environment.read_positive_integer("KERNOVA_WEB_THREADS", 128), 4)
KERNOVA_GATEWAY_CALLS = environment.read_positive_integer("KERNOVA_GATEWAY_CALLS", 1_000)
KERNOVA_WEB_STREAMS = environment.read_positive_integer("KERNOVA_WEB_STREAMS", 8_000)
KERNOVA_DEBUG_TRAJECTORIES = environment.read_boolean("KERNOVA_DEBUG_TRAJECTORIES")
# Set only by `serve --demo`, when it runs on the simulator.
KERNOVA_SIMULATED = False
REDIS_URL = environment.read_redis_url()
KERNOVA_PUBLIC_URL = environment.read_public_url()
KERNOVA_BEHIND_TLS = KERNOVA_PUBLIC_URL.startswith("https:")
_DEFAULT_PROXIES = "127.0.0.1,::1" if KERNOVA_BEHIND_TLS else ""
KERNOVA_TRUSTED_PROXIES = environment.read_networks("KERNOVA_TRUSTED_PROXIES", _DEFAULT_PROXIES)
KERNOVA_PROXY_COUNT = environment.read_positive_integer("KERNOVA_PROXY_COUNT", 1)
KERNOVA_METRICS_TOKEN = environment.read_string("KERNOVA_METRICS_TOKEN")
KERNOVA_TRAJECTORY_DAYS = environment.read_days("KERNOVA_TRAJECTORY_DAYS", 90)
KERNOVA_HISTORY_DAYS = environment.read_days("KERNOVA_HISTORY_DAYS", 30)
KERNOVA_LOG_FORMAT = environment.read_choice("KERNOVA_LOG_FORMAT", "plain", "json")

DEBUG = False
# The prefix pads a generated key to the length that `check --deploy` requires.
SECRET_KEY = environment.read_string("KERNOVA_SECRET_KEY") or f"kernova-{get_or_create_key(KERNOVA_HOME, 'secret_key')}"
ALLOWED_HOSTS = environment.read_list("KERNOVA_ALLOWED_HOSTS", "localhost,127.0.0.1,[::1]")
if KERNOVA_PUBLIC_URL:
    _public_host = (urlsplit(KERNOVA_PUBLIC_URL).hostname or "").removesuffix(".")
    ALLOWED_HOSTS = [f"[{_public_host}]" if ":" in _public_host else _public_host]
DATA_UPLOAD_MAX_MEMORY_SIZE = 20 * 1024 * 1024

SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = KERNOVA_BEHIND_TLS
# `kernova_site.proxies` removes this header unless a trusted proxy sent it.
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
SECURE_REDIRECT_EXEMPT = [r"^(healthz|readyz)$"]
SECURE_HSTS_SECONDS = 365 * 86_400 if KERNOVA_BEHIND_TLS else 0
# Both options affect hosts that Kernova does not serve, so they are opt-in and `check --deploy` does not ask for them.
SECURE_HSTS_INCLUDE_SUBDOMAINS = environment.read_boolean("KERNOVA_HSTS_INCLUDE_SUBDOMAINS")
SECURE_HSTS_PRELOAD = environment.read_boolean("KERNOVA_HSTS_PRELOAD")
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
if SECURE_HSTS_PRELOAD and not SECURE_HSTS_INCLUDE_SUBDOMAINS:
    raise ImproperlyConfigured("KERNOVA_HSTS_PRELOAD requires KERNOVA_HSTS_INCLUDE_SUBDOMAINS=true.")
SECURE_CSP: dict[str, list[str]] = {
    "default-src": [CSP.NONE],
    # The admin theme's Alpine compiles the expressions in its attributes.
    "script-src": [CSP.SELF, CSP.UNSAFE_EVAL],
    # The theme, htmx and Swagger UI all write styles into the page.
    "style-src": [CSP.SELF, CSP.UNSAFE_INLINE],
    "img-src": [CSP.SELF, "data:"],
    "font-src": [CSP.SELF],
    "connect-src": [CSP.SELF],
    "form-action": [CSP.SELF],
    "base-uri": [CSP.NONE],
    # The theme opens a related record's form in a frame.
    "frame-src": [CSP.SELF],
    "frame-ancestors": [CSP.SELF],
}

# Much shorter than a lease, because workers that wait for a stalled worker's locks may exhaust their pools.
KERNOVA_IDLE_TRANSACTION_SECONDS = max(KERNOVA_LEASE_SECONDS / 3, 5)
DATABASES = {"default": environment.read_database_settings(KERNOVA_HOME)}
SERIALIZATION_MODULES = {"jsonl": "kernova_site.jsonl_serializer"}

INSTALLED_APPS = [
    "kernova_site",
    "unfold.apps.BasicAppConfig",
    "unfold.contrib.filters",
    "tenants.apps.InternalAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "axes",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "tenants.apps.TenantsConfig",
    "agents",
    "analytics",
    "routing",
    "webhooks",
]

MIDDLEWARE = [
    "common.middleware.bind_log_context",
    "kernova_site.proxies.apply_forwarded_headers",
    "common.middleware.set_public_host",
    "common.middleware.sanitize_request_url",
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "axes.middleware.AxesMiddleware",
]

ROOT_URLCONF = "kernova_site.urls"

AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "tenants.access.InternalAdminBackend"]
# By username and address together, so that one client's failures lock out no other client.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_CLIENT_IP_CALLABLE = "tenants.access.get_login_client_address"
AXES_FAILURE_LIMIT = 5
# People type passwords into the wrong field. The address may be logged.
AXES_SENSITIVE_PARAMETERS = ["username"]
AXES_COOLOFF_TIME = timedelta(minutes=15)
AXES_COOLOFF_MESSAGE = "Too many failed logins. Try again in 15 minutes."
AXES_RESET_ON_SUCCESS = AXES_ENABLE_RETRY_AFTER_HEADER = AXES_DISABLE_ACCESS_LOG = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = AXES_ENABLE_ADMIN = AXES_VERBOSE = False
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 12}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL = "admin:login"
LOGIN_REDIRECT_URL = "admin:index"

TIME_ZONE = "UTC"
USE_I18N = False

# A checkout has templates and static files beside this package. A wheel has them inside it, where `APP_DIRS` finds
# them. If `DIRS` listed them too, a template that extends another of the same name would extend itself.
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
_IS_CHECKOUT = not (_PACKAGE_DIRECTORY / "templates").is_dir()
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_PACKAGE_DIRECTORY.parent / "templates"] if _IS_CHECKOUT else [],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "kernova_site.overview.get_simulator_context",
            ]
        },
    }
]

STATIC_URL = "/static/"
STATICFILES_DIRS = [_PACKAGE_DIRECTORY.parent / "static"] if _IS_CHECKOUT else []
# Files are served from where they are installed, so there is no collectstatic step.
WHITENOISE_USE_FINDERS = True

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["tenants.api.auth.KeyAuthentication"],
    # A view without `permission_classes` rejects tenant keys.
    "DEFAULT_PERMISSION_CLASSES": ["tenants.api.auth.InternalAdmin"],
    "DEFAULT_PARSER_CLASSES": ["common.api.parsing.JsonObjectParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "common.api.parsing.LenientNegotiation",
    "DEFAULT_PAGINATION_CLASS": "common.api.pagination.ApiCursorPagination",
    "DEFAULT_SCHEMA_CLASS": "common.api.schema.ApiSchema",
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "common.api.errors.handle_exception",
    "URL_FORMAT_OVERRIDE": None,
    "TEST_REQUEST_DEFAULT_FORMAT": "json",
}

SPECTACULAR_SETTINGS = {
    "TITLE": "Kernova",
    "DESCRIPTION": "Run AI agents for your organisation. Send an API key as `Authorization: Bearer KEY`.",
    "VERSION": "1",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_AUTHENTICATION": [],
    "COMPONENT_SPLIT_REQUEST": True,
    # With 150 or more rows, Swagger UI renders only the visible ones, so the browser's search misses the rest.
    "SWAGGER_UI_SETTINGS": {"deepLinking": True, "filter": True},
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": f"{STATIC_URL}kernova/icon.svg",
    "ENUM_NAME_OVERRIDES": {
        "TaskStatusEnum": "agents.models.tasks.TaskStatus",
        "ApprovalStatusEnum": "agents.models.approvals.ApprovalStatus",
    },
}

UNFOLD = {
    "SITE_TITLE": "Kernova",
    "SITE_HEADER": "Kernova",
    "SITE_URL": None,
    "SITE_ICON": f"{STATIC_URL}kernova/icon.svg",
    "SITE_FAVICONS": [{"rel": "icon", "type": "image/svg+xml", "href": f"{STATIC_URL}kernova/icon.svg"}],
    "STYLES": [f"{STATIC_URL}kernova/admin.css"],
    "SIDEBAR": SIDEBAR,
    "DASHBOARD_CALLBACK": "kernova_site.overview.build_overview_context",
    "COLORS": {
        "primary": {
            "50": "oklch(97% .015 200)",
            "100": "oklch(94% .035 200)",
            "200": "oklch(89% .06 200)",
            "300": "oklch(82% .09 200)",
            "400": "oklch(73% .11 202)",
            "500": "oklch(63% .11 205)",
            "600": "oklch(52% .095 208)",
            "700": "oklch(45% .08 210)",
            "800": "oklch(39% .065 212)",
            "900": "oklch(33% .055 214)",
            "950": "oklch(25% .04 216)",
        }
    },
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "plain": {"()": "kernova_site.logs.PlainFormatter"},
        "json": {"()": "kernova_site.logs.JsonFormatter"},
    },
    # The level is on the handler too, because a library may set its own logger to DEBUG.
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": KERNOVA_LOG_FORMAT, "level": "INFO"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        # A 4xx is the client's error, and the response describes it.
        "django.request": {"level": "ERROR"},
        # A line for each claim suits a log collector, but not a terminal.
        "agents": {"level": "INFO" if KERNOVA_LOG_FORMAT == "json" else "WARNING"},
    },
}
