import pytest

from vllm_asym_moe.core.tiling.tuning_file import choose_plan


@pytest.fixture(autouse=True)
def default_tiles(tmp_path, monkeypatch):
    """Keep the developer's own tuning files out of the figures."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    choose_plan.cache_clear()
