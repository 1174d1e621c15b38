"""Turns the events of a call or a task into the HTTP response, streamed or not."""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace

import orjson
from django.http import HttpResponse, HttpResponseBase

from agents.lifecycle.streams import build_stream_response
from common.api.errors import to_api_error
from common.errors import ApiError, InternalError
from gateway.exchange import Answer
from gateway.protocols.parsing import Json
from gateway.protocols.writer import ReplyWriter
from runtime.catalogue.pricing import format_usd

logger = logging.getLogger(__name__)

MODEL_HEADER = "x-kernova-model"
COST_HEADER = "x-kernova-cost-usd"
KEEP_ALIVE_SECONDS = 15
# A stream's headers wait for its first text, so that they can name the model and an error can have its status. They
# go out earlier only to stay within the 60 seconds after which many proxies give up.
MAX_HEADER_DELAY_SECONDS = 40

# Pieces of text and then the `Answer`. An empty string is yielded after `KEEP_ALIVE_SECONDS` without any.
type Events = AsyncGenerator[str | Answer]


def build_json_response(body: Json, status: int = 200) -> HttpResponse:
    return HttpResponse(orjson.dumps(body), content_type="application/json", status=status)


def convert_error(error: Exception) -> ApiError:
    if (api_error := to_api_error(error)) is None:
        logger.error("A gateway request failed.", exc_info=error)
    return api_error or InternalError()


async def respond_whole(events: Events, writer: ReplyWriter) -> HttpResponseBase:
    [answer] = [event async for event in events if isinstance(event, Answer)]
    response = build_json_response(writer.render_reply(answer))
    response[COST_HEADER] = format_usd(answer.cost)
    return response


async def respond_with_stream(events: Events, writer: ReplyWriter) -> HttpResponseBase:
    deadline = time.monotonic() + MAX_HEADER_DELAY_SECONDS
    while not (first_event := await anext(events)) and time.monotonic() < deadline:
        pass
    return build_stream_response(_write_stream(first_event, events, writer))


async def _write_stream(event: str | Answer, events: Events, writer: ReplyWriter) -> AsyncIterator[bytes]:
    async with aclosing(events):
        start, texts = writer.start_stream(), []
        try:
            while isinstance(event, str):
                texts.append(event)
                yield start + (writer.write_text(event) if event else writer.keep_alive)
                start = b""
                event = await anext(events)
        except Exception as error:
            yield writer.fail_stream(convert_error(error))
        else:
            yield start + writer.finish_stream(replace(event, text="".join(texts)))
