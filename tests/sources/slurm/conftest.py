import pytest

from tests.sources.slurm.rig import Slurm


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    made = Slurm(tmp_path)
    monkeypatch.setenv("PATH", made.path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_JOB_ID", "RAY_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return made
