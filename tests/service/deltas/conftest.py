import shutil

import pytest

from benchmarks.drill.servers import Redis as RedisServer
from tests.service.subagents.team import team  # noqa: F401


@pytest.fixture
def redis_server(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("Requires redis-server.")
    with RedisServer(tmp_path) as server:
        yield server
