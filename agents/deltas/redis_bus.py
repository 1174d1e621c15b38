"""The delta bus between processes: a Redis Stream for each task, and Pub/Sub for the notifications."""

import logging
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from agents.deltas.protocol import (
    MAX_STREAM_CHUNKS,
    RETRY_DELAY_SECONDS,
    STREAM_EXPIRY_SECONDS,
    BusUnavailable,
    Channel,
    Handler,
    TextChunk,
)

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 1
_PING_INTERVAL_SECONDS = 10


class RedisBus:
    """Implements `DeltaBus`. It uses one connection for each `subscribe` call and for each concurrent operation."""

    def __init__(self, url: str) -> None:
        self._redis = Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        # Unlike keys, channels are shared by all the databases of a server.
        self._channel_prefix = f"kernova:deltas:{self._redis.get_connection_kwargs().get('db', 0)}:"
        self._is_failing = False

    def subscribe(self, handlers: Mapping[Channel, Handler]) -> None:
        threading.Thread(target=self._receive_notifications, args=[handlers], name="delta-bus", daemon=True).start()

    def announce_watched(self, keys: Collection[str]) -> None:
        with self._convert_errors():
            self._notify_subscribers(self._redis, "watched", keys)

    def append_chunks(self, chunks: Mapping[str, TextChunk]) -> Collection[str]:
        # A transaction, so that no stream is left without an expiry.
        with self._convert_errors(), self._redis.pipeline() as pipeline:
            for key, chunk in chunks.items():
                pipeline.xadd(
                    key,
                    {"started_at": chunk.started_at, "offset": chunk.offset, "text": chunk.text},
                    maxlen=MAX_STREAM_CHUNKS if chunk.offset else 1,
                    approximate=False,
                    nomkstream=chunk.offset > 0,
                )
                pipeline.expire(key, STREAM_EXPIRY_SECONDS)
            self._notify_subscribers(pipeline, "appended", chunks)
            chunk_ids = pipeline.execute()[:-1:2]
        return [key for key, chunk_id in zip(chunks, chunk_ids, strict=True) if chunk_id is None]

    def read_chunks(self, last_ids: Mapping[str, str]) -> Mapping[str, list[tuple[str, TextChunk]]]:
        with self._convert_errors():
            streams: Any = self._redis.xread({key: last_id for key, last_id in last_ids.items()})  # noqa: C416
        return {key: [(chunk_id, _parse_chunk(fields)) for chunk_id, fields in entries] for key, entries in streams}

    def delete_streams(self, keys: Collection[str]) -> None:
        with self._convert_errors(), self._redis.pipeline(transaction=False) as pipeline:
            pipeline.unlink(*keys)
            self._notify_subscribers(pipeline, "closed", keys)
            pipeline.execute()

    def _notify_subscribers(self, client: Redis, channel: Channel, keys: Collection[str]) -> None:
        client.publish(self._channel_prefix + channel, " ".join(keys))

    def _receive_notifications(self, handlers: Mapping[Channel, Handler]) -> None:
        handlers_by_name = {self._channel_prefix + channel: handler for channel, handler in handlers.items()}
        while True:
            with suppress(BusUnavailable), self._convert_errors(), self._redis.pubsub() as subscription:
                subscription.subscribe(*handlers_by_name)
                is_ping_pending = False
                while (message := subscription.get_message(timeout=_PING_INTERVAL_SECONDS)) or not is_ping_pending:
                    if is_ping_pending := message is None:
                        # An unanswered ping ends the loop, which replaces a half-open connection.
                        subscription.ping()
                    elif message["type"] == "message":
                        handlers_by_name[message["channel"]](message["data"].split())
            time.sleep(RETRY_DELAY_SECONDS)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Raise `BusUnavailable` for a Redis error, and log only the first of consecutive errors."""
        try:
            yield
        except (RedisError, OSError) as error:
            if not self._is_failing:
                # The error's message is left out, because it may quote a chunk.
                logger.warning("Redis is unavailable (%s), so text is not streamed live.", type(error).__name__)
            self._is_failing = True
            raise BusUnavailable from None
        self._is_failing = False


def _parse_chunk(fields: Mapping[str, str]) -> TextChunk:
    return TextChunk(float(fields["started_at"]), int(fields["offset"]), fields["text"])
