import pytest


@pytest.fixture(autouse=True)
def no_tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
