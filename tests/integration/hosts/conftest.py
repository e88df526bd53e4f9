from tests.support.windows import lab, window  # noqa: F401
