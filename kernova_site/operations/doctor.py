"""Checks an installation without changing it or calling a provider. A failure is a part that does not work."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from cryptography.fernet import InvalidToken
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connection

from agents.execution.leases import find_tenants_with_work
from common.database import get_connection_error, is_migrated
from common.encryption import verify_encryption_keys
from common.plugins import get_plugins
from kernova_site import environment
from kernova_site.health import check_broker, find_write_error
from kernova_site.models import Process
from kernova_site.operations.heartbeat import build_current_process, verify_key_compatibility
from routing.catalogue import get_refreshed_router
from routing.cooldowns import list_platform_cooldowns
from routing.flags import FlagUsage, list_flags_in_use
from routing.models import ProviderCredential
from runtime.catalogue import CatalogueError, load_catalogue
from runtime.providers.failures import FailureReason
from runtime.router import Router
from runtime.text.strings import truncate_text
from tenants.models import Tenant


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warning", "failure", "skipped"]
    message: str
    fix: str = ""


DoctorCheck = Callable[[], Iterator[Finding]]


def _is_embedded() -> bool:
    return connection.vendor == "sqlite"


def _check_database() -> Iterator[Finding]:
    if error := get_connection_error():
        yield Finding("failure", f"It is unreachable: {error}", "Start the database, or correct DATABASE_URL.")
    else:
        yield Finding("ok", f"{connection.display_name} answers.")


def _check_migrations() -> Iterator[Finding]:
    if is_migrated():
        yield Finding("ok", "All are applied.")
    else:
        yield Finding("failure", "Some are not applied.", "Run `kernova migrate`.")


def _check_storage() -> Iterator[Finding]:
    if error := find_write_error():
        fix = "Free disk space, or point DATABASE_URL at a writable database."
        yield Finding("failure", f"Nothing can be stored: {error}", fix)
    else:
        yield Finding("ok", "The database accepts writes.")


def _check_proxies() -> Iterator[Finding]:
    networks = settings.KERNOVA_TRUSTED_PROXIES
    if any(network.prefixlen == 0 for network in networks):
        fix = "Set KERNOVA_TRUSTED_PROXIES to your proxies' addresses."
        yield Finding("warning", "Every sender is trusted, so a client can forge its address.", fix)
    else:
        yield Finding("ok", f"Forwarded headers are accepted from {', '.join(map(str, networks)) or 'no sender'}.")


def _check_broker_connection() -> Iterator[Finding]:
    if not settings.REDIS_URL and _is_embedded():
        yield Finding("ok", "In memory, as `kernova serve` needs.")
    elif not settings.REDIS_URL:
        yield Finding("warning", "There is none, so workers poll and request limits are not shared.", "Set REDIS_URL.")
    elif check_broker() == "ok":
        yield Finding("ok", "Redis answers.")
    else:
        message = "Redis is unreachable. Tasks still run, but workers poll and request limits are not shared."
        yield Finding("failure", message, "Start Redis, or correct REDIS_URL.")


def _check_workers() -> Iterator[Finding]:
    if slot_counts := list(Process.live.filter(task_slots__gt=0).values_list("task_slots", flat=True)):
        yield Finding("ok", f"{len(slot_counts)} alive, for {sum(slot_counts)} tasks at once.")
    elif _is_embedded() and not find_tenants_with_work():
        yield Finding("warning", "None is alive.", "Start `kernova serve`.")
    else:
        command = "serve" if _is_embedded() else "worker"
        yield Finding("failure", "None is alive, so no task runs.", f"Start `kernova {command}`.")


def _check_encryption_keys() -> Iterator[Finding]:
    try:
        verify_encryption_keys()
        verify_key_compatibility(build_current_process())
    except ImproperlyConfigured as error:
        problem, _, fix = str(error).partition(". ")
        yield Finding("failure", f"{problem}.", fix or "Correct the variable.")
    else:
        yield Finding("ok", "They read every stored secret.")


def _check_setup() -> Iterator[Finding]:
    if _is_embedded():
        yield Finding("ok", f"Embedded, in {settings.KERNOVA_HOME}.")
        return
    if unset_names := [
        name for name in ("KERNOVA_SECRET_KEY", "KERNOVA_ENCRYPTION_KEYS") if not environment.read_string(name)
    ]:
        fix = f"Set {' and '.join(unset_names)} on every machine. The encryption key is in {settings.KERNOVA_HOME}."
        yield Finding("warning", "A key is generated, so only this machine has it.", fix)
    if settings.KERNOVA_BEHIND_TLS:
        yield Finding("ok", f"Served at {settings.KERNOVA_PUBLIC_URL}.")
    else:
        yield Finding("warning", "Logins may travel without TLS.", "Set KERNOVA_PUBLIC_URL to your https address.")


def _check_catalogue() -> Iterator[Finding]:
    try:
        yield Finding("ok", f"{len(load_catalogue(settings.KERNOVA_MODELS_FILE).models)} models.")
    except CatalogueError as error:
        yield Finding("failure", str(error), "Fix the file, or unset KERNOVA_MODELS_FILE to use the shipped one.")


def _list_stored_credentials() -> list[ProviderCredential]:
    """Return the enabled ones, or none if they cannot be read, which another check reports."""
    try:
        return list(ProviderCredential.objects.filter(enabled=True).select_related("tenant").order_by("created_at"))
    except Error, InvalidToken, ImproperlyConfigured:
        return []


def _check_providers() -> Iterator[Finding]:
    router, credentials = Router(load_catalogue(settings.KERNOVA_MODELS_FILE), os.environ), _list_stored_credentials()
    for name, endpoint in router.endpoints.items():
        if endpoint.configuration_error:
            yield Finding("failure", f"No request can be sent to {name}.", f"Correct {endpoint.configuration_error}.")
        else:
            yield Finding("ok", f"{name} is set up. `kernova check_models` tries it.")
    catalogue, provider_names = router.catalogue, set(router.endpoints)
    for key in credentials:
        if not key.get_base_url():
            fix = "Set its base URL under Provider keys, and check that its provider is in the catalogue."
            yield Finding("warning", f"The {key} of {key.tenant or 'the operator'} has no address.", fix)
        elif not key.tenant:
            provider_names.add(key.provider)
            yield Finding("ok", f"The {key} is set up. `kernova check_models` tries it.")
    for tier, names in catalogue.tiers.items():
        if provider_names and not any(catalogue.models[name].provider in provider_names for name in names):
            fix = "Add one of your providers' models to it in the catalogue, or choose one under Model Routing."
            yield Finding("warning", f"No model of the {tier} tier is set up.", fix)
    if not provider_names:
        variables = ", ".join(map(router.get_missing_setting, catalogue.providers.values()))
        fix = f"Set one of {variables}, or add a key under Provider keys."
        if any(key.tenant for key in credentials):
            yield Finding("warning", "Only organisations with their own key can run tasks.", fix)
        else:
            yield Finding("failure", "None is set up, so every task fails.", fix)


def _check_provider_health() -> Iterator[Finding]:
    endpoints = get_refreshed_router().endpoints
    fingerprints = {(name, endpoint.credential) for name, endpoint in endpoints.items()}
    cooldowns = [
        (entry, key)
        for entry, key in list_platform_cooldowns()
        if (key.enabled if key else (entry.provider, entry.credential) in fingerprints)
    ]
    for entry, key in cooldowns:
        if entry.reason in (FailureReason.AUTH, FailureReason.BILLING):
            location = "it under Provider keys" if key else endpoints[entry.provider].provider.key_variable
            fix = f"Check {location} and the account's balance."
        elif entry.until is None:
            fix = "Correct the model's name in the catalogue, then reset it under Provider health."
        else:
            fix = "Tasks use a fallback or wait, and it is tried again by itself. Provider health has the error."
        yield Finding(
            "warning", f"{entry.describe_subject(key)} is in cooldown after a failure ({entry.reason_label}).", fix
        )
    if not cooldowns:
        yield Finding("ok", "Nothing is in cooldown.")


def _format_flag_usage(usage: FlagUsage) -> str:
    users = [*(f"the {tier} tier" for tier in usage.tiers), *(f"{agent.tenant}/{agent}" for agent in usage.agents)]
    return f"{usage.flag.message} Used by {truncate_text(', '.join(users), 200)}."


def _check_prices() -> Iterator[Finding]:
    estimated_usages = [usage for usage in list_flags_in_use() if usage.flag.kind == "estimated"]
    for usage in estimated_usages:
        yield Finding(
            "warning", _format_flag_usage(usage), "Give it its own prices in the file that KERNOVA_MODELS_FILE names."
        )
    catalogue = get_refreshed_router().catalogue
    free_model_ids = [
        model.id
        for model in catalogue.models.values()
        if catalogue.providers[model.provider].needs_key and not model.usd_per_million_tokens.input
    ]
    if free_model_ids:
        message = f"Input to {', '.join(free_model_ids)} is priced at 0, so budgets do not count it."
        yield Finding("warning", message, "Set the provider's prices in the file that KERNOVA_MODELS_FILE names.")
    if not (estimated_usages or free_model_ids):
        yield Finding("ok", "Every model in use has prices of its own.")


def _check_retiring_models() -> Iterator[Finding]:
    retiring_usages = [usage for usage in list_flags_in_use() if usage.flag.kind != "estimated"]
    for usage in retiring_usages:
        yield Finding(
            "warning", _format_flag_usage(usage), "Choose another, in the catalogue's tiers or under Model Routing."
        )
    if not retiring_usages:
        yield Finding("ok", "None is in use.")


def _check_plugins() -> Iterator[Finding]:
    installed = get_plugins()
    enabled = {name for names in Tenant.objects.values_list("enabled_plugins", flat=True) for name in names}
    errors = dict.fromkeys(enabled - installed.keys(), "it is not installed")
    errors |= {plugin.id: plugin.error for plugin in installed.values() if plugin.error}
    for name, error in sorted(errors.items()):
        fix = "Install a working version on every machine and restart, or remove it and disable it."
        yield Finding("failure" if name in enabled else "warning", f"{name} has no tools: {error}", fix)
    if not errors:
        yield Finding("ok", f"{len(installed)} installed.")


# Maps a check's name to its function and the names of its prerequisite checks.
_CHECKS: dict[str, tuple[DoctorCheck, tuple[str, ...]]] = {
    "database": (_check_database, ()),
    "migrations": (_check_migrations, ("database",)),
    "storage": (_check_storage, ("migrations",)),
    "broker": (_check_broker_connection, ()),
    "workers": (_check_workers, ("migrations",)),
    "encryption keys": (_check_encryption_keys, ("migrations",)),
    "setup": (_check_setup, ()),
    "proxies": (_check_proxies, ()),
    "catalogue": (_check_catalogue, ()),
    "providers": (_check_providers, ("catalogue",)),
    "provider health": (_check_provider_health, ("catalogue", "migrations")),
    "prices": (_check_prices, ("catalogue", "migrations")),
    "retiring models": (_check_retiring_models, ("catalogue", "migrations")),
    "plugins": (_check_plugins, ("migrations",)),
}


def run_checks() -> dict[str, list[Finding]]:
    """Return the findings of every check by name. A check is skipped unless its prerequisites are "ok"."""
    report: dict[str, list[Finding]] = {}
    for name, (check, prerequisites) in _CHECKS.items():
        if unmet_prerequisites := [
            prerequisite for prerequisite in prerequisites if report[prerequisite][0].status != "ok"
        ]:
            report[name] = [Finding("skipped", f"Needs the {' and the '.join(unmet_prerequisites)}.")]
            continue
        try:
            report[name] = list(check())
        except Error as error:
            report[name] = [Finding("failure", f"The database failed: {error}", "Check the database and its log.")]
    return report
