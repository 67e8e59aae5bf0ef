"""vLLM's CPU platform, with the C++ operators that it calls replaced by PyTorch."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from vllm_cpu_host import attention, experts, routing, runner

KV_CACHE_BYTES = 256 * 2**20


def do_nothing(*_):
    return None


class HostPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        # On x86 vLLM demands triton-cpu. Any other architecture gets a runner without Triton.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        for operator in (*attention.OPERATORS, *runner.OPERATORS, *experts.OPERATORS):
            setattr(torch.ops._C, operator.__name__, operator)
        for operator in routing.OPERATORS:
            setattr(torch.ops._moe_C, operator.__name__, operator)
        torch.ops._C.init_cpu_memory_env = do_nothing
        torch.ops._C.get_scheduler_metadata = do_nothing
        # 0.27 looks these up when it builds a layer, even if it then runs the PyTorch form.
        for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
            setattr(torch.ops._C, name, None)

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # vLLM inspects a model's class in a new process, which imports vLLM again, so as to keep
        # CUDA out of this one. There is no CUDA here, and forked workers inherit the import.
        registry._run_in_subprocess = lambda function: function()
        for name, entry in list(registry.ModelRegistry.models.items()):
            if getattr(entry, "module_name", None) == "vllm.models.qwen4_exp":
                own = f"vllm_cpu_host.qwen4:{entry.class_name}"
                registry.ModelRegistry.register_model(name, own)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]  # rope, norms, activations in PyTorch
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = KV_CACHE_BYTES
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_cpu_host.worker.HostWorker"
        compilation, mode = vllm_config.compilation_config, vllm_config.compilation_config.mode
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # vLLM spawns a fresh process for each worker so as to bind OpenMP threads to cores. We
        # run one thread and bind none, and save importing vLLM again in each.
        vllm_config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        # As on a GPU, in pieces and with a cache. vLLM would hand the whole model to torch.
        if os.environ.get("TORCHDYNAMO_DISABLE") == "0":
            compilation.mode, compilation.compile_sizes = mode, compilation.compile_sizes or []
            vllm_config.kernel_config.enable_jit_warmup = False  # it tries every kind of sampling

    @classmethod
    def get_attn_backend_cls(cls, *arguments, **options):
        from vllm.v1.attention.backends import cpu_attn

        # vLLM's own operators want AVX-512 for a cache in FP8.
        cpu_attn._get_attn_isa = lambda *_, **__: "vec"
        cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = lambda *_: True
        return super().get_attn_backend_cls(*arguments, **options)

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm_cpu_host.communicator.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm_cpu_host.lora.HostPunicaWrapper"

    @classmethod
    def get_pass_manager_cls(cls):
        return "vllm_cpu_host.passes.HostPassManager"
