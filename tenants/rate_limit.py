"""Limits a tenant's requests per minute. They are counted in Redis, or in each process while Redis is unavailable."""

import logging
import math
import threading
import time

from cachetools import cached
from django.conf import settings
from limits import RateLimitItem, RateLimitItemPerMinute
from limits.errors import StorageError
from limits.storage import MemoryStorage, RedisStorage
from limits.strategies import FixedWindowRateLimiter
lazy from redis import ConnectionPool

from common.errors import RateLimited
from tenants.models import Tenant

logger = logging.getLogger(__name__)

_REDIS_TIMEOUT_SECONDS = 0.5
_REDIS_COOLDOWN_SECONDS = 10


class RequestCounter:
    def __init__(self, redis_url: str) -> None:
        self._local_limiter = FixedWindowRateLimiter(MemoryStorage())
        self._redis_limiter = FixedWindowRateLimiter(_create_redis_storage(redis_url)) if redis_url else None
        self._redis_cooldown_ends_at = 0.0

    def record_request(self, limit: RateLimitItem, key: str) -> int:
        """Count one request for `key`. Return the seconds to wait, or 0 if it is within `limit`."""
        if self._redis_limiter and time.monotonic() >= self._redis_cooldown_ends_at:
            try:
                return _hit_limiter(self._redis_limiter, limit, key)
            except StorageError as error:
                # Without a cooldown, every request would wait for the timeout.
                self._redis_cooldown_ends_at = time.monotonic() + _REDIS_COOLDOWN_SECONDS
                logger.warning("Redis failed (%s), so this process counts requests by itself.", error.storage_error)
        return _hit_limiter(self._local_limiter, limit, key)


def _create_redis_storage(url: str) -> RedisStorage:
    # This waits until `redis` is imported. `limits` would reject the module while another thread is importing it.
    pool = ConnectionPool.from_url(
        url, socket_timeout=_REDIS_TIMEOUT_SECONDS, socket_connect_timeout=_REDIS_TIMEOUT_SECONDS
    )
    return RedisStorage(url, connection_pool=pool, key_prefix="kernova:rate", wrap_exceptions=True)


def _hit_limiter(limiter: FixedWindowRateLimiter, limit: RateLimitItem, key: str) -> int:
    if limiter.hit(limit, key):
        return 0
    return max(math.ceil(limiter.get_window_stats(limit, key).reset_time - time.time()), 1)


@cached({}, condition=threading.Condition())
def _get_request_counter(redis_url: str) -> RequestCounter:
    return RequestCounter(redis_url)


def enforce_rate_limit(tenant: Tenant) -> None:
    """Count one request, and raise `RateLimited` above the tenant's limit.

    Call it after authentication, so that an anonymous client cannot use up the limit.
    """
    max_requests = tenant.max_requests_per_minute
    if wait_seconds := _get_request_counter(settings.REDIS_URL).record_request(
        RateLimitItemPerMinute(max_requests), str(tenant.pk)
    ):
        raise RateLimited(f"The organisation may make {max_requests:,} requests a minute.", retry_after=wait_seconds)
