import pytest

from runtime.simulator import Simulator
from tests.runtime.simulator.clients import Clients


@pytest.fixture(scope="package")
def simulator_and_clients():
    with Simulator() as simulator, Clients(simulator) as clients:
        yield simulator, clients


@pytest.fixture
def simulator(simulator_and_clients):
    simulator_and_clients[0].reset()
    return simulator_and_clients[0]


@pytest.fixture
def api(simulator_and_clients, simulator):
    return simulator_and_clients[1]
