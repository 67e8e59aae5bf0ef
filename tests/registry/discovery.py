"""Which architectures of vLLM's registry can have experts, read from vLLM's source.

Importing every model would take minutes, and some import only on a GPU. So this follows names: from
an architecture's class to what its code mentions, and so on, until one of them makes a MoE layer.
It errs towards yes: a dense model that shares code with a sparse one counts too.
"""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import vllm
from vllm.model_executor.models.registry import ModelRegistry

MOE_LAYERS = ("FusedMoE", "FusedMoEFactory", "RoutedExperts")
# Stands for the language model of a multimodal one, where only the checkpoint's config names it.
ANY_MODEL = ("", MOE_LAYERS[0])
PACKAGES, MODULES = "vllm.models.", "vllm.model_executor.models."
# These mention MoE layers for every model's sake.
SHARED = ("models.utils", "models.interfaces", "models.config", "models.registry")
REGISTERED = {
    name: (entry.module_name, entry.class_name) for name, entry in ModelRegistry.models.items()
}


def moe_architectures():
    return {name for name, start in REGISTERED.items() if _can_have_experts(*start)}


def _can_have_experts(module, name):
    if module.startswith(PACKAGES):  # which choose their code for each platform as they run
        files = _path(".".join(module.split(".")[:3])).rglob("*.py")
        if any(layer in file.read_text() for file in files for layer in MOE_LAYERS):
            return True
    seen, waiting = set(), [(module, name)]
    while waiting:
        module, name = waiting.pop()
        if name in MOE_LAYERS:
            return True
        new = _mentions(module).get(name, set()) - seen
        seen |= new
        waiting += new
    return False


def _path(module):
    return Path(vllm.__file__).parents[1].joinpath(*module.split("."))


@cache
def _mentions(module):
    """For each name that a module defines or imports, the (module, name) pairs that it leads to."""
    is_package = _path(module).is_dir()
    if not module.startswith((PACKAGES, MODULES)) or module.endswith(SHARED):
        return {}
    file = _path(module) / "__init__.py" if is_package else _path(module).with_suffix(".py")
    package, found = module if is_package else module.rpartition(".")[0], {}
    for statement in ast.parse(file.read_text()).body:
        own = set()
        for node in ast.walk(statement):
            match node:
                case ast.ImportFrom():
                    source = resolve_name("." * node.level + (node.module or ""), package)
                    for each in node.names:
                        found.setdefault(each.asname or each.name, set()).add((source, each.name))
                case ast.Name(id=name):
                    own.add((module, name))
                case ast.Constant(value=str(text)) if text in REGISTERED:
                    own.add(REGISTERED[text])
                case ast.Call(func=ast.Name(id="init_vllm_registered_model"), keywords=keywords):
                    if "architectures=['" not in "".join(map(ast.unparse, keywords)):
                        own.add(ANY_MODEL)
        match statement:
            case (
                ast.ClassDef(name=name)
                | ast.FunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
            ):
                found.setdefault(name, set()).update(own)
    return found
