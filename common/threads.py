"""Runs synchronous code, such as views and queries, for the web server's event loop."""

from collections.abc import Callable
from functools import partial

from anyio import CapacityLimiter, to_thread
from django.db import close_old_connections


def call_and_close_connections[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Call `function`, then return this thread's database connection to the pool, as the end of a request does."""
    try:
        return function(*arguments)
    finally:
        close_old_connections()


class ThreadPool:
    """Runs at most `size` calls at once. Further calls wait on the event loop, and idle threads exit."""

    def __init__(self, size: int) -> None:
        self._limiter = CapacityLimiter(size)

    async def run[*Arguments, Result](self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call `function` on a thread, then return that thread's database connection to the connection pool."""
        return await to_thread.run_sync(
            partial(call_and_close_connections, function, *arguments), limiter=self._limiter
        )
