"""Applies a script's delays and faults to the events of a streamed reply."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from runtime.simulator.errors import ProviderRejection
from runtime.simulator.exchange import Exchange
from runtime.simulator.server import ResponsePlan, StreamChunk
from runtime.simulator.steps import BrokenStream, Say
from runtime.simulator.streams import STREAM_RENDERERS, Event

_REPEAT_INTERVAL_SECONDS = 0.02


def build_stream_plan(
    plan: ResponsePlan, exchange: Exchange, say: Say, chunk_delay: float, fault: BrokenStream | None
) -> ResponsePlan:
    """Return `plan` with its JSON body replaced by the events of the same reply."""
    renderer = STREAM_RENDERERS[exchange.protocol](exchange, say)
    events = list(renderer.render_events(plan.response.body))
    sent_count = _count_sent_events(events, fault) if fault else len(events)
    chunks: list[StreamChunk] = []
    for event in events[:sent_count]:
        keep_alive = renderer.keep_alive.encoded if say.keep_alives and event is not events[-1] else b""
        chunks.append(StreamChunk(event.encoded + keep_alive, chunk_delay if event.is_delta else 0))
    ending: Iterable[StreamChunk] = ()
    match fault.fault if fault else None:
        case None | "close":
            pass
        case "disconnect":
            ending = [StreamChunk(event.encoded[: len(event.encoded) // 2]) for event in events[sent_count:][:1]]
            plan = replace(plan, disconnect=True)
        case "stall":
            ending = _repeat_event(b"")
        case "keep_alive":
            ending = _repeat_event(renderer.keep_alive.encoded)
        case "drip":
            ending = _repeat_event(events[sent_count - 1].encoded)
        case kind:
            rejection = ProviderRejection(kind=kind)
            response, exchange.error = rejection.render(exchange.provider, exchange.model, exchange.key, 0)
            ending = [StreamChunk(renderer.render_error(response.body).encoded)]

    def record_disconnect() -> None:
        exchange.client_disconnected = True

    return replace(plan, stream=itertools.chain(chunks, ending), on_client_disconnect=record_disconnect)


def _count_sent_events(events: list[Event], fault: BrokenStream) -> int:
    if fault.after_events is not None:
        return len(events[: fault.after_events])
    delta_indexes = [index for index, event in enumerate(events) if event.is_delta]
    return delta_indexes[(len(delta_indexes) - 1) // 2] + 1 if delta_indexes else 1


def _repeat_event(encoded: bytes) -> Iterator[StreamChunk]:
    return itertools.repeat(StreamChunk(encoded, _REPEAT_INTERVAL_SECONDS))
