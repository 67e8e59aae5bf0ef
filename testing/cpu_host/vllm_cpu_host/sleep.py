"""Sleep without a GPU: the weights keep their addresses, and lose their contents."""

import gc
import weakref

import torch
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend

POISON = 0xFF  # NaN in every float, and -1 in every signed integer


class WeightPool(SleepModeBackend):
    """Every tensor that was made since `gc.freeze` and still lives, whoever holds it."""

    def __init__(self):
        super().__init__()
        gc.collect()
        tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        self._storages = weakref.WeakSet(t.untyped_storage() for t in tensors if not t.is_meta)
        self._saved = []

    def suspend(self, level_or_addresses):
        """0.27 names the level, and keeps nothing at 2. Later releases name what may be lost."""
        for storage in self._storages:
            if isinstance(level_or_addresses, int):
                is_lost = level_or_addresses == 2
            else:
                is_lost = storage.data_ptr() in level_or_addresses
            if not is_lost:
                self._saved.append((storage, storage.clone()))
            storage.fill_(POISON)

    def resume(self, tags=None):
        while self._saved and (tags is None or "weights" in tags):
            storage, contents = self._saved.pop()
            storage.copy_(contents)
