"""A model quantized by compressed-tensors, beside its twin: the same weights, stored unpacked.

Dense layers are compared with the twin as vLLM loads it without the plugin, experts with float64.
"""

import json
import re
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.utils.match import match_name
from safetensors.torch import save_file
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from testing import oracle
from tests.plugin.checkpoints import group, section
from tests.plugin.models import Model
from tests.plugin.ranks import process_groups, run_layer
from vllm_asym_moe.core.accuracy import TOLERANCE, relative_error
from vllm_asym_moe.plugin.moe.method import AsymMoEMethod

NOT_LINEAR = r"embed_tokens|embeddings$|pos_emb|position_emb|conv1d"
PROJECTIONS = ("gate_proj", "w1", "up_proj", "w3", "down_proj", "w2")


@dataclass
class Twins:
    config: dict
    quantization: dict
    packed: dict
    plain: dict

    def save(self, folder, quantized=True):
        folder.mkdir(exist_ok=True)
        names = ("config.json", "model.safetensors")
        if "dim" in self.config:
            names = ("params.json", "consolidated.safetensors")
        config = (
            self.config | {"quantization_config": self.quantization} if quantized else self.config
        )
        (folder / names[0]).write_text(json.dumps(config))
        tensors = self.packed if quantized else self.plain
        save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / names[1])
        return folder

    def assert_served(self, folder, activation=None, ranks=1, **options):
        """On the last of `ranks`. Returns the model."""
        if ranks > 1:
            options |= dict(rank=ranks - 1, size=ranks, parallel_config__tensor_parallel_size=ranks)
        twin = Model(self.save(folder / "twin", quantized=False), **options)
        model = Model(self.save(folder / "model"), "asym_moe", **options)
        twins, errors = dict(twin.module.named_modules()), {}
        for name, layer in model.module.named_modules():
            if isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, AsymMoEMethod):
                errors[name] = self._experts_error(model, layer, activation, ranks)
            elif _is_quantized(layer):
                errors[name] = _dense_error(layer, twins[name].weight)
            else:
                for own, parameter in layer.named_parameters(recurse=False):
                    if hasattr(twins.get(name), own) and "_scale" not in own:
                        errors[f"{name}.{own}"] = relative_error(
                            parameter, getattr(twins[name], own)
                        )
        wrong = {
            name: error for name, error in errors.items() if not error < TOLERANCE[torch.float32]
        }
        assert len(errors) > 5
        assert wrong == {}
        return model

    def _experts_error(self, model, layer, activation, ranks):
        number = re.search(r"layers\.(\d+)\.", layer.layer_name)[1]
        pattern = rf"layers\.{number}\.(?:\w+\.)*experts\.(\d+)\.(\w+)\.weight$"
        weights = {
            (int(found[1]), found[2]): tensor.double()
            for name, tensor in self.plain.items()
            if name.startswith("mtp") == layer.layer_name.startswith("mtp")
            if (found := re.search(pattern, name))
        }
        names = [name for name in PROJECTIONS if (0, name) in weights]
        count, down = layer.global_num_experts, names[-1]
        x = 4 * torch.randn(8, len(weights[0, down]))
        routing, ids = torch.rand(8, count).topk(layer.moe_config.experts_per_token)

        def project(name, expert, inputs):
            return inputs @ weights[expert, name].chunk(ranks, int(name == down))[-1].T

        on_input = layer.apply_router_weight_on_input
        expected = oracle.moe(project, names, count, x, routing, ids, activation, on_input)
        with process_groups(ranks - 1, ranks):
            return relative_error(
                run_layer(layer, model.vllm_config, x, routing, ids.int()), expected
            )


def _is_quantized(layer):
    is_dense = isinstance(layer, LinearBase | VocabParallelEmbedding)
    return is_dense and "Unquantized" not in type(layer.quant_method).__name__


def _dense_error(layer, weight):
    x = torch.randn(4, weight.shape[1])
    return relative_error(layer.quant_method.apply(layer, x), x.double() @ weight.double().T)


def compress(model, groups=None, skip=(), ignore=None):
    """Quantize the matrices that `groups` target, but for those that match a pattern in `skip`.

    The config ignores `ignore`: by default what was skipped, by name, as llm-compressor writes it.
    """
    (config, tensors), groups = model, groups or [group()]
    packed, plain, skipped = dict(tensors), dict(tensors), []
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim != 2 or module == name:
            continue
        chosen = [g for g in groups if any(match_name(module, each) for each in g["targets"])]
        if not re.search(NOT_LINEAR, module):
            chosen += [g for g in groups if "Linear" in g["targets"]]
        if chosen and any(re.search(pattern, module) for pattern in skip):
            skipped.append(module)
        elif chosen:
            del packed[name]
            plain[name], stored = _quantize(tensor, QuantizationArgs(**chosen[0]["weights"]))
            packed |= {f"{module}.weight_{suffix}": each for suffix, each in stored.items()}
    quantization = section(*groups, ignore=skipped if ignore is None else ignore)
    return Twins(config, quantization, packed, plain)


def rewritten(twins, writer):
    """Twins of int4 with zero points, in another format, and reordered if that can be."""
    packed, plain = dict(twins.packed), dict(twins.plain)
    for module in [n.removesuffix(".weight_packed") for n in packed if "weight_packed" in n]:
        suffixes = ("packed", "scale", "shape", "zero_point")
        words, scale, shape, zero = (packed.pop(f"{module}.weight_{each}") for each in suffixes)
        columns = torch.arange(shape[1])
        if writer.reorders:
            columns = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))
        codes = unpack_from_int32(words, 4, torch.Size(shape))[:, columns]
        zero = unpack_from_int32(zero.T.flatten().view(zero.T.shape), 4, scale.T.shape).T
        weight = SimpleNamespace(
            codes=codes, zero=zero, scale=scale, bits=4, group_index=columns // 32
        )
        plain[f"{module}.weight"] = plain[f"{module}.weight"][:, columns]
        packed |= {f"{module}.{suffix}": each for suffix, each in writer.tensors(weight).items()}
    return Twins(twins.config, writer.section(reordered=writer.reorders), packed, plain)


def _quantize(weight, args):
    columns = weight.shape[1]
    padded = F.pad(weight, (0, -columns % args.group_size))
    blocks = padded.unflatten(1, (-1, args.group_size))
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args)
    scale = scale.half().float()
    codes = quantize(padded, scale, zero, args, dtype=torch.int8)
    stored = {
        "packed": pack_to_int32(codes[:, :columns].contiguous(), args.num_bits),
        "scale": scale.half(),
        "shape": torch.tensor(weight.shape),
    }
    if not args.symmetric:
        stored["zero_point"] = pack_to_int32(zero.to(torch.int8), args.num_bits, packed_dim=0)
    return dequantize(codes, scale, zero, args)[:, :columns], stored
