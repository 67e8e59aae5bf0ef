"""A config's values, each of the type that it must have. `where` is its path in the config."""

from collections.abc import Mapping
from typing import Any, TypeVar

from vllm_asym_moe.formats.base import CheckpointError

Value = TypeVar("Value", int, bool, str)
_WANTED = {int: "a whole number", bool: "true or false", str: "a string"}


def mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise CheckpointError(f"{where} must be an object, not {value!r}")
    return value


def strings(value: Any, where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        raise CheckpointError(f"{where} must be a list of strings, not {value!r}")
    return value


def field(
    section: Mapping[str, Any],
    keys: str,
    kind: type[Value],
    where: str,
    default: Value | None = None,
) -> Value:
    """By any of the `keys`, which spaces set apart. Without a default, one must be there."""
    given = {key: section[key] for key in keys.split() if section.get(key) is not None}
    for key, value in given.items():
        if type(value) is not kind:
            raise CheckpointError(f"{where}.{key} must be {_WANTED[kind]}, not {value!r}")
    if len({str(value).lower() for value in given.values()}) > 1:
        raise CheckpointError(f"{where} contradicts itself: {given}")
    if (value := next(iter(given.values()), default)) is None:
        raise CheckpointError(f"{where} has no {keys.split()[0]}")
    return value
