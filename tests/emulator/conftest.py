import pytest


@pytest.fixture(params=["gfx1201", "gfx1100"])
def arch(request, poisoned_memory):
    return request.param
