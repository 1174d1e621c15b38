import asyncio
import logging
import threading

import httpx2
import pytest

from runtime.security.ssrf import AddressRefused, SsrfGuard, is_public_address
from runtime.text.input_errors import InvalidInput


def resolve_to_loopback(host):
    return ["127.0.0.1"]


def get_sync(ssrf_guard, url):
    with ssrf_guard.create_client(5, follow_redirects=True) as client:
        return client.get(url)


def get_async(ssrf_guard, url):
    async def send_request():
        async with ssrf_guard.create_async_client(follow_redirects=True) as client:
            return await client.get(url)

    return asyncio.run(send_request())


both_clients = pytest.mark.parametrize("get", [get_sync, get_async])

NOT_PUBLIC = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.0.0.9 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1
    :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2002:a00:1::1
    fc00::1 fe80::1%lo fec0::1 ff0e::1
"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_special_addresses_are_not_public(address):
    assert not is_public_address(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34"])
def test_ordinary_addresses_are_public(address):
    assert is_public_address(address)


def test_one_private_address_among_public_ones_refuses_the_host():
    assert SsrfGuard(resolver=lambda host: ["93.184.216.34"]).resolve_addresses("a.test", 80) == ["93.184.216.34"]
    with pytest.raises(AddressRefused):
        SsrfGuard(resolver=lambda host: ["93.184.216.34", "127.0.0.1"]).resolve_addresses("a.test", 80)


@both_clients
@pytest.mark.parametrize("host", ["site.test", "127.0.0.1", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_in_every_notation(get, host, site):
    with pytest.raises(AddressRefused):
        get(SsrfGuard(resolver=resolve_to_loopback), site.build_url(host=host))
    assert site.requests == []


@both_clients
def test_an_allowlisted_host_is_resolved_once_and_connected_at_that_address(get, site):
    answers = [["127.0.0.1"]]
    assert get(SsrfGuard(["Site.test"], lambda host: answers.pop()), site.build_url()).text == "hello"
    assert site.requests == [(f"site.test:{site.server_port}", "/")]


@both_clients
def test_the_next_address_is_tried_when_one_does_not_answer(get, site):
    assert get(SsrfGuard(["site.test"], lambda host: ["127.0.0.2", "127.0.0.1"]), site.build_url()).text == "hello"


@both_clients
def test_a_redirect_to_an_unlisted_private_host_is_refused(get, site):
    site.pages["/out"] = (302, {"Location": site.build_url(host="inside.test")}, b"")
    with pytest.raises(AddressRefused) as caught:
        get(SsrfGuard(["site.test"], resolve_to_loopback), site.build_url("/out"))
    assert [path for _, path in site.requests] == ["/out"]
    assert "127.0.0.1" not in str(caught.value)


@both_clients
def test_proxy_variables_are_ignored(get, site, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, site.build_url(host="127.0.0.1"))
    with pytest.raises(AddressRefused):
        get(SsrfGuard(resolver=resolve_to_loopback), site.build_url())
    assert site.requests == []


def test_an_allowlisted_port_allows_no_other_port():
    ssrf_guard = SsrfGuard(["site.test:8000"], resolve_to_loopback)
    assert ssrf_guard.resolve_addresses("site.test", 8000) == ["127.0.0.1"]
    with pytest.raises(AddressRefused):
        ssrf_guard.resolve_addresses("site.test", 8001)


def test_a_hanging_dns_lookup_times_out(site):
    released = threading.Event()
    with SsrfGuard(resolver=lambda host: released.wait() and []).create_client(0.05) as client:
        with pytest.raises(httpx2.ConnectTimeout):
            client.get(site.build_url())
        released.set()


def test_the_log_has_a_requests_origin_only(site, caplog):
    site.pages["/?key=planted"] = (200, {}, b"")
    with caplog.at_level(logging.INFO):
        get_sync(SsrfGuard(["site.test"], resolve_to_loopback), site.build_url("/?key=planted"))
    assert "http://site.test" in caplog.text
    assert "planted" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        *("", "site.test", "file:///notes", "ftp://site.test", "http://", "http://a.test:99999", "http://a.test/\n"),
        *("http://localhost", "http://a.LOCALHOST.", "http://127.1", "http://[::1]/", "http://a.test@127.0.0.1"),
        *("http://[", "http://a b.test/", "http://a<b.test", "http://a%b.test"),
        "http://a.test/" + "x" * 5000,
    ],
)
def test_registration_refuses_a_malformed_or_literally_private_url(url):
    with pytest.raises(InvalidInput):
        SsrfGuard(resolver=pytest.fail).check_url(url)


@pytest.mark.parametrize("url", ["https://a.test/hook", "http://localhost:9000", "http://[::1]:9000"])
def test_registration_accepts_names_and_listed_hosts_without_a_lookup(url):
    assert SsrfGuard(["localhost", "[::1]:9000"], pytest.fail).check_url(url) is None
