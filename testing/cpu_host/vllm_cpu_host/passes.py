"""vLLM's passes over a compiled graph, but for one that looks up its C++ operators."""

from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass


class NoPass(VllmInductorPass):
    def __call__(self, graph):
        pass


class HostPassManager(PostGradPassManager):
    def configure(self, config):
        super().configure(config)
        self.fix_functionalization = NoPass(config)  # it only saves copies around those operators
