import pytest

from tests.service.webhooks.helpers import Receiver, create_resource, make_hook


@pytest.fixture
def hook(api):
    return make_hook(api)


@pytest.fixture
def start_receiver(transactional_db, settings):
    """A function that starts a `Receiver` and adds its host to `KERNOVA_ALLOW_PRIVATE_HOSTS`."""
    servers = []

    def start():
        servers.append(Receiver())
        settings.KERNOVA_ALLOW_PRIVATE_HOSTS = [server.host for server in servers]
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def receiver(start_receiver):
    return start_receiver()


@pytest.fixture
def callback(receiver, api):
    return create_resource(api, "callbacks", url=receiver.url)
