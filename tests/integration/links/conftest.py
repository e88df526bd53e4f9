import pytest
import uvloop


@pytest.hookimpl(optionalhook=True)
def pytest_asyncio_loop_factories(config, item):
    """Links run on the node's loop."""
    return {"uvloop": uvloop.new_event_loop}
