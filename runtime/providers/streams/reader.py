"""Reads one streamed reply: parses its events, reports its text, and describes what arrived if it breaks."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson

from runtime.catalogue.schema import Api
from runtime.providers import ADAPTERS
from runtime.providers.classification import classify_error
from runtime.providers.failures import FailureReason, PartialReply, ProviderFailure
from runtime.providers.streams import ACCUMULATORS
from runtime.providers.wire import SHAPE_ERRORS, RequestTarget, apply_price_options
from runtime.text.strings import clean_json, clean_text, truncate_text
from runtime.text.tokens import count_tokens

# Bounds the time spent on counting a broken stream's tokens. It exceeds every model's output limit.
_MAX_COUNTED_CHARACTERS = 1_000_000
# Waking a thread costs more CPU time than parsing an event, so reads are spaced by this share of the time for which
# the model has been writing. The first chunks are not delayed, and the last by at most `_MAX_READ_DELAY_SECONDS`.
_READ_DELAY_RATIO = 0.1
_MAX_READ_DELAY_SECONDS = 0.1


class StreamReader:
    """`write_text` receives each chunk of the reply's text. `request_body` is the body that was sent."""

    def __init__(
        self,
        api: Api,
        request_body: Any,
        idle_timeout_seconds: float,
        write_text: Callable[[str], None] | None,
        max_stream_seconds: float = 0,
    ) -> None:
        self.max_stream_seconds = max_stream_seconds
        self._api, self._request_body, self._write_text = api, request_body, write_text
        self._idle_timeout_seconds = idle_timeout_seconds
        self._accumulator = ACCUMULATORS[api]()
        self._may_buffer_tool_calls = self._accumulator.may_buffer_tool_calls and bool(request_body.get("tools"))
        self._has_events = self._has_failed = self._needs_cleaning = False
        self._writing_started_at: float | None = None

    @property
    def idle_timeout_seconds(self) -> float:
        accumulator = self._accumulator
        may_be_buffering = self._may_buffer_tool_calls and not accumulator.is_complete
        return math.inf if accumulator.expects_silence or may_be_buffering else self._idle_timeout_seconds

    @property
    def output_chunk_count(self) -> int:
        return len(self._accumulator.output_chunks)

    @property
    def is_complete(self) -> bool:
        return self._accumulator.is_complete and not self._has_failed

    def read_event(self, data: str) -> bool:
        """Return whether the stream has ended. Raises `ProviderFailure` for an error event or a malformed one."""
        accumulator = self._accumulator
        if data == "[DONE]":
            accumulator.add_done_marker()
        elif data and not accumulator.is_closed:
            try:
                event = self._parse_event(data)
                if event.get("error") or event.get("type") == "error":
                    raise self._build_error_failure(event)
                text = accumulator.add_event(event)
            except (*SHAPE_ERRORS, RecursionError) as error:
                raise self._build_protocol_failure(error) from None
            self._has_events = True
            if text and self._write_text:
                self._write_text(clean_text(text) if self._needs_cleaning else text)
        return accumulator.is_closed

    def compute_read_delay(self) -> float:
        if self._accumulator.expects_silence or self._accumulator.is_complete:
            self._writing_started_at = None
            return 0
        now = time.monotonic()
        self._writing_started_at = self._writing_started_at or now
        return min((now - self._writing_started_at) * _READ_DELAY_RATIO, _MAX_READ_DELAY_SECONDS)

    def build_body(self) -> Any:
        """Return the reply's ordinary body. Raises `ProviderFailure` unless a terminal marker has arrived."""
        if not self.is_complete:
            raise ProviderFailure(FailureReason.SERVER, "the stream ended before the reply did", maybe_billed=True)
        try:
            body = self._accumulator.build_body()
            # The round trip joins a surrogate pair that was split between two chunks.
            return clean_json(json.loads(json.dumps(body))) if self._needs_cleaning else body
        except (*SHAPE_ERRORS, RecursionError) as error:
            raise self._build_protocol_failure(error) from None

    def build_partial_reply(self, target: RequestTarget) -> PartialReply | None:
        """Return None if neither usage nor output has arrived."""
        envelope, usage = self._accumulator.envelope, None
        with suppress(*SHAPE_ERRORS):
            usage = apply_price_options(ADAPTERS[self._api].parse_usage(envelope.get("usage")), envelope, target)
        # A gateway may report 0 input tokens until its last event.
        usage = usage if usage and usage.input else None
        output = clean_text("".join(self._accumulator.output_chunks)[:_MAX_COUNTED_CHARACTERS])
        served_model = clean_text(truncate_text(str(envelope.get("model") or ""), 200))
        return PartialReply(usage, count_tokens(output), served_model) if usage or output else None

    def _parse_event(self, data: str) -> Any:
        self._needs_cleaning |= "\\u0000" in data
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            # Unlike orjson, this parser accepts lone surrogates and NaN.
            self._needs_cleaning = True
            return json.loads(data, parse_constant=lambda _: None)

    def _build_error_failure(self, event: Any) -> ProviderFailure:
        self._has_failed = True
        failure = classify_error(200, clean_json(event), request_body=self._request_body)
        was_run = self._has_events and failure.reason is not FailureReason.INVALID_REQUEST
        failure.maybe_billed = was_run or bool(self._accumulator.output_chunks)
        return failure

    def _build_protocol_failure(self, error: Exception) -> ProviderFailure:
        self._has_failed = True
        detail = f"the stream does not follow the protocol ({type(error).__name__})"
        return ProviderFailure(FailureReason.SERVER, detail, maybe_billed=True)
