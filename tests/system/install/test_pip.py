"""Each way in starts from a new environment, with the pip that this Python came with."""

import sys
import zipfile

import pytest

from tests.system.install.conftest import call


@pytest.fixture
def venv(tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv"


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call("git", "clone", repository, folder)
    call(sys.executable, "-m", "build", "--no-isolation", cwd=folder)
    return folder / "dist"


def test_a_clone_runs_as_it_is(clone, assert_works):
    assert_works(sys.executable, "-m", "raytop", cwd=clone)


def test_make_demo_sets_itself_up(clone, venv):
    python = f"PYTHON={venv}/bin/python"
    assert "DEMO" in call("make", "demo", python, "ARGS=--once", cwd=clone, MAKEFLAGS="")[0]
    assert call("git", "status", "--porcelain", cwd=clone)[0] == ""


def test_pip_installs_a_clone(clone, venv, assert_works):
    call(venv / "bin/pip", "install", ".", cwd=clone)
    assert_works(venv / "bin/raytop")
    assert (venv / "share/man/man1/raytop.1").is_file()


def test_pip_installs_a_git_url(repository, venv, assert_works):
    call(venv / "bin/pip", "install", f"git+file://{repository}")
    assert_works(venv / "bin/python", "-m", "raytop")


@pytest.mark.parametrize("pattern", ["*-py3-none-any.whl", "*.tar.gz"])
def test_pip_installs_a_built_package(dist, pattern, venv, assert_works):
    (package,) = dist.glob(pattern)
    call(venv / "bin/pip", "install", package)
    assert_works(venv / "bin/raytop")


def test_the_wheel_holds_every_module_and_no_test(dist, repository):
    (wheel,) = dist.glob("*.whl")
    with zipfile.ZipFile(str(wheel)) as archive:
        packed = {name for name in archive.namelist() if name.endswith(".py")}
    assert packed == {
        str(path.relative_to(repository)) for path in repository.glob("raytop/**/*.py")
    }
