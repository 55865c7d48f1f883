import pytest

from tests.system.ray.support import STATE, snapshot


@pytest.fixture(scope="session", autouse=True)
def inside_the_lab():
    if not (STATE / "ready").exists():
        pytest.skip("needs the lab: run `make test-ray`")


@pytest.fixture(scope="session")
def cluster(inside_the_lab):
    return snapshot()


@pytest.fixture(scope="session")
def actors(inside_the_lab):
    return snapshot("--view", "actors")["actors"]
