"""Tools from Model Context Protocol servers, behind a synchronous interface."""

from runtime.tools.mcp.config import HttpTransport, ServerConfig, ServerUnavailable, StdioTransport, parse_transport
from runtime.tools.mcp.listing import ListedTool, ToolListing
from runtime.tools.mcp.pool import McpPool

__all__ = [
    "HttpTransport",
    "ListedTool",
    "McpPool",
    "ServerConfig",
    "ServerUnavailable",
    "StdioTransport",
    "ToolListing",
    "parse_transport",
]
