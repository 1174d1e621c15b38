"""The two buses, and the publisher and reader on top of them."""

import threading

import pytest
from redis import Redis

from agents.deltas import publisher as publisher_module
from agents.deltas.memory_bus import MemoryBus
from agents.deltas.protocol import MAX_STREAM_CHUNKS, STREAM_EXPIRY_SECONDS, BusUnavailable, TextChunk
from agents.deltas.publisher import MAX_DRAFT_CHARACTERS, DeltaPublisher
from agents.deltas.reader import DeltaReader, TextFeed
from agents.deltas.redis_bus import RedisBus
from runtime.security.redaction import Redactor
from tests.waiting import wait_until


@pytest.fixture(params=["memory", "redis"])
def bus(request):
    return MemoryBus() if request.param == "memory" else RedisBus(request.getfixturevalue("redis_server").url)


class BlockableBus(MemoryBus):
    """While `is_available` is clear, an append blocks. It then fails, like a request that times out."""

    def __init__(self):
        super().__init__()
        self.is_available, self.is_blocked = threading.Event(), threading.Event()

    def append_chunks(self, chunks):
        if not self.is_available.is_set():
            self.is_blocked.set()
            self.is_available.wait()
            raise BusUnavailable
        return super().append_chunks(chunks)


def read_texts(bus, key, last_id="0"):
    return [chunk.text for _, chunk in bus.read_chunks({key: last_id}).get(key, ())]


def wait_for_draft(feed, expected):
    wait_until(lambda: feed.draft and feed.draft.text == expected)


def test_a_stream_is_appended_to_replaced_and_deleted(bus):
    assert bus.append_chunks({"a": TextChunk(1.5, 0, "é"), "b": TextChunk(1.5, 3, "lost")}) == ["b"]
    [(first_id, first_chunk)] = bus.read_chunks({"a": "0", "b": "0"})["a"]
    assert first_chunk == TextChunk(1.5, 0, "é")
    bus.append_chunks({"a": TextChunk(1.5, 1, "more")})
    assert read_texts(bus, "a", first_id) == ["more"]
    bus.append_chunks({"a": TextChunk(2.5, 0, "new")})
    assert read_texts(bus, "a") == read_texts(bus, "a", first_id) == ["new"]
    bus.delete_streams(["a"])
    assert read_texts(bus, "a") == read_texts(bus, "b") == []


def test_a_redis_stream_is_capped_and_expires(redis_server):
    bus = RedisBus(redis_server.url)
    for offset in range(MAX_STREAM_CHUNKS + 5):
        bus.append_chunks({"a": TextChunk(1, offset, "x")})
    with Redis.from_url(redis_server.url) as redis:
        assert redis.xlen("a") == MAX_STREAM_CHUNKS
        assert 0 < redis.ttl("a") <= STREAM_EXPIRY_SECONDS


def test_text_is_published_only_once_it_is_watched_and_is_deleted_after_the_claim():
    bus = MemoryBus()
    publisher, reader = DeltaPublisher(bus), DeltaReader(bus)
    with publisher.open_buffer("late", Redactor()) as late, publisher.open_buffer("early", Redactor()) as early:
        for delta in "Many deltas":
            late.write_text(delta)
        with reader.watch_stream("early", list) as feed:
            early.write_text("Watched")
            wait_for_draft(feed, "Watched")
        assert read_texts(bus, "late") == []
        with reader.watch_stream("late", list) as feed:
            wait_for_draft(feed, "Many deltas")
        assert read_texts(bus, "late") == ["Many deltas"]
    wait_until(lambda: read_texts(bus, "late") == read_texts(bus, "early") == [])


def test_the_first_text_is_published_at_once_and_later_text_is_coalesced(monkeypatch):
    monkeypatch.setattr(publisher_module, "_COALESCING_SECONDS", 3_600)
    bus = MemoryBus()
    publisher = DeltaPublisher(bus)
    bus.announce_watched(["a", "b"])
    with publisher.open_buffer("a", Redactor()) as first, publisher.open_buffer("b", Redactor()) as second:
        first.write_text("One")
        wait_until(lambda: read_texts(bus, "a") == ["One"])
        for delta in " two three":
            first.write_text(delta)
        second.write_text("Wakes the publisher")
        wait_until(lambda: read_texts(bus, "b"))
        assert read_texts(bus, "a") == ["One", " two three"]


def test_a_blocked_bus_does_not_block_the_writer_and_the_text_arrives_after_it_recovers():
    bus = BlockableBus()
    publisher, reader = DeltaPublisher(bus), DeltaReader(bus)
    with reader.watch_stream("a", list) as feed, publisher.open_buffer("a", Redactor()) as buffer:
        buffer.write_text("One")
        assert bus.is_blocked.wait(30)
        buffer.write_text(" two")
        bus.is_available.set()
        wait_for_draft(feed, "One two")


def test_a_full_or_expired_stream_is_rewritten_for_a_later_reader(monkeypatch):
    monkeypatch.setattr(publisher_module, "MAX_STREAM_CHUNKS", 2)
    bus = MemoryBus()
    publisher = DeltaPublisher(bus)
    bus.announce_watched(["a"])
    with publisher.open_buffer("a", Redactor()) as buffer:
        for delta, expected in [("1", ["1"]), ("2", ["1", "2"]), ("3", ["123"])]:
            buffer.write_text(delta)
            wait_until(lambda expected=expected: read_texts(bus, "a") == expected)
        bus.delete_streams(["a"])
        buffer.write_text("4")
        wait_until(lambda: read_texts(bus, "a") == ["1234"])


def test_a_draft_is_published_up_to_its_limit():
    bus = MemoryBus()
    publisher, reader = DeltaPublisher(bus), DeltaReader(bus)
    with publisher.open_buffer("a", Redactor()) as buffer:
        for _ in range(3):
            buffer.write_text("x" * (MAX_DRAFT_CHARACTERS // 2 + 1))
        with reader.watch_stream("a", list) as feed:
            wait_for_draft(feed, "x" * MAX_DRAFT_CHARACTERS)


def test_a_feed_skips_chunks_after_a_gap_and_those_of_a_stale_worker():
    feed = TextFeed()
    chunks = [(1, 4, "trimmed"), (2, 0, "One"), (1, 3, "stale"), (2, 3, " two"), (2, 9, "gap")]
    feed.apply_chunks([(str(index), TextChunk(*chunk)) for index, chunk in enumerate(chunks)])
    assert feed.draft == TextChunk(2, 0, "One two")
