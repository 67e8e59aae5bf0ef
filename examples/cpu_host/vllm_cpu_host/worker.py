"""vLLM's CPU worker, with the two start-up steps that 0.27's leaves out."""

import gc

from vllm.v1.worker import workspace
from vllm.v1.worker.cpu_worker import CPUWorker


class HostWorker(CPUWorker):
    def init_device(self):
        super().init_device()
        if not workspace.is_workspace_manager_initialized():  # modular MoE kernels need it
            workspace.init_workspace_manager(self.device)

    def load_model(self, *args, **kwargs):
        gc.freeze()  # loading collects garbage many times, and need not scan the imports each time
        super().load_model(*args, **kwargs)
        runner = self.model_runner
        # A pipeline stage's input buffers come from a warm-up run, which eager mode skips.
        pipelined = self.parallel_config.pipeline_parallel_size > 1
        if pipelined and runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, self.model_config.dtype, self.device
            )
