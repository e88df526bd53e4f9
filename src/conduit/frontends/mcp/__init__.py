"""The MCP server: conduit as tools, for any agent host."""
