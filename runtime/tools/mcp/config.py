"""The connection settings of an MCP server. Fields that may hold a secret are excluded from `repr`."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, StrictStr

from runtime.security.ssrf import parse_url
from runtime.text.input_errors import InvalidInput, validate_input
from runtime.text.strings import clean_text, compute_digest, dump_compact_json, truncate_text
from runtime.tools.base import ToolError

# A result of 10 MB fits, with its escapes and again as structured content.
MAX_MESSAGE_BYTES = 32_000_000
# Shorter values, such as "1" or "debug", are settings, and masking them would garble a message.
_MIN_SECRET_LENGTH = 8
_RESERVED_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "accept-encoding", "mcp-session-id"}


class ServerUnavailable(ToolError):
    """The server could not be reached or listed. No tool call was sent."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"The MCP server '{name}' is unavailable: {cause}.")


class SessionExpired(ServerUnavailable):
    """The server rejected the request because it no longer recognises the session."""


def _build_pattern_validator(pattern: str, cause: str) -> AfterValidator:
    def validate_value(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(cause)
        return value

    return AfterValidator(validate_value)


def _validate_url(value: str) -> str:
    parse_url(value)
    return value


def _validate_header_name(name: str) -> str:
    if name.lower() in _RESERVED_HEADERS:
        raise ValueError("is set by Kernova")
    return name


_Text = Annotated[StrictStr, Field(max_length=32_000), _build_pattern_validator(r"[^\x00]*", "should not hold a NUL")]
_VariableName = Annotated[
    StrictStr, _build_pattern_validator(r"[A-Za-z_][A-Za-z0-9_]{0,199}", "is not a variable name")
]
_HeaderName = Annotated[
    StrictStr,
    _build_pattern_validator(r"[A-Za-z0-9_.-]{1,200}", "is not a header name"),
    AfterValidator(_validate_header_name),
]
_HeaderValue = Annotated[
    _Text, _build_pattern_validator(r"(?! )[ -~]*(?<! )", "should be printable ASCII with no space at its ends")
]


@dataclass(frozen=True)
class StdioTransport:
    __pydantic_config__ = ConfigDict(extra="forbid")

    command: Annotated[_Text, Field(min_length=1)] = field(repr=False)
    args: Annotated[tuple[_Text, ...], Field(max_length=100)] = field(default=(), repr=False)
    env: Annotated[Mapping[_VariableName, _Text], Field(max_length=100)] = field(default_factory=dict, repr=False)

    def get_secrets(self) -> list[str]:
        return list(self.env.values())


@dataclass(frozen=True)
class HttpTransport:
    __pydantic_config__ = ConfigDict(extra="forbid")

    url: Annotated[StrictStr, AfterValidator(_validate_url)] = field(repr=False)
    headers: Annotated[Mapping[_HeaderName, _HeaderValue], Field(max_length=50)] = field(
        default_factory=dict, repr=False
    )

    def get_secrets(self) -> list[str]:
        url = parse_url(self.url)
        in_url = [self.url, url.password, url.query.decode(), *url.params.values(), *url.path.split("/")]
        # A server's error about "Bearer abc" may quote only "abc".
        return [*in_url, *self.headers.values(), *(value.rpartition(" ")[2] for value in self.headers.values())]


def parse_transport(data: object) -> StdioTransport | HttpTransport:
    """Parse `{type: "stdio", command, args, env}` or `{type: "http", url, headers}`."""
    if not isinstance(data, Mapping):
        raise InvalidInput("", "should be an object")
    fields = dict(data)
    match fields.pop("type", None):
        case "stdio":
            return validate_input(StdioTransport, fields)
        # The server's reply decides between streamable HTTP and SSE.
        case "http" | "sse":
            return validate_input(HttpTransport, fields)
    raise InvalidInput("type", "should be 'stdio', 'http' or 'sse'")


@dataclass(frozen=True)
class ServerConfig:
    tenant_id: str
    server_id: str
    name: str
    transport: StdioTransport | HttpTransport
    tool_prefix: str = ""
    # The operator registered the URL, so the SSRF guard allows its host even if it is private.
    trusted: bool = False

    @cached_property
    def key(self) -> tuple[str, str, str]:
        """The connection pool key: configs share a connection only if their keys are equal."""
        return (
            self.tenant_id,
            self.server_id,
            compute_digest(dump_compact_json([asdict(self.transport), self.trusted]), length=64),
        )

    @cached_property
    def secrets(self) -> tuple[str, ...]:
        """The values to keep out of messages and traces, longest first."""
        values = {value for value in self.transport.get_secrets() if len(value) >= _MIN_SECRET_LENGTH}
        values |= {dump_compact_json(value)[1:-1] for value in values}
        return tuple(sorted(values, key=len, reverse=True))

    def redact_text(self, text: str, max_characters: int = 4000) -> str:
        """Return the server's error `text` with secrets masked, truncated to `max_characters`."""
        for secret in self.secrets:
            text = text.replace(secret, "[redacted]")
        return clean_text(truncate_text(text, max_characters))

    def build_unavailable_error(self, cause: str) -> ServerUnavailable:
        if self.trusted and isinstance(self.transport, HttpTransport):
            # The tenant may not see the address of a server that the operator registered.
            cause = cause.replace(self.transport.url, "[redacted]")
            cause = re.sub(rf"\b{re.escape(parse_url(self.transport.url).raw_host.decode())}\b", "[redacted]", cause)
        return ServerUnavailable(self.name, self.redact_text(cause, 500))
