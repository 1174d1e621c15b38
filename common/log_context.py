"""The ids that every log line of a request or a claim carries."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ids: ContextVar[dict[str, object]] = ContextVar("log_ids")


@contextmanager
def bind_log_ids(**ids: object) -> Iterator[None]:
    token = _ids.set(ids)
    try:
        yield
    finally:
        _ids.reset(token)


def add_log_ids(**ids: object) -> None:
    """Add ids that become known later, such as a request's tenant. Outside `bind_log_ids` it does nothing."""
    _ids.get({}).update(ids)


def get_log_ids() -> dict[str, str]:
    return {name: str(value) for name, value in _ids.get({}).items() if value is not None}
