from tests.support.host_sessions import create_session, lab  # noqa: F401
