"""Deskbrid's agent protocol, as an adapter on the commands that the native operations use."""

from conduit.node.adapters.deskbrid import agents, events, messages, sessions

__all__ = ["agents", "events", "messages", "sessions"]  # Importing them registers their operations.
