"""The process's limit on open files, which bounds its sockets."""

import resource
from contextlib import suppress

_TARGET_LIMIT = 65_536


def get_open_file_limit() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _TARGET_LIMIT if soft_limit == resource.RLIM_INFINITY else soft_limit


def raise_open_file_limit() -> None:
    """Raise the soft limit, often 1,024, to `_TARGET_LIMIT` or to the hard limit if that is lower."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _TARGET_LIMIT if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _TARGET_LIMIT)
    if new_limit > get_open_file_limit():
        # macOS may reject a value below its reported hard limit.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
