"""Tracks whether a server's tools may differ from those that it last listed."""

from contextlib import suppress

import anyio
from anyio.abc import TaskGroup
from mcp import Client
from mcp.client.subscriptions import SubscriptionLost
from mcp_types import ToolListChangedNotification
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from runtime.tools.mcp.streamable_http import HttpOutcome, current_http_outcome

_SUBSCRIBE_TIMEOUT_SECONDS = 2
_RESUBSCRIBE_DELAY_SECONDS = 30


class ToolChangeTracker:
    def __init__(self) -> None:
        self.has_changes = False

    async def handle_message(self, message: object) -> None:
        """Record a tool list change notification. This is the SDK's message handler."""
        self.has_changes |= isinstance(message, ToolListChangedNotification)

    async def start_tracking(self, client: Client, tasks: TaskGroup) -> None:
        capability = client.server_capabilities.tools
        if not (capability and capability.list_changed):
            return
        # Notifications from before this connection were missed.
        self.has_changes = True
        # From protocol version 2026-07-28 a server notifies only its subscribers.
        if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            tasks.start_soon(self._listen_for_changes, client, subscribed := anyio.Event())
            with anyio.move_on_after(_SUBSCRIBE_TIMEOUT_SECONDS):
                await subscribed.wait()

    async def _listen_for_changes(self, client: Client, subscribed: anyio.Event) -> None:
        current_http_outcome.set(HttpOutcome())
        # A server that rejects the subscription still serves calls.
        with suppress(Exception):
            while True:
                with suppress(SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as subscription:
                        self.has_changes = True
                        subscribed.set()
                        async for _ in subscription:
                            self.has_changes = True
                subscribed.set()
                await anyio.sleep(_RESUBSCRIBE_DELAY_SECONDS)
        subscribed.set()
