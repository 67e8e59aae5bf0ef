"""The uneven collectives that data parallel needs and vLLM's CPU communicator lacks."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class HostCommunicator(CpuCommunicator):
    def all_gatherv(self, input_, dim=0, sizes=None):
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, input_.clone(), group=self.device_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        total = self.all_reduce(input_.clone())
        return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]
