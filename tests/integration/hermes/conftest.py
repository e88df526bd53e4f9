import contextlib

import pytest

from tests.support.fake_gateway import FakeGateway
from tests.support.fake_local_gateway import FakeLocalGateway


@pytest.fixture
def start_gateway():
    """`start_gateway("ops")` returns a running fake gateway that has that bot."""
    with contextlib.ExitStack() as stack:

        def start(*bots, dialect="blocking", **options):
            if dialect == "receipts":
                return stack.enter_context(FakeLocalGateway(*bots, **options))
            return stack.enter_context(FakeGateway(*bots, dialect=dialect, **options))

        yield start


@pytest.fixture
def hub(nodes):
    return nodes("hub")


@pytest.fixture
def connect_gateway(hub, start_gateway):
    """`connect_gateway("b", "ops")` starts a fake gateway, and connects it under the name b."""

    def connect(name, *bots, node=hub, settings=None, **options):
        fake = start_gateway(*bots, **options)
        endpoint = {"home": str(fake.home)} if fake.home else {"url": fake.url, "token": fake.token}
        node.call("connect.add", kind="hermes", name=name, settings=endpoint | (settings or {}))
        return fake

    return connect
