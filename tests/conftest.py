import os

import pytest

_AMBIENT = (
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_JOB_HEADERS",
    "RAY_AUTH_TOKEN_PATH",
    "NO_COLOR",
    "RAYTOP_THEME",
)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """The developer's own cluster and proxy must not be found by a test."""
    for name in list(os.environ):
        if name in _AMBIENT or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
