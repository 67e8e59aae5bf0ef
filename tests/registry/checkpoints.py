"""An architecture's quantized checkpoints, and the twin that they are held against."""

import re
import tempfile
from functools import lru_cache
from pathlib import Path
from unittest import mock

from vllm.platforms import current_platform

from tests.plugin.models import model_config
from tests.registry.architectures import BUILT
from tests.registry.loading import load, own_config_class
from tests.registry.recipes import Weights, save
from tests.registry.tiny import Draft


class Checkpoints:
    def __init__(self, architecture):
        row = BUILT[architecture]
        self._row = row
        self.is_draft = isinstance(row, Draft)
        self._tiny = BUILT[row.target] if self.is_draft else row
        self.weights = Weights(*row.build(self._tiny if self.is_draft else architecture))
        self.twin = self.load_twin(self.weights.values)

    def load(self, folder, quantization=None, **options):
        options = dict(dtype=self._tiny.dtype, draft=self.is_draft) | options
        return load(folder, quantization, **options)

    def modules_of_the_draft(self):
        own = self.weights.values.keys() - self._tiny.build(self._row.target)[1].keys()
        return {name.removesuffix(".weight") for name in own}

    def method_without_the_flag(self, folder):
        """Even where vLLM then finds that it has no such method for ROCm."""
        unverified = mock.patch.object(type(current_platform), "verify_quantization")
        with own_config_class(folder), unverified:
            return model_config(folder, dtype="float16").quantization

    def load_twin(self, values):
        """vLLM alone, on the unquantized values. It must fill every parameter."""
        dropped = self._tiny.dropped
        with tempfile.TemporaryDirectory() as folder:
            save(Path(folder), self.weights.config, self._tiny.twin(values))
            twin = self.load(Path(folder), tracked=False if dropped else None)
        for name, parameter in twin.module.named_parameters():
            for pattern, stored in dropped.items():
                if re.search(pattern, name):
                    parameter.data.copy_(values[re.sub(pattern, stored, name)])
        assert unfilled(twin) == []
        return twin


def unfilled(model):
    """Under the fixture `poisoned_memory`."""
    parameters = model.module.named_parameters()
    # A table may end in padding, and a draft takes its head from the target.
    return [n for n, each in parameters if each.isnan().any() and not re.search("embed|lm_head", n)]


# The tests of one architecture follow each other.
checkpoints_of = lru_cache(maxsize=1)(Checkpoints)
