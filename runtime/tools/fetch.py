"""The built-in `http-fetch` tool: read the text at a public URL."""

from contextlib import closing
from typing import Any

import httpx2

from runtime.security.ssrf import SsrfGuard, describe_failure, parse_url
from runtime.text.input_errors import InvalidInput
from runtime.text.strings import clean_text, truncate_text
from runtime.tools.base import Effect, Tool, ToolContext, ToolError

MAX_REDIRECTS = 5
_HEADERS = {"User-Agent": "Kernova", "Accept": "text/*, application/json, */*;q=0.1"}
_TEXT_SUBTYPES = ("json", "jsonl", "xml", "yaml", "toml", "javascript")


def build_http_fetch_tool(ssrf_guard: SsrfGuard, *, max_bytes: int = 1_000_000, timeout_seconds: float = 20) -> Tool:
    def run(arguments: dict[str, Any], context: ToolContext) -> str:
        try:
            with (
                ssrf_guard.create_client(min(timeout_seconds, context.timeout_seconds), headers=_HEADERS) as client,
                closing(get_with_redirects(client, arguments["url"])) as response,
            ):
                if not response.is_success:
                    raise ToolError(f"HTTP {response.status_code}. {_read_error_detail(response)}".strip())
                return _read_text(response, max_bytes)
        except InvalidInput as error:
            raise ToolError(f"url: {error}") from None
        except httpx2.HTTPError as error:
            raise ToolError(f"The fetch failed: {describe_failure(error)}.") from None

    return Tool(
        name="http-fetch",
        description="Fetch the text at a public http or https URL with a GET request.",
        parameters={
            "type": "object",
            "properties": {"url": {"type": "string"}},
            "required": ["url"],
            "additionalProperties": False,
        },
        run=run,
        effect=Effect.READ,
        opt_in=True,
        timeout_seconds=timeout_seconds,
    )


def get_with_redirects(client: httpx2.Client, url: str) -> httpx2.Response:
    # httpx2 would follow redirects too, but it reads their bodies, however large.
    for _ in range(MAX_REDIRECTS + 1):
        response = client.send(client.build_request("GET", parse_url(url)), stream=True)
        if response.next_request is None:
            return response
        response.close()
        url = str(response.next_request.url)
    raise httpx2.TooManyRedirects(f"more than {MAX_REDIRECTS} redirects")


def read_response_prefix(response: httpx2.Response, max_bytes: int) -> bytes:
    """Return the first `max_bytes` of the decoded body, without receiving the rest."""
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) >= max_bytes:
            break
    return bytes(body[:max_bytes])


def _read_text(response: httpx2.Response, max_bytes: int) -> str:
    media_type = response.headers.get("content-type", "text/plain").partition(";")[0].strip().lower()
    if not media_type.startswith("text/") and not media_type.endswith(_TEXT_SUBTYPES):
        raise ToolError(f"The content is {truncate_text(media_type, 100)}, not text.")
    body = read_response_prefix(response, max_bytes + 1)
    try:
        text = body[:max_bytes].decode(response.encoding or "utf-8", "replace")
    except LookupError, UnicodeError:
        raise ToolError("The content's character set cannot be read.") from None
    if "\x00" in text[:1024]:
        raise ToolError("The content is binary, not text.")
    return clean_text(text) + (f"\n[Cut off after {max_bytes:,} bytes.]" if len(body) > max_bytes else "")


def _read_error_detail(response: httpx2.Response) -> str:
    try:
        return _read_text(response, 500)
    except ToolError:
        return ""
