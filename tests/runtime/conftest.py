from datetime import UTC, datetime

import pytest

from runtime.catalogue import load_catalogue
from runtime.router import Router
from runtime.simulator import Simulator


class FakeClock:
    """Advances only on request. It starts on a fixed date, so that no model retires during a test."""

    def __init__(self):
        self.time = datetime(2027, 1, 1, 12, tzinfo=UTC).timestamp()
        self.sleep_durations = []

    def now(self):
        return self.time

    def advance(self, seconds):
        self.time += seconds

    def sleep(self, seconds):
        self.sleep_durations.append(seconds)
        self.advance(seconds)


@pytest.fixture(scope="session")
def simulator_server():
    with Simulator() as server:
        yield server


@pytest.fixture
def simulator(simulator_server):
    """Fails on any rejected request. A test that expects one checks `rejections`, then calls `reset()`."""
    simulator_server.reset()
    yield simulator_server
    assert not [f"{request.model}: {request.error}" for request in simulator_server.rejections]


@pytest.fixture(scope="session")
def catalogue():
    return load_catalogue()


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(scope="session")
def endpoints(catalogue, simulator_server):
    """Shared, because each SDK client takes tens of milliseconds to build."""
    return Router(catalogue, simulator_server.environ()).endpoints


@pytest.fixture
def router(catalogue, simulator, clock, endpoints):
    """A router with all six providers configured and no cooldowns."""
    router = Router(catalogue, simulator.environ(), clock=clock)
    router.endpoints.update(endpoints)
    return router
