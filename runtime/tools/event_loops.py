"""Background event loops, on which synchronous callers run coroutines."""

import asyncio
import os
import threading

_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


def get_event_loop(name: str) -> asyncio.AbstractEventLoop:
    """Return the loop for `name` in this process. A fork inherits its parent's loop, but not the loop's thread."""
    with _lock:
        if (loop := _loops.get(key := (os.getpid(), name))) is None:
            loop = _loops[key] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
        return loop
