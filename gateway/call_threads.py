"""Runs the router's blocking calls on threads of their own, so that a slow provider never occupies a view's thread."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import UUID

from django.conf import settings

from common.errors import RateLimited
from common.threads import call_and_close_connections
from tenants.concurrency import acquire_gateway_slot, acquire_upload_bytes

# The process waits for these threads when it exits, so a call that the shutdown cancels is still settled.
_executor = ThreadPoolExecutor(settings.KERNOVA_GATEWAY_CALLS, thread_name_prefix="gateway")


def start_call[Result](tenant_id: UUID, body_bytes: int, function: Callable[[], Result]) -> asyncio.Future[Result]:
    """Call `function` on a thread. Raises `RateLimited` if the tenant's share of threads or memory is in use."""
    with ExitStack() as stack:
        if not (
            stack.enter_context(acquire_gateway_slot(tenant_id))
            and stack.enter_context(acquire_upload_bytes(tenant_id, body_bytes))
        ):
            raise RateLimited("Too many gateway calls are in flight. Try again shortly.", retry_after=1)
        future = _executor.submit(contextvars.copy_context().run, lambda: call_and_close_connections(function))
        slots = stack.pop_all()
    future.add_done_callback(lambda _: slots.close())
    return asyncio.wrap_future(future)
