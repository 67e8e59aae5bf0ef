"""One layer's factors for its experts, from each layout that writers use to vLLM's three stacks.

| Module in the adapter             | A                     | B                      |
|-----------------------------------|-----------------------|------------------------|
| `experts.7.up_proj`               | [rank, in]            | [out, rank]            |
| `experts.w3` (Tinker)             | [E or 1, rank, in]    | [E or 1, out, rank]    |
| `experts`, `experts.base_layer`   | [E * rank, in]        | [out, rank * E]        |
"""

import re
from collections.abc import Iterable, Iterator
from itertools import permutations, product
from typing import Any

import torch

from vllm_asym_moe.checkpoint.names import PROJECTIONS
from vllm_asym_moe.checkpoint.peft import Factors, PeftAdapter
from vllm_asym_moe.plugin.errors import AsymMoEError
from vllm_asym_moe.plugin.lora.layers import check_rank

# The layer's experts, then one expert's number and a projection, or PEFT's nested wrapper.
EXPERTS = re.compile(r"((?:.*\.)?experts)(?:\.base_layer|(?:\.([0-9]{1,9}))?\.(\w+))?")
_Part = tuple[str, slice, Factors]  # a projection, the experts that it covers, and scaled factors


class ExpertsTarget:
    def __init__(self, wrapper: Any, model_type: str) -> None:
        moe = wrapper.moe_config
        self.wrapper, self._count, self._gated = wrapper, moe.num_experts, moe.is_act_and_mul
        self._hidden, self._channels = moe.hidden_dim_unpadded, moe.intermediate_size
        self._interleaved = model_type == "gpt_oss"  # gate's rows and up's, in transformers' stack
        # transformers holds these as [experts, inputs, outputs], and PEFT does not always notice.
        self._inputs_first = model_type.startswith(("llama4", "gpt_oss"))
        # This rank's experts, in its own order. vLLM's reader takes all ranks to hold as many.
        to_local = wrapper.base_layer.routed_experts.expert_map_manager.map_global_to_local
        experts = {int(to_local(expert)): expert for expert in range(self._count)}
        self._local = [experts[index] for index in range(moe.num_local_experts)]

    def factors(self, adapter: PeftAdapter, modules: Iterable[str]) -> tuple[Any, Any]:
        """A and B for gate, down and up, each stacked over this rank's experts."""
        names = [found for found in map(EXPERTS.fullmatch, modules) if found]
        parts = [self._projection(adapter, found) for found in names if found[3]]
        if stacks := sorted((found[0] for found in names if not found[3]), key=len, reverse=True):
            parts += self._peft_stacks(adapter, stacks)
        by_role: dict[str, list[tuple[slice, Factors]]] = {"gate": [], "down": [], "up": []}
        for projection, experts, (a, b) in parts:
            roles = self._roles(projection)
            if self._interleaved:
                b = b.unflatten(-2, (-1, len(roles))).transpose(-2, -3).flatten(-3, -2)
            for role, rows in zip(roles, b.chunk(len(roles), -2), strict=True):
                by_role[role].append((experts, Factors(a, rows)))
        dtype = parts[0][2].a.dtype
        gate, down, up = (self._stack(names[0][0], *each, dtype) for each in by_role.items())
        ordered = [gate if self._gated else up, down, up]
        return [each.a for each in ordered], [each.b for each in ordered]

    def _roles(self, projection: str) -> tuple[str, ...]:
        roles = PROJECTIONS.get(projection, ())
        return ("up",) if projection == "w1" and not self._gated else roles

    def _shape(self, projection: str) -> tuple[int, int] | None:
        """Outputs and inputs. None for a projection that these experts lack."""
        roles = self._roles(projection)
        if not roles or ("gate" in roles and not self._gated):
            return None
        if roles == ("down",):
            return self._hidden, self._channels
        return len(roles) * self._channels, self._hidden

    def _projection(self, adapter: PeftAdapter, name: re.Match[str]) -> _Part:
        a, b = factors = adapter.modules[name[0]]
        if name[2]:
            experts = slice(int(name[2]), int(name[2]) + 1)
            fits = a.ndim == b.ndim == 2 and experts.stop <= self._count
        else:
            experts = slice(self._count)
            fits = a.ndim == b.ndim == 3 and {len(a), len(b)} <= {1, self._count}
        if not fits or (b.shape[-2], a.shape[-1]) != self._shape(name[3]):
            raise self._misfit(name[0], factors)
        return name[3], experts, adapter.scaled(name[0], factors)

    def _peft_stacks(self, adapter: PeftAdapter, modules: list[str]) -> Iterator[_Part]:
        """PEFT nests a wrapper for each parameter, and saves no parameter's name. Nor does it say
        whether it took the parameter's inputs for its outputs. `modules` are innermost first."""
        stem, stacks = modules[0].removesuffix(".base_layer"), []
        for module in modules:
            a, b = adapter.modules[module]
            if a.ndim == b.ndim == 3:  # Megatron's are not flattened
                a, b = a.flatten(0, 1), b.flatten(1)
            if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] and len(a) % self._count == 0):
                raise self._misfit(module, adapter.modules[module])
            stacks.append(Factors(a, b))
        parameters = ["gate_up_proj" if self._gated else "up_proj", "down_proj"]
        named = [each for each in parameters if adapter.targets_parameter(f"{stem}.{each}")]
        orders = list(permutations(named if len(named) == len(stacks) else parameters, len(stacks)))
        if len(stacks) > 1 and not self._gated:  # a transposed up has down's shape
            orders = orders[:1]
        readings = [
            (order, transposed)
            for order, transposed in product(orders, (False, True))
            if [(a.shape[1], len(b)) if transposed else (len(b), a.shape[1]) for a, b in stacks]
            == [self._shape(each) for each in order]
        ]
        if not readings:
            raise self._misfit(modules[0], stacks[0])
        is_peft_018 = str(adapter.config.get("peft_version")).startswith("0.18")
        if len(readings) > 1 and not (is_peft_018 or self._inputs_first):
            readings = [each for each in readings if not each[1]]
        if len(readings) != 1:
            raise AsymMoEError(
                f"the shapes of {stem!r} do not show which weight it is for, or which side is the "
                "input. Train both of the experts' weights"
            )
        order, transposed = readings[0]
        for parameter, (a, b) in zip(order, stacks, strict=True):
            a = a.unflatten(0, (self._count, -1))
            if _grouped_by_expert(adapter.config, parameter):
                b = b.unflatten(1, (self._count, -1)).transpose(0, 1)
            else:
                b = b.unflatten(1, (-1, self._count)).permute(2, 0, 1)
            factors = Factors(b.mT, a.mT) if transposed else Factors(a, b)
            yield parameter, slice(self._count), adapter.scaled(f"{stem}.{parameter}", factors)

    def _stack(
        self, name: str, role: str, parts: list[tuple[slice, Factors]], dtype: torch.dtype
    ) -> Factors:
        """Experts without factors, or with a lower rank than others, get zeros."""
        rank = max((factors.b.shape[-1] for _, factors in parts), default=1)
        check_rank(name, rank, self.wrapper)
        if self.wrapper.fully_sharded:
            rank += -rank % self.wrapper.tp_size
        outputs, inputs = self._channels, self._hidden
        if role == "down":
            outputs, inputs = inputs, outputs
        a = torch.zeros(self._count, rank, inputs, dtype=dtype)
        b = torch.zeros(self._count, outputs, rank, dtype=dtype)
        seen = torch.zeros(self._count, dtype=torch.int32)
        for experts, own in parts:
            a[experts, : own.b.shape[-1]], b[experts, :, : own.b.shape[-1]] = own
            seen[experts] += 1
        if seen.max() > 1:
            raise AsymMoEError(f"it has two sets of factors for {role} in the layer of {name!r}")
        local = self._local
        if self.wrapper.w2_lora_b_stacked[0].shape[1] == len(local):  # or all share the first's
            return Factors(a[local], b[local])
        if ((outer := b if role == "down" else a) != outer[0]).any():
            raise AsymMoEError(
                f"the experts of {name!r} do not share their outer factors. Serve without "
                "--enable-moe-shared-loras"
            )
        return Factors(a[local], b[[0]]) if role == "down" else Factors(a[[0]], b[local])

    def _misfit(self, module: str, factors: Factors) -> AsymMoEError:
        return AsymMoEError(
            f"{module!r} does not fit {self._count} experts of {self._channels} channels and a "
            f"hidden size of {self._hidden}: {factors}"
        )


def _grouped_by_expert(config: dict[str, Any], parameter: str) -> bool:
    """Whether each expert's columns of B lie together, as Unsloth may record. PEFT's take turns."""
    record = config.get("unsloth_fused_expert_lora") or {}
    records = ((record.get("parameters") or {}).get(parameter) or {}, record, config)
    of_b = next(filter(None, (each.get("lora_B_layout") for each in records)), "rank_major")
    of_a = record.get("lora_A_layout", "grouped_by_expert")
    if of_b not in ("rank_major", "grouped_by_expert") or of_a != "grouped_by_expert":
        raise AsymMoEError(f"its lora_A_layout {of_a!r} or lora_B_layout {of_b!r} is unknown")
    return of_b == "grouped_by_expert"
