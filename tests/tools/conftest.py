import pytest

from vllm_asym_moe.core.tiling.tuning_file import choose_plan


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty place for tuning files."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    choose_plan.cache_clear()
    yield tmp_path / "cache" / "vllm-asym-moe"
    choose_plan.cache_clear()
