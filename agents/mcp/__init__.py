"""The MCP servers that are registered for tenants, and their tools."""
