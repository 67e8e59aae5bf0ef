"""What the operator gives under `asym_moe` in vLLM's --additional-config."""

from dataclasses import dataclass, fields
from typing import Any

from vllm_asym_moe.plugin import NAME
from vllm_asym_moe.plugin.errors import AsymMoEError

_KERNELS = ("auto", "portable", "torch")
_DENSE = ("auto", "int8")
_OFFLOAD = ("auto", "vllm")


@dataclass(frozen=True)
class Settings:
    kernels: str = "auto"
    optional_weights: tuple[str, ...] = ()  # globs of those that the checkpoint may lack
    dense: str = "auto"  # as they are stored
    offload: str = "auto"  # --cpu-offload-gb makes a cache of experts

    @property
    def backend(self) -> str:
        """As `fused_moe` takes it."""
        return "torch" if self.kernels == "torch" else "auto"

    @property
    def check_options(self) -> dict[str, Any]:
        """For the check at load."""
        return {"backend": self.backend, "portable": self.kernels == "portable"}

    def refuse_without_the_flag(self, quantization: str | None) -> None:
        if self.dense != "auto" and quantization != NAME:
            raise AsymMoEError(f'"dense": "{self.dense}" needs --quantization {NAME}')


def read_settings(additional_config: Any) -> Settings:
    given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
    where, known = f"--additional-config's {NAME}", [each.name for each in fields(Settings)]
    if not isinstance(given, dict) or set(given) - set(known):
        raise AsymMoEError(f"{where} takes the keys {', '.join(known)}, and it is {given!r}")
    optional = given.get("optional_weights", [])
    chosen = {}
    for key, values in (("kernels", _KERNELS), ("dense", _DENSE), ("offload", _OFFLOAD)):
        value = chosen[key] = given.get(key, "auto")
        if value not in values:
            raise AsymMoEError(f"{where}.{key} must be one of {', '.join(values)}, not {value!r}")
    if not isinstance(optional, list) or not all(isinstance(each, str) for each in optional):
        raise AsymMoEError(f"{where}.optional_weights must be a list of names, not {optional!r}")
    return Settings(optional_weights=tuple(optional), **chosen)
