"""A prompt with an image, in a real engine."""

import base64
import io
import json
import re

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.engine.engine import converse
from tests.engine.options import KERNELS
from tests.engine.reference import load_reference, with_one_wrong_zero_point
from tests.engine.test_engines import TOLERANCE
from tests.engine.tiny_models import EXPERTS, quantize_in_place, save_tokenizer, scheme
from tests.plugin.families import qwen3_vl

pytest.importorskip("vllm_cpu_host")
pytestmark = pytest.mark.release

MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
PROMPT = "w5 w6 <|vision_start|><|image_pad|><|vision_end|> w7 w8 w9"


def save_qwen3_vl(folder):
    """Returns the processor."""
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=MARKS)
    patches = dict(patch_size=16, size={"shortest_edge": 32**2, "longest_edge": 128**2})
    processor = transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**patches),
        tokenizer=tokenizer,
        chat_template=PROMPT,
    )
    processor.save_pretrained(folder)
    config, tensors = qwen3_vl()
    config |= {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    attention = scheme(r".*\.self_attn\.\w+_proj$", bits=8, group_size=32)
    quantize_in_place(folder, scheme(EXPERTS, bits=4, group_size=32), attention)
    return processor


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return Image.fromarray(torch.randint(256, (64, 96, 3), generator=generator).byte().numpy())


def chat(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    body = {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        ],
        "max_tokens": 6,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 5,
        "return_tokens_as_token_ids": True,
    }
    return {"path": "/v1/chat/completions", "body": body}


@torch.no_grad()
def largest_gap(reference, processor, image, response):
    def token_id(entry):
        return int(entry["token"].removeprefix("token_id:"))

    steps = response["choices"][0]["logprobs"]["content"]
    inputs = processor(text=PROMPT, images=image, return_tensors="pt")
    assert response["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    fed = torch.tensor([[token_id(step) for step in steps[:-1]]])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], fed], 1)
    inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], fed * 0], 1)
    del inputs["attention_mask"]
    expected = reference(**inputs).logits[0, -len(steps) :].log_softmax(-1)
    return max(
        abs(float(row[token_id(entry)]) - entry["logprob"])
        for row, step in zip(expected, steps, strict=True)
        for entry in step["top_logprobs"]
    )


def test_two_images(tmp_path):
    processor, images = save_qwen3_vl(tmp_path), [noise(0), noise(1)]
    flags = ["--enforce-eager", "--dtype", "float16", "--limit-mm-per-prompt", '{"video": 0}']
    (responses,), log = converse(tmp_path, flags, [list(map(chat, images))], KERNELS)
    print(log)
    assert re.search("asym_moe is on: 2 MoE layers.*Triton", log)

    reference = load_reference(tmp_path)
    damaged = load_reference(
        tmp_path, with_one_wrong_zero_point(load_file(tmp_path / "model.safetensors"))
    )
    gap, other_image, wrong = (
        max(largest_gap(model, processor, *pair) for pair in zip(shown, responses, strict=True))
        for model, shown in ((reference, images), (reference, images[::-1]), (damaged, images))
    )
    print(f"largest gap: {gap:.1e}; other image: {other_image:.1e}; with the damage: {wrong:.1e}")
    assert gap < TOLERANCE["float16"] < min(other_image, wrong)
