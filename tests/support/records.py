"""Message records and engines for tests that use the store with no node around it."""

import os

from conduit.model.message import Envelope, InboundState, MessageRecord, OutboundState
from conduit.protocol.clock import SystemClocks
from conduit.protocol.engine import Engine
from conduit.protocol.environment import Dependencies


class MemoryPrekeyStorage:
    def __init__(self):
        self.data = None

    def load(self):
        return self.data

    def save(self, data):
        self.data = data


def create_record(request_id, params=b"{}", **envelope_fields):
    """Return an unsaved record of a message between two local agents."""
    fields = {"sender": "from", "recipient": "to", "method": "method", "created_at": 1.5}
    envelope = Envelope(id=request_id, **fields | envelope_fields)
    return MessageRecord(envelope, "", "", OutboundState(7), InboundState(7), params)


def create_engine(storage, get_time, name="lab"):
    """Return an engine whose uptime and Unix time are both `get_time()`."""
    clocks = SystemClocks(get_time, get_time, "boot")
    dependencies = Dependencies(storage, MemoryPrekeyStorage(), clocks, os.urandom, lambda: None)
    return Engine(dependencies, name)
