"""Speculative decoding with a checkpoint's own MTP layer, in a real engine."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.engine.engine import Completion, call, completion, converse
from tests.engine.options import INT8, PROMPTS, assert_right, on_int8_grid, rounded_layers
from tests.engine.reference import load_reference, with_one_wrong_zero_point
from tests.engine.test_engines import TOLERANCE
from tests.engine.tiny_models import EXPERTS, quantize_in_place, save_model, scheme

pytest.importorskip("vllm_cpu_host")
pytestmark = pytest.mark.release

TARGET, DRAFT = "model.layers.0.", "model.layers.1."


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def save_glm(folder, quantized, edit=dict):
    """GLM-4.5 with one layer and a draft layer, of which those that match are quantized."""
    experts = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    save_model(
        folder, "glm4_moe", num_hidden_layers=2, first_k_dense_replace=0, head_dim=32, **experts
    )
    edit_config(folder, num_hidden_layers=1, num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[3], head[4:] = -head[2], head[4:] / 16  # two likely tokens, so that a random draft guesses
    head[:2] = 0
    hidden = len(tensors["model.norm.weight"])
    own = {f"{norm}.weight": torch.rand(hidden) + 0.5 for norm in ("enorm", "hnorm")} | {
        "shared_head.norm.weight": torch.rand(hidden) + 0.5,
        "eh_proj.weight": torch.randn(hidden, 2 * hidden) / 16,
        "embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
        "shared_head.head.weight": tensors["lm_head.weight"].clone(),
    }
    tensors |= {DRAFT + name: tensor.bfloat16() for name, tensor in own.items()}
    save_file(edit(tensors), folder / "model.safetensors")
    return quantize_in_place(folder, scheme(quantized + EXPERTS, bits=4, group_size=32))


def split(model, folder):
    """The target, and the draft's block as a model of one layer, as transformers can load them."""
    tensors = load_file(model / "model.safetensors")
    draft = {n.removeprefix(DRAFT): tensors.pop(n) for n in list(tensors) if n.startswith(DRAFT)}
    block = {
        "model.embed_tokens.weight": draft.pop("embed_tokens.weight"),
        "model.norm.weight": draft.pop("shared_head.norm.weight"),
        "lm_head.weight": draft.pop("shared_head.head.weight"),
    }
    joint = [draft.pop(f"{name}.weight").float() for name in ("enorm", "hnorm", "eh_proj")]
    block |= {TARGET + name: tensor for name, tensor in draft.items()}
    for name, own in {"target": tensors, "block": block}.items():
        shutil.copytree(model, folder / name)
        save_file(own, folder / name / "model.safetensors")
    return folder / "target", folder / "block", joint


@torch.no_grad()
def draft_logits(target, block, joint, tokens):
    """Row i joins the target's state at token i with token i + 1, and predicts token i + 2."""
    tokens, (enorm, hnorm, projection) = torch.tensor([tokens]), joint
    states = target.model(tokens[:, :-1]).last_hidden_state
    embedded = target.model.embed_tokens(tokens[:, 1:])
    embedded[:, 0] = 0  # as vLLM's model has it
    parts = [
        F.rms_norm(x, weight.shape, weight, target.config.rms_norm_eps)
        for x, weight in ((embedded, enorm), (states, hnorm))
    ]
    return block(inputs_embeds=torch.cat(parts, -1) @ projection.T).logits[0]


def count(metrics, name):
    return float(re.search(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", metrics, re.M)[1])


@pytest.mark.parametrize(
    ("quantized", "method", "int8"),
    [
        ("", "AsymMoEMethod", False),
        (r".*\.layers\.0", "UnquantizedFusedMoEMethod", False),
        ("", "AsymMoEMethod", True),
    ],
    ids=["quantized", "unquantized", "int8"],
)
def test_an_mtp_draft(tmp_path, quantized, method, int8):
    model = save_glm(tmp_path / "model", quantized, on_int8_grid if int8 else dict)
    prompt = PROMPTS[1]
    flags = ["--enforce-eager", "--dtype", "float16", "--max-num-seqs", "4", *INT8 * int8]
    flags += ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 1})]
    flags += ["--worker-cls", "tests.engine.workers.DraftWorker"]
    rounds = [
        [call("watch_draft")],
        [completion(prompt, new_tokens=16)],
        [call("draft_logits"), {"path": "/metrics"}],
        [completion(each) for each in PROMPTS],
    ]
    responses, log = converse(model, flags, rounds, {"ASYM_MOE_CPU_HOST_RUNNER": "gpu"})
    (watched,), (answer,), (drafted, metrics), together = responses
    print(log)
    assert watched["results"] == [{"methods": [method]}]
    assert re.search("asym_moe is on: .*Triton", log)
    assert rounded_layers(log) == [5, 6] * int8  # the draft's head gives way to the target's
    target, block, joint = split(model, tmp_path)
    assert_right(target, [answer, *together], "float16")

    tokens = Completion.from_response(answer).tokens
    expected = draft_logits(load_reference(target), load_reference(block), joint, tokens)
    rows, guesses = [len(prompt) - 1], 0  # where the draft must have been asked
    while rows[-1] + 2 < len(tokens):
        is_right = int(expected[rows[-1]].argmax()) == tokens[rows[-1] + 2]
        rows.append(rows[-1] + 1 + is_right)
        guesses += is_right
    rows.pop()
    print(f"drafts: {len(rows)}, of which {guesses} are right")
    assert 0 < guesses < len(rows)
    assert count(metrics, "accepted_tokens") == guesses

    served = torch.tensor(drafted["results"][0]["logits"][: len(rows)])
    gap = (served - expected[rows]).abs().max()
    print(f"largest gap in the draft's logits: {gap:.1e}")
    assert gap < TOLERANCE["float16"]
    if not quantized:
        damaged = with_one_wrong_zero_point(load_file(block / "model.safetensors"))
        wrong = draft_logits(load_reference(target), load_reference(block, damaged), joint, tokens)
        assert (served - wrong[rows]).abs().max() > TOLERANCE["float16"]
