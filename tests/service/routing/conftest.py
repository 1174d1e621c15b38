import pytest

from routing.catalogue import get_router, reset_router
from runtime.simulator import Simulator


@pytest.fixture(autouse=True)
def _reset_router_cache():
    reset_router()
    yield
    reset_router()


@pytest.fixture
def providers(db, monkeypatch):
    """A simulator with editable model lists. `providers.connect(*names)` configures those providers, or all."""

    def connect(*names):
        for variable, value in simulator.environ(*names).items():
            monkeypatch.setenv(variable, value)
        reset_router()
        return get_router()

    with Simulator() as simulator:
        simulator.connect = connect
        yield simulator
