import zlib
from itertools import chain, count, repeat

import anthropic
import httpx2
import openai
import pytest

from runtime.providers import connections
from runtime.providers.connections import ClientPool
from runtime.providers.listing import list_models
from runtime.router import Router
from tests.runtime.model_calls import MESSAGES, ONE_PER_API, call_model, copy_router


@pytest.mark.parametrize("model", ONE_PER_API)
def test_a_request_equals_the_sdks_without_its_telemetry_headers(router, simulator, model):
    provider = router.catalogue.models[model].provider
    assert call_model(router, model).success
    assert call_model(router, model).success
    router_request = simulator.requests[-1]
    client_class = anthropic.Anthropic if model == MESSAGES else openai.OpenAI
    base_url = simulator.get_base_url(provider)
    path = router_request.path.removeprefix(httpx2.URL(base_url).path)

    client_class(api_key=simulator.get_api_key(provider), base_url=base_url).post(
        path, cast_to=httpx2.Response, body=router_request.body
    )

    sdk_request = simulator.requests[-1]
    assert (router_request.path, router_request.status) == (sdk_request.path, sdk_request.status)
    expected = {name: value for name, value in sdk_request.headers.items() if not name.startswith("x-stainless-")}
    assert router_request.headers == expected | {"content-length": str(len(router_request.raw))}


def test_sequential_calls_share_a_client_and_an_idle_one_is_closed(monkeypatch):
    clients, now = [], [0]
    monkeypatch.setattr(connections, "monotonic", lambda: now[0])

    def handle_request(request):
        if request.url.path == "/overlapping":
            send_get("/")
        return httpx2.Response(200, stream=httpx2.ByteStream(b"{}"))

    def make_client(**_):
        clients.append(httpx2.Client(transport=httpx2.MockTransport(handle_request)))
        return clients[-1]

    def send_get(path):
        assert pool.send_request(httpx2.Request("GET", f"http://provider.example{path}"), 5)[1] == b"{}"

    pool = ClientPool(make_client)
    send_get("/")
    send_get("/")
    assert len(clients) == 1
    send_get("/overlapping")
    now[0] = 31
    send_get("/")
    assert [client.is_closed for client in clients] == [False, True]


class ChunkStream(httpx2.SyncByteStream):
    def __init__(self, chunks):
        self.chunks = chunks

    def __iter__(self):
        return self.chunks


def fetch_mock_response(response):
    pool = ClientPool(lambda **_: httpx2.Client(transport=httpx2.MockTransport(lambda _: response)))
    return pool.send_request(httpx2.Request("GET", "http://provider.example/"), 5)


def test_a_compressed_stream_of_empty_blocks_still_times_out(monkeypatch):
    monkeypatch.setattr(connections, "monotonic", count().__next__)
    compressor = zlib.compressobj(wbits=31)
    empty_blocks = chain([compressor.flush(zlib.Z_SYNC_FLUSH)], repeat(b"\x00\x00\x00\xff\xff", 100))

    with pytest.raises(httpx2.ReadTimeout):
        fetch_mock_response(
            httpx2.Response(200, headers={"Content-Encoding": "gzip"}, stream=ChunkStream(empty_blocks))
        )


def test_an_error_with_a_truncated_body_keeps_its_status():
    def iter_truncated_body():
        yield b'{"error"'
        raise httpx2.ReadError("reset")

    assert fetch_mock_response(httpx2.Response(429, stream=ChunkStream(iter_truncated_body())))[0].status_code == 429
    with pytest.raises(httpx2.ReadError):
        fetch_mock_response(httpx2.Response(200, stream=ChunkStream(iter_truncated_body())))


@pytest.mark.parametrize("model", ONE_PER_API)
@pytest.mark.parametrize(
    "setting", [("https_proxy", "gopher://user:hunter2@proxy.example"), ("SSL_CERT_FILE", "/none")]
)
def test_an_unusable_network_setting_is_named_and_costs_nothing(catalogue, simulator, monkeypatch, model, setting):
    monkeypatch.setenv(*setting)

    (attempt,) = call_model(Router(catalogue, simulator.environ()), model).attempts

    assert setting[0].upper() in attempt.error
    assert (attempt.cost, simulator.requests, "hunter2" in attempt.error) == (0, [], False)


@pytest.mark.parametrize("separator", ["", "/"])
@pytest.mark.parametrize(("provider", "model"), [("openai", "gpt-6-luna"), ("anthropic", "claude-sonnet-5")])
def test_a_query_in_the_base_url_follows_the_path(router, simulator, provider, model, separator):
    base_url = f"{simulator.get_base_url(provider)}{separator}?api-version=2026-10-21&scope=a%2Fb"
    router = copy_router(router, simulator, **{f"{provider.upper()}_BASE_URL": base_url})
    assert call_model(router, model).success
    assert model in [listed.name for listed in list_models(router.endpoints[provider])]
    assert [request.query for request in simulator.requests] == [{"api-version": "2026-10-21", "scope": "a/b"}] * 2
