from tests.support.machines import clocks  # noqa: F401
