"""Deltas between real web and worker processes."""

from contextlib import ExitStack

from redis import Redis

from common.open_files import raise_open_file_limit
from runtime.simulator import BrokenStream, Call, Say
from tests.service.deltas.clients import DeltaClient
from tests.service.web.sockets import format_request, open_socket, read_until
from tests.waiting import wait_until

# The stream stalls after half of the text.
STALLED_REPLY = BrokenStream("stall", reply=Say("First try, never ended", chunk_characters=11))


def submit_task(api):
    return api.post("/api/v1/tasks", {"goal": "Go.", "synthesize": False}).json()["id"]


def test_the_text_survives_a_killed_web_process_worker_and_redis(kernova, redis_server, api, simulator):
    simulator.script(STALLED_REPLY, BrokenStream("stall", reply=Say("Second try.never ended", chunk_characters=11)))
    simulator.script("Third try.")
    first_web, second_web = (kernova("web", "--port", "0", REDIS_URL=redis_server.url) for _ in range(2))
    worker = kernova("worker", REDIS_URL=redis_server.url)
    client = DeltaClient(submit_task(api))
    with first_web.wait_until_ready().create_client(api.token) as http_client, client.connect(http_client):
        client.read_until(lambda: client.text.startswith("First try,"))
    first_web.kill()
    with second_web.wait_until_ready().create_client(api.token) as http_client, client.connect(http_client):
        worker.kill()
        redis_server.crash()
        redis_server.start()
        worker = kernova("worker", REDIS_URL=redis_server.url)
        client.read_until(lambda: client.text.startswith("Second try"))
        worker.kill()
        redis_server.crash()
        kernova("worker", REDIS_URL=redis_server.url)
        assert client.read_until_finished() == "Third try."
    assert client.event_types.count("text_reset") == 2


def test_without_a_bus_the_text_comes_from_the_database(kernova, web_client, api, simulator):
    simulator.script(Say("Looking.", [Call("product_search", {"query": "boots"})]), "None found.")
    with DeltaClient(submit_task(api)).connect(web_client) as client:
        kernova("worker", REDIS_URL="")
        client.read_until(lambda: "tool_call" in client.event_types)
        assert client.text == "Looking."
        assert client.read_until_finished() == "None found."


def test_open_streams_share_two_redis_connections(kernova, redis_server, api):
    raise_open_file_limit()
    web = kernova("web", "--port", "0", REDIS_URL=redis_server.url).wait_until_ready()
    with ExitStack() as stack, Redis.from_url(redis_server.url) as redis:
        for _ in range(50):
            request = format_request(DeltaClient(submit_task(api)).url, api.token)
            read_until(open_socket(stack, web.url, request), b"event: submitted")
        wait_until(lambda: redis.info("commandstats").get("cmdstat_xread") and redis.pubsub_channels())
        # The others are this test's and the rate limiter's.
        assert redis.info("clients")["connected_clients"] == 4
