"""Registers, connects and deletes MCP servers, for both the API and the admin."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from django.db import transaction
from django.db.models import QuerySet

from agents.mcp import connections
from agents.mcp.prefix_change import check_prefix_change
from agents.mcp.settings import build_server_config
from agents.models import McpListing, McpServer
from common.errors import ApiError, Conflict, NotFound
from runtime.tools.mcp import ServerConfig, ServerUnavailable, ToolListing
from tenants import audit
from tenants.audit import Actor
from tenants.models import Tenant
from tenants.redaction import build_tenant_redactor

# Lower than the MCP pool's per-tenant connection limit.
MAX_SERVERS = 25
_REFRESH_TIMEOUT_SECONDS = 10


class ServerUnavailableError(ApiError):
    status = 502
    code = "server_unavailable"


def query_servers_with_listing() -> QuerySet[McpServer]:
    return McpServer.objects.select_related("listing").defer("listing__content")


@transaction.atomic
def save_server(actor: Actor, server: McpServer, fields: Iterable[str] = ()) -> None:
    """Save `server`. A new `endpoint` disconnects it, since it may have other tools; new `credentials` do not."""
    if server._state.adding:
        Tenant.objects.select_for_update(no_key=True).get(pk=server.tenant_id)
        if McpServer.objects.filter(tenant=server.tenant_id).count() >= MAX_SERVERS:
            raise Conflict(f"An organisation can have at most {MAX_SERVERS} MCP servers.", code="too_many_servers")
        audit.save_instance(actor, server)
        return
    stored_server = _lock_server(server)
    check_prefix_change(server, stored_server.tool_prefix)
    audit.save_instance(actor, server, fields)
    server.refresh_from_db()
    if server.endpoint != stored_server.endpoint:
        disconnect_server(actor, server)
    elif not server.enabled:
        _close_on_commit(server)


def connect_server(actor: Actor, server: McpServer) -> None:
    """Fetch and store the server's tool listing. On failure, raise `ServerUnavailableError` and keep the previous
    listing.
    """
    if not server.enabled:
        raise Conflict("This MCP server is switched off. Enable it first.", code="server_disabled")
    config = build_server_config(server)
    try:
        listing = connections.fetch_listing(config)
    except ServerUnavailable as error:
        McpServer.objects.filter(pk=server.pk).update(last_error=str(error))
        raise ServerUnavailableError(str(error)) from None
    with transaction.atomic():
        if build_server_config(_lock_server(server)).key != config.key:
            raise Conflict("The server's transport was changed while it was connecting. Connect again.")
        _store_listing(server, listing)
        audit.record_change(actor, "connected", server, after={"tools": len(listing.tools)})
    server.refresh_from_db()


def refresh_changed_listings(tenant_id: str, timeout_seconds: float = _REFRESH_TIMEOUT_SECONDS) -> bool:
    """Fetch the listing of each server that has announced a change, and return whether any was fetched."""
    deadline = time.monotonic() + min(timeout_seconds, _REFRESH_TIMEOUT_SECONDS)
    refreshed = False
    for config in connections.get_pool().get_changed_servers(tenant_id):
        # After a failure the stored tools stay, and the next task tries again.
        with suppress(ServerUnavailable, NotFound):
            _replace_listing(config, connections.fetch_listing(config, deadline - time.monotonic()))
            refreshed = True
    return refreshed


@transaction.atomic
def _replace_listing(config: ServerConfig, listing: ToolListing) -> None:
    server = _lock_server(McpServer(pk=config.server_id))
    if not server.connected or build_server_config(server).key != config.key:
        return
    is_newly_incomplete = listing.partial not in ("", server.listing.partial)
    if not is_newly_incomplete and _serialise_listing(server, listing) != server.listing.content:
        _store_listing(server, listing)
        audit.record_change(Actor.from_system("MCP server"), "refreshed", server, after={"tools": len(listing.tools)})


def _store_listing(server: McpServer, listing: ToolListing) -> None:
    content, tool_count = _serialise_listing(server, listing), len(listing.tools)
    _delete_listing(server)
    McpListing.objects.create(server_id=server.pk, content=content, tool_count=tool_count, partial=listing.partial)


def _serialise_listing(server: McpServer, listing: ToolListing) -> str:
    redact = build_tenant_redactor(server.tenant_id).redact_known_secrets
    tools = tuple(
        replace(tool, description=redact(tool.description), problem=redact(tool.problem)) for tool in listing.tools
    )
    return json.dumps(replace(listing, tools=tools).to_json(), ensure_ascii=False)


@transaction.atomic
def disconnect_server(actor: Actor, server: McpServer) -> None:
    _lock_server(server)
    if _delete_listing(server):
        audit.record_change(actor, "disconnected", server)
    server.refresh_from_db()
    _close_on_commit(server)


@transaction.atomic
def delete_server(actor: Actor, server: McpServer) -> None:
    _close_on_commit(server)
    audit.delete_instance(actor, server)


def _delete_listing(server: McpServer) -> bool:
    """Delete the listing of `server`, clear its `last_error`, and return whether it had a listing."""
    McpServer.objects.filter(pk=server.pk).update(last_error="")
    return McpListing.objects.filter(server=server.pk).delete()[0] > 0


def _lock_server(server: McpServer) -> McpServer:
    stored = McpServer.objects.select_for_update(no_key=True).filter(pk=server.pk).first()
    if stored is None:
        raise NotFound("This MCP server has been deleted.")
    return stored


def _close_on_commit(server: McpServer) -> None:
    transaction.on_commit(partial(connections.close_connection, build_server_config(server)))
