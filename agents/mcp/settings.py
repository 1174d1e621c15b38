"""Validates a server's transport and availability, and separates the transport's secrets for storage."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from django.conf import settings

from agents.models import McpServer
from runtime.security.ssrf import SsrfGuard, parse_url
from runtime.text.input_errors import InvalidInput
from runtime.tools.availability import AllOf, AnyOf, Availability, EnvCondition, parse_availability
from runtime.tools.mcp import ServerConfig, StdioTransport, parse_transport

_MASK = "***"
# A path segment of at least this length is treated as a secret, because hosted servers put tokens in the path.
_MIN_TOKEN_CHARACTERS = 20


def build_ssrf_guard() -> SsrfGuard:
    return SsrfGuard(settings.KERNOVA_ALLOW_PRIVATE_HOSTS)


def build_transport_fields(data: object, *, managed: bool) -> dict[str, Any]:
    """Return the `McpServer.endpoint` and `credentials` values for the transport `data`, or raise `InvalidInput`."""
    transport = parse_transport(data)
    if isinstance(transport, StdioTransport):
        if not managed:
            raise InvalidInput("type", "should be 'http'; only staff can register a stdio server")
        endpoint = {"type": "stdio", "command": transport.command, "args": list(transport.args)}
        return {"endpoint": endpoint, "credentials": {"env": dict(transport.env)}}
    if not managed:
        try:
            build_ssrf_guard().check_url(transport.url)
        except InvalidInput as error:
            raise error.prepend_path("url") from None
    masked_url, url_secrets = _mask_url(transport.url)
    url_credentials = {"url": transport.url, "in_url": url_secrets} if url_secrets else {}
    return {
        "endpoint": {"type": "http", "url": masked_url},
        "credentials": {"headers": dict(transport.headers), **url_credentials},
    }


def _mask_url(text: str) -> tuple[str, list[str]]:
    """Return the URL with its secrets masked, and the secrets that were removed."""
    url = parse_url(text)
    segments = url.raw_path.decode().partition("?")[0].split("/")
    tokens = [segment for segment in segments if len(segment) >= _MIN_TOKEN_CHARACTERS]
    parts = [url.password or url.username, url.query.decode(), *url.params.values(), *map(unquote, tokens)]
    if not (secrets := list(filter(None, parts))):
        return text, []
    path = "/".join(_MASK if segment in tokens else segment for segment in segments)
    return f"{url.scheme}://{url.netloc.decode()}{path}{f'?{_MASK}' if url.query else ''}", secrets


def build_masked_transport(server: McpServer) -> dict[str, Any]:
    """Return the transport with the names of its headers or environment variables, but not their values."""
    credentials_key, output_key = (
        ("env", "env_names") if server.endpoint["type"] == "stdio" else ("headers", "header_names")
    )
    return {**server.endpoint, output_key: sorted(server.credentials[credentials_key])}


def build_server_config(server: McpServer) -> ServerConfig:
    secret_parts = {name: value for name, value in server.credentials.items() if name != "in_url"}
    transport = parse_transport(server.endpoint | secret_parts)
    return ServerConfig(
        str(server.tenant_id), str(server.pk), server.name, transport, server.tool_prefix, trusted=server.managed
    )


def check_availability(data: object, *, managed: bool) -> None:
    """Validate `data`. Only a `managed` server may use `env`: tool visibility reveals whether a variable is set."""
    availability = parse_availability(data or None)
    if not managed and (path := next(_iterate_env_condition_paths(availability), None)):
        raise InvalidInput(path, "can be 'env' only for a server that staff register")


def _iterate_env_condition_paths(availability: Availability) -> Iterator[str]:
    if isinstance(availability, EnvCondition):
        yield "kind"
    elif isinstance(availability, AllOf | AnyOf):
        group = "allOf" if isinstance(availability, AllOf) else "anyOf"
        for index, member in enumerate(availability.members):
            yield from (f"{group}[{index}].{path}" for path in _iterate_env_condition_paths(member))
