import gzip
import itertools
import time
import tracemalloc

import pytest

from runtime.security.ssrf import SsrfGuard
from runtime.tools.base import Effect, ToolContext, ToolError
from runtime.tools.fetch import build_http_fetch_tool

TOOL = build_http_fetch_tool(SsrfGuard(["site.test"], lambda host: ["127.0.0.1"]), max_bytes=1000)
TRUNCATED_TEXT = "a" * 1000 + "\n[Cut off after 1,000 bytes.]"


def fetch_url(url, timeout_seconds=5):
    return TOOL.run({"url": url}, ToolContext(timeout_seconds=timeout_seconds))


def test_the_tool_is_an_opt_in_read_that_takes_only_a_url():
    assert (TOOL.name, TOOL.opt_in, TOOL.effect) == ("http-fetch", True, Effect.READ)
    assert TOOL.schema.find_argument_error({"url": "http://site.test", "method": "POST"})


def test_text_is_read_in_its_declared_character_set(site):
    site.pages["/"] = (200, {"Content-Type": "text/html; charset=latin-1"}, "café".encode("latin-1"))
    assert fetch_url(site.build_url()) == "café"


def test_a_redirect_is_followed_without_reading_its_body(site):
    site.pages["/old"] = (301, {"Location": "/"}, itertools.repeat(b"a" * 1000))
    assert fetch_url(site.build_url("/old")) == "hello"


def test_an_endless_page_is_truncated(site):
    site.pages["/"] = (200, {}, itertools.repeat(b"a" * 1000))
    assert fetch_url(site.build_url()) == TRUNCATED_TEXT


def test_the_limit_counts_decompressed_bytes(site):
    site.pages["/"] = (200, {"Content-Encoding": "gzip"}, gzip.compress(b"a" * 40_000_000))
    tracemalloc.start()
    text = fetch_url(site.build_url())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text == TRUNCATED_TEXT
    assert peak < 10_000_000


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nSlow: ", b"HTTP/1.0 200 OK\r\n\r\n"], ids=["headers", "body"])
def test_a_slowly_streamed_response_times_out(site, start):
    site.pages["/"] = (None, {}, itertools.chain([start], (time.sleep(0.02) or b"a" for _ in range(500))))
    with pytest.raises(ToolError, match="did not answer in time"):
        fetch_url(site.build_url(), timeout_seconds=0.2)


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ((200, {"Content-Type": "image/png"}, b"\x89PNG"), "image/png, not text"),
        ((200, {"Content-Type": "text/plain"}, b"\x7fELF\x00\x00"), "binary, not text"),
        ((200, {"Content-Type": "text/plain; charset=zlib"}, b"a"), "character set"),
        ((200, {"Content-Encoding": "gzip"}, b"not gzip"), "DecodingError"),
        ((404, {}, b"No such page" * 1000), "HTTP 404. No such page"),
        ((302, {"Location": "/"}, b""), "more than 5 redirects"),
        ((302, {"Location": "ftp://site.test/"}, b""), "http:// or https://"),
        ((302, {"Location": "http://xn--/"}, b""), "(?i)url|fetch failed"),
    ],
)
def test_an_unreadable_response_gives_a_short_error(site, page, message):
    site.pages["/"] = page
    with pytest.raises(ToolError, match=message) as caught:
        fetch_url(site.build_url())
    assert len(str(caught.value)) < 600


def test_a_private_host_is_refused_directly_and_after_a_redirect(site):
    private_url = site.build_url(host="inside.test")
    site.pages["/out"] = (302, {"Location": private_url}, b"")
    for url in (private_url, site.build_url("/out")):
        with pytest.raises(ToolError, match="not a public address"):
            fetch_url(url)
    assert [path for _, path in site.requests] == ["/out"]
