"""Dense tensors on their way from the files to the model's own loader.

A quantized weight's tensors wait for each other. Then they are checked, and converted or unpacked.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import torch
from vllm.model_executor.layers.linear import RowParallelLinear

from vllm_asym_moe.checkpoint.modules import Module
from vllm_asym_moe.checkpoint.names import DRAFT, LANGUAGE, SPEECH, Place, is_host_table
from vllm_asym_moe.core.log import logger
from vllm_asym_moe.formats import scaled_bytes
from vllm_asym_moe.formats.base import BIAS, WEIGHT, WeightScheme, WeightSpec, is_plain
from vllm_asym_moe.formats.dense import Tensors, converted, unpacked
from vllm_asym_moe.plugin.claims import DenseClaim, claim_of
from vllm_asym_moe.plugin.dense.rotary import RotaryRows
from vllm_asym_moe.plugin.errors import AsymMoEError, reported
from vllm_asym_moe.plugin.load import Load
from vllm_asym_moe.plugin.parts import KV_CACHE_SCALE
from vllm_asym_moe.plugin.source import Source


class DenseStream:
    def __init__(self, model: torch.nn.Module, source: Source, built: Collection[Place]) -> None:
        self._source, self._rotary = source, RotaryRows(model)
        claims = {m: c for m in model.modules() if isinstance(c := claim_of(m), DenseClaim)}
        biased = (c for layer, c in claims.items() if getattr(layer, "bias", None) is not None)
        self._unbiased = {name for claim in claims.values() for name in claim.modules}
        self._unbiased -= {name for claim in biased for name in claim.modules}

        # No loader cuts these ones' rows, and vLLM would warn of each unpacked zero point's dtype.
        row_parallel = (c for layer, c in claims.items() if isinstance(layer, RowParallelLinear))
        self._row_parallel = {name for claim in row_parallel for name in claim.modules}

        checkpoint = source.checkpoint
        self._modules = checkpoint.dense if checkpoint else {}
        packed = {name for claim in claims.values() if claim.scheme for name in claim.modules}
        # AITER's fusion makes them experts of the MoE layer, which is then vLLM's.
        fuses_shared = any(getattr(m, "num_fused_shared_experts", 0) for m in _managers(model))
        wanted = {
            name: module
            for name, module in self._modules.items()
            if module.scheme and module.scheme.can_unpack
            if name in packed or _is_wanted(source.towers.place_of(name), built)
            if not (fuses_shared and "shared_expert" in name)
        }
        self._unpacked = wanted.keys() - packed
        self._schemes = {
            name: module.scheme
            for name, module in wanted.items()
            if module.scheme and (name in self._unpacked or not module.scheme.unsupported)
        }
        # Read now, since the files may be gone by the next reload.
        self._specs = {
            n: checkpoint.exact_spec(m) for n, m in wanted.items() if checkpoint and m.spec
        }
        reasons = {name: c.unpack_reason for c in claims.values() for name in c.modules}
        rounded = (c for c in claims.values() if c.method and not c.scheme)
        self._counted = {name for name in reasons if reasons[name]}
        self._counted |= {name for claim in rounded for name in claim.modules}
        self._announce({name: reasons.get(name) for name in sorted(self._unpacked)})

    def must_see(self, module: str, suffix: str, dtype: torch.dtype) -> bool:
        """Also what we round, and the other parts of an unpacked weight's layer, to count them."""
        return self._reads(module, suffix, dtype) or (suffix == WEIGHT and module in self._counted)

    def _reads(self, module: str, suffix: str, dtype: torch.dtype) -> bool:
        """Whether the tensor is a quantized weight's that we check. Others pass untouched."""
        if KV_CACHE_SCALE.fullmatch(suffix) or (scheme := self._scheme_of(module)) is None:
            return False
        if suffix == BIAS:
            return module in self._unbiased
        return scheme.is_bytes or (scheme.holds(suffix) and not is_plain(suffix, dtype))

    def convert(
        self, name: str, module: str, suffix: str, tensor: torch.Tensor, load: Load
    ) -> Iterator[tuple[str, torch.Tensor]]:
        stored, scheme = self._modules.get(module), self._scheme_of(module)
        is_codes = suffix == self._source.quant_config.format.codes and tensor.ndim > 1
        is_codes = is_codes and not (is_plain(suffix, tensor.dtype) or is_host_table(module))
        # Without headers, a `weight` of bytes would be copied into one of floats.
        if is_codes and not (stored.scheme if stored else scheme or suffix != WEIGHT):
            raise AsymMoEError(f"{name} is quantized, and the running model's weight is not")
        if scheme is None or not self._reads(module, suffix, tensor.dtype):
            is_scale = bool(stored and stored.scheme and suffix in scaled_bytes.SCALES)
            is_scale |= self._source.is_asked_for and bool(KV_CACHE_SCALE.fullmatch(suffix))
            if is_scale and not (tensor.is_meta or tensor.float().isfinite().all()):
                raise AsymMoEError(f"{name} holds scales that are not finite numbers")
            yield name, tensor
        elif suffix == BIAS:  # AutoGPTQ gives every weight one
            if tensor.any():
                raise AsymMoEError(
                    f"{name} is not zero, but vLLM builds this layer without a bias. "
                    "Use the config.json that was saved with the weights"
                )
        elif suffix not in (required := self._required(module, scheme)):
            self._check_unused(module, suffix, tensor, scheme)
        else:
            tensors = load.waiting.pop(module, {})
            if lacking := [each for each in required if each != suffix and each not in tensors]:
                # A streaming loader uses its buffer again.
                load.waiting[module] = tensors | {suffix: tensor.clone()}
                load.waiting_for[module] = lacking[0]
            else:
                whole = self._whole(module, scheme, tensors | {suffix: tensor})
                yield from ((f"{module}.{own}", each) for own, each in whole)

    def _scheme_of(self, module: str) -> WeightScheme | None:
        if module in self._modules:
            return self._schemes.get(module)
        scheme = self._source.quant_config.scheme_of(module, Module(module).classes)
        return None if scheme is None or scheme.unsupported or is_host_table(module) else scheme

    def _required(self, module: str, scheme: WeightScheme) -> Collection[str]:
        if scheme.is_bytes:
            return WEIGHT, next(
                s for s in scaled_bytes.SCALES if s in self._modules[module].tensors
            )
        return scheme.required

    def _check_unused(
        self, module: str, suffix: str, tensor: torch.Tensor, scheme: WeightScheme
    ) -> None:
        """Leaving the tensor out must change nothing."""
        spec, format, name = self._specs.get(module), scheme.format, f"{module}.{suffix}"
        if spec is None and format and suffix == format.group_index:
            spec = WeightSpec(scheme, 1, max(tensor.numel(), 1))
        elif spec is None and format and suffix == format.zero and tensor.ndim == 2:
            # Without headers, only its own shape tells the weight's. Its last word may be short.
            rows = tensor.shape[format.rows_axis]
            rows = (
                rows if tensor.dtype == torch.int8 else rows * 32 // scheme.bits - 31 // scheme.bits
            )
            if problem := format.value_problem(suffix, tensor, WeightSpec(scheme, max(rows, 1), 1)):
                raise AsymMoEError(f"{name} {problem}")
        if spec:
            spec.check(name, suffix, tensor)

    def _whole(
        self, module: str, scheme: WeightScheme, tensors: Tensors
    ) -> Iterable[tuple[str, torch.Tensor]]:
        dtype = self._source.dtype
        if scheme.is_bytes:
            return [(WEIGHT, scaled_bytes.unpacked(module, tensors, dtype, scheme.group_size))]
        specs = [self._specs[module]] if module in self._specs else _fitting(scheme, tensors)
        for suffix, tensor in tensors.items():
            specs[0].check(f"{module}.{suffix}", suffix, tensor, dtype)
        if module in self._unpacked:
            weight = unpacked(tensors, specs[0], dtype)
            if not torch.stack(weight.aminmax()).isfinite().all():
                raise AsymMoEError(f"{module}.{WEIGHT} times its scales is not finite in {dtype}")
            return [(WEIGHT, weight)]
        with reported(ValueError, about=f"cannot read the zero points of {module}"):
            tensors = converted(tensors, specs, module in self._row_parallel)
        if self._source.towers.place_of(module).tower != LANGUAGE:
            return tensors.items()
        columns = specs[0].columns
        return [(s, self._rotary.permuted(module, s, t, columns)) for s, t in tensors.items()]

    def _announce(self, reasons: dict[str, str | None]) -> None:
        for reason, count in Counter(reasons.values()).items():
            logger.warning(
                "asym_moe unpacks %d dense weights to %s, such as %s, because %s",
                count,
                str(self._source.dtype).removeprefix("torch."),
                next(name for name in reasons if reasons[name] == reason),
                reason or "vLLM builds their layers unquantized",
            )


def _fitting(scheme: WeightScheme, tensors: Tensors) -> list[WeightSpec]:
    """The likeliest first. Without headers, a row's last word leaves its length in doubt."""
    assert scheme.format is not None
    sizes = scheme.format.sizes(scheme, {s: tuple(each.shape) for s, each in tensors.items()})
    specs = [WeightSpec(scheme, *size) for size in sizes or [(1, 1)]]

    def misfits(spec: WeightSpec) -> list[str]:
        return [s for s, each in tensors.items() if spec.form_problem(s, each.dtype, each.shape)]

    closest = min(specs, key=lambda spec: (len(misfits(spec)), spec.format.codes in misfits(spec)))
    return [spec for spec in specs if not misfits(spec)] or [closest]


def _managers(model: torch.nn.Module) -> Iterator[object]:
    return (vars(module).get("expert_map_manager") for module in model.modules())


def _is_wanted(place: Place, built: Collection[Place]) -> bool:
    """Another pipeline stage's layers are not, nor are a target model's by its draft."""
    if place.tower in (LANGUAGE, DRAFT) and place.layer is not None:
        return place in built
    return place.tower == LANGUAGE or (
        place.tower != SPEECH and any(each.tower == place.tower for each in built)
    )
