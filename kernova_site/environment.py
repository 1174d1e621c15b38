"""Parses the settings' environment variables. An invalid value raises `ImproperlyConfigured`, naming the variable."""

import contextlib
import math
import os
import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

from kernova_site.data_directory import prepare_data_path
lazy from common.postgresql import IdleTimeoutCursor, check_connection  # SQLite needs no psycopg.


def read_data_directory() -> Path:
    return Path(read_string("KERNOVA_HOME", ".kernova")).expanduser().resolve()


def read_string(name: str, default: str = "") -> str:
    """Return the variable `name`, or `default` if it is unset or blank, as in a copied `.env` template."""
    return os.environ.get(name, "").strip() or default


def read_list(name: str, default: str = "") -> list[str]:
    return re.findall(r"[^\s,;]+", read_string(name, default))


def read_boolean(name: str) -> bool:
    value = read_string(name, "false").lower()
    if value not in ("true", "false", "1", "0", "yes", "no", "on", "off"):
        raise ImproperlyConfigured(f"{name} must be true or false, not {read_string(name)!r}.")
    return value in ("true", "1", "yes", "on")


def read_choice(name: str, default: str, *alternatives: str) -> str:
    if (value := read_string(name, default).lower()) not in (default, *alternatives):
        raise ImproperlyConfigured(
            f"{name} must be one of {', '.join(sorted({default, *alternatives}))}, not {value!r}."
        )
    return value


def read_days(name: str, default: float) -> float:
    """Return the variable `name` as a number of days, capped at 100 years so that date arithmetic cannot overflow."""
    return min(read_positive_number(name, default), 36_500)


def read_public_url() -> str:
    url = read_string("KERNOVA_PUBLIC_URL").lower().removesuffix("/")
    if url and not re.fullmatch(r"https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d{1,5})?", url):
        raise ImproperlyConfigured("KERNOVA_PUBLIC_URL must look like https://kernova.example, with no path.")
    # A browser omits the default port from its `Origin` header.
    return url.removesuffix(":443" if url.startswith("https:") else ":80")


def read_networks(name: str, default: str = "") -> list[IPv4Network | IPv6Network]:
    try:
        return [ip_network(word) for word in read_list(name, default)]
    except ValueError as error:
        raise ImproperlyConfigured(f"{name} must list IP addresses or networks such as 10.0.0.0/8: {error}.") from None


def read_redis_url() -> str:
    url = read_string("REDIS_URL")
    with contextlib.suppress(ValueError):
        # Reading `port` raises `ValueError` if it is invalid.
        if not url or (url.startswith(("redis://", "rediss://")) and urlsplit(url).port != 0):
            return url
    raise ImproperlyConfigured("REDIS_URL must look like redis://host:6379/0, or start with rediss:// for TLS.")


def read_positive_number(name: str, default: float) -> float:
    value = read_string(name, str(default))
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value):
        raise ImproperlyConfigured(f"{name}={value} is ambiguous. Write it without a thousands separator.")
    with contextlib.suppress(ValueError):
        if 0 < (number := float(value)) < math.inf:
            return number
    raise ImproperlyConfigured(f"{name} must be a number above 0, written like 1000 or 2.5, not {value!r}.")


def read_positive_integer(name: str, default: int) -> int:
    if (number := read_positive_number(name, default)) % 1:
        raise ImproperlyConfigured(f"{name} must be a whole number, not {read_string(name)!r}.")
    return int(number)


def read_database_settings(data_directory: Path) -> dict[str, Any]:
    """Return Django's database settings for `DATABASE_URL`, or for SQLite in `data_directory` if it is unset."""
    url = read_string("DATABASE_URL")
    if url and not url.startswith(("postgres://", "postgresql://", "sqlite://")):
        raise ImproperlyConfigured("DATABASE_URL must start with postgres://, postgresql:// or sqlite://.")
    config: dict[str, Any] = (
        environ.Env.db_url_config(url)
        if url
        else {"ENGINE": "django.db.backends.sqlite3", "NAME": str(prepare_data_path(data_directory, "kernova.sqlite3"))}
    )
    options = config.setdefault("OPTIONS", {})
    if config["ENGINE"].endswith("sqlite3"):
        # IMMEDIATE makes a writer wait for the lock; a lock upgrade in mid-transaction fails without waiting.
        options.update(transaction_mode="IMMEDIATE", timeout=30, init_command="PRAGMA journal_mode=WAL")
        return config
    options["pool"] = {"min_size": 1, "max_size": read_positive_integer("KERNOVA_DB_POOL_SIZE", 16)}
    # The pool backs off exponentially until this timeout. `check_connection_pool` then restarts the reconnection.
    options["pool"]["reconnect_timeout"] = 2
    # With TCP's default timeouts, detecting a server that is lost in a failover would take hours.
    timeout_options = {
        "connect_timeout": 10,
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "tcp_user_timeout": 30_000,
    }
    options.update(timeout_options | options)
    options["pool"]["check"] = check_connection
    options["cursor_factory"] = IdleTimeoutCursor
    # A server-side cursor outlives its transaction, which PgBouncer's transaction pooling does not allow.
    config["DISABLE_SERVER_SIDE_CURSORS"] = True
    return config
