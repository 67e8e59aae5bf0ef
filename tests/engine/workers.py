"""Workers for `--worker-cls` that tell a test what an engine's answers do not show."""

import torch
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.offloader import get_offloader
from vllm_cpu_host.sleep import POISON
from vllm_cpu_host.worker import HostWorker

from tests.plugin.card import CARD, Card, card_services, resident
from vllm_asym_moe.plugin.moe.host import caches_in


class CacheCounts:
    """For `--worker-extension-cls`."""

    def cache_counts(self):
        caches = caches_in(self.model_runner.model)
        held = [sum(layer.num_experts for layer in each.layers) for each in caches]
        return {
            "caches": [(c.hits, c.misses, c.capacity, n) for c, n in zip(caches, held, strict=True)]
        }


class DraftWorker(HostWorker):
    def watch_draft(self):
        """Returns the method of each of the draft's layers of experts."""
        draft, self._logits = self.get_draft_model(), []
        (head,) = (each for each in draft.modules() if isinstance(each, LogitsProcessor))
        head.register_forward_hook(lambda _, __, logits: self._logits.extend(logits.tolist()))
        layers = (each for each in draft.modules() if isinstance(each, RoutedExperts))
        return {"methods": [type(each.quant_method).__name__ for each in layers]}

    def draft_logits(self):
        return {"logits": self._logits}


class CardWorker(HostWorker):
    """Loads and runs the model on the pretended card. The runner and the KV cache know nothing."""

    def init_device(self):
        self.load_config.device = CARD
        with card_services():
            super().init_device()
            get_offloader().copy_stream = torch.cuda.Stream()  # 0.27's CPU runner gave it its own

    def load_model(self, *args, **kwargs):
        with card_services(), Card():
            super().load_model(*args, **kwargs)
            offloader = get_offloader()
            if getattr(offloader, "buffer_pool", True) is None:  # 0.27's CPU runner leaves it out
                offloader.post_init()
        model = self.model_runner.model
        forward = model.forward

        def on_card(*args, **kwargs):
            with card_services(), Card():
                args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(CARD), (args, kwargs))
                return forward(*args, **kwargs).cpu()

        model.forward = on_card

    def resident(self):
        return {"names": resident(self.model_runner.model)}


class SleepWorker(HostWorker):
    def poisoned(self):
        """For each parameter, whether it holds nothing but what sleep leaves behind."""
        return {
            name: bool((each.data.flatten().view(torch.uint8) == POISON).all())
            for name, each in self.model_runner.model.named_parameters()
        }
