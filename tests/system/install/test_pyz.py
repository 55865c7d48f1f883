"""raytop.pyz, built by this Python. OTHER_PYTHONS names more interpreters to run it with."""

import os
import sys
import zipfile

import pytest

from tests.system.install.conftest import call

PYTHONS = [sys.executable, *os.environ.get("OTHER_PYTHONS", "").split()]
BARE = ("-S", "-s")  # no installed package can be imported


@pytest.fixture(scope="module")
def pyz(repository, tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "raytop.pyz"
    call(sys.executable, repository / ".ci/pyz/build.py", path)
    return path


@pytest.fixture
def cache(pyz, tmp_path):
    """The compiled archive that a first run leaves."""
    call(sys.executable, *BARE, pyz, "--version", XDG_CACHE_HOME=tmp_path)
    (path,) = (tmp_path / "raytop").iterdir()
    return path


def says_version(pyz, cache):
    return call(sys.executable, *BARE, pyz, "--version", XDG_CACHE_HOME=cache.parent.parent)[0]


@pytest.mark.parametrize("python", PYTHONS)
def test_it_runs_with_nothing_installed_and_leaves_only_its_cache(
    python, pyz, tmp_path, assert_works
):
    (tmp_path / "tmp").mkdir()
    assert_works(python, *BARE, pyz, TMPDIR=tmp_path / "tmp", XDG_CACHE_HOME="")
    assert list((tmp_path / "tmp").iterdir()) == []
    assert [path.suffix for path in (tmp_path / ".cache/raytop").iterdir()] == [".zip"]


@pytest.mark.parametrize("python", PYTHONS)
def test_it_runs_where_it_can_keep_no_cache(python, pyz, assert_works):
    assert_works(python, *BARE, pyz, XDG_CACHE_HOME=pyz)


def test_it_runs_by_its_own_name(pyz, tmp_path):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    assert "raytop" in call(pyz, "--version", PATH=path, XDG_CACHE_HOME=tmp_path)[0]


def test_a_cache_is_used_only_while_nobody_else_can_write_to_it(pyz, cache):
    with zipfile.ZipFile(str(cache), "w") as archive:
        archive.writestr("raytop/__init__.py", "")
        archive.writestr("raytop/cli.py", "def run(): print('from the cache')")
    assert says_version(pyz, cache) == "from the cache\n"
    cache.parent.chmod(0o777)
    assert says_version(pyz, cache).startswith("raytop")


TWO_THREADS = """
import threading
begun, looked = threading.Event(), threading.Event()

def run():
    threading.Thread(target=__import__, args=["raytop.slow"]).start()
    begun.wait()
    try:
        from raytop.slow import said
    finally:
        looked.set()
    print(said)
"""
SLOW = "from raytop import cli; cli.begun.set(); cli.looked.wait(0.5); said = 'whole'"


@pytest.mark.parametrize("python", PYTHONS)
def test_a_thread_waits_for_a_module_that_another_is_importing(python, pyz, tmp_path):
    call(python, *BARE, pyz, "--version", XDG_CACHE_HOME=tmp_path)
    (cache,) = (tmp_path / "raytop").iterdir()
    with zipfile.ZipFile(str(cache), "w") as archive:
        for name, code in (("__init__", ""), ("cli", TWO_THREADS), ("slow", SLOW)):
            archive.writestr(f"raytop/{name}.py", code)
    assert call(python, *BARE, pyz, XDG_CACHE_HOME=tmp_path)[0] == "whole\n"


def test_a_damaged_cache_is_written_again(pyz, cache):
    size = cache.stat().st_size
    cache.write_bytes(cache.read_bytes()[: size // 2])
    for _ in range(2):
        assert says_version(pyz, cache).startswith("raytop")
    assert cache.stat().st_size == size


def test_it_trusts_the_sites_authorities_or_else_its_own_list(cache, tmp_path):
    (tmp_path / "site.pem").write_text("the site's")
    where = "import certifi; print(certifi.where())"
    out, _ = call(
        sys.executable, *BARE, "-c", where, PYTHONPATH=cache, SSL_CERT_FILE=tmp_path / "site.pem"
    )
    assert out == f"{tmp_path}/site.pem\n"
    count = (
        "import certifi, ssl; certifi.SYSTEM_BUNDLES = ();"
        "print(len(ssl.create_default_context(cafile=certifi.where()).get_ca_certs()))"
    )
    assert int(call(sys.executable, *BARE, "-c", count, PYTHONPATH=cache, SSL_CERT_FILE="")[0]) > 50
