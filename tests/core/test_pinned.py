"""Pinning against a stand-in for the driver. tests/gpu has the real one."""

import ctypes
from unittest import mock

import pytest
import torch

from vllm_asym_moe.core.pinned import pinned, pinned_empty


@pytest.fixture
def driver(monkeypatch):
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 0})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    return runtime


def test_the_exact_size_is_pinned_until_the_last_view_goes(driver):
    last_bytes = []
    driver.cudaHostUnregister.side_effect = lambda at: last_bytes.append(ctypes.string_at(at, 2))
    tensor = pinned(torch.full((3, 5000), 0x0707, dtype=torch.int16))
    address, row = tensor.data_ptr(), tensor[2].view(torch.uint8)
    driver.cudaHostRegister.assert_called_once_with(address, 30_000, 1)
    del tensor
    assert not last_bytes
    del row
    driver.cudaHostUnregister.assert_called_once_with(address)
    assert last_bytes == [b"\7\7"]  # it was still mapped then


def test_a_refusal_is_a_memory_error_and_no_later_launch_gets_it(driver):
    driver.cudaHostRegister.return_value = 2
    pending = mock.patch.object(torch, "ones", side_effect=RuntimeError("out of memory"))
    with pending as launch, pytest.raises(MemoryError, match="refused to pin 400 bytes"):
        pinned_empty((100,), torch.int32)
    launch.assert_called_once()
    driver.cudaHostUnregister.assert_not_called()
    with pytest.raises(MemoryError, match="the host has no"):
        pinned_empty((2**58,), torch.int32)
