"""Rebuilds a protocol's ordinary reply body from its event stream, so that the adapters parse only one format."""

from runtime.catalogue.schema import Api
from runtime.providers.streams.accumulator import Accumulator
from runtime.providers.streams.chat import ChatAccumulator
from runtime.providers.streams.messages import MessagesAccumulator
from runtime.providers.streams.responses import ResponsesAccumulator

ACCUMULATORS: dict[Api, type[Accumulator]] = {
    "responses": ResponsesAccumulator,
    "messages": MessagesAccumulator,
    "chat": ChatAccumulator,
}
