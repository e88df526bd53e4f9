"""The CLI, MCP, web and A2A front ends. They reach the node only through its socket."""
