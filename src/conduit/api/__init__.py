"""The local socket's request, response and event types."""
