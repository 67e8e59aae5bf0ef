"""Time and memory to load a model in each format, beside compressed-tensors in the same scheme.

    python -m benchmarks.load_formats [--fp4 | --experts 32 128 320 | --int8 [FOLDER ...]]

vLLM's loader reads two layers of Qwen3-30B-A3B's shape from a safetensors file in the page cache,
on one CPU thread. Experts and attention are quantized in groups of 32, and the vocabulary is tiny.
Fails if a format takes over 1.5 times the time or the memory. The last row is the price of
reordering itself, within compressed-tensors. With --experts, it loads compressed-tensors alone, at
each of those counts.

With --fp4, it compares NVFP4, MXFP4 and Quark's int4 with int4 in compressed-tensors.

With --int8, it compares loads with and without `"dense": "int8"`, and fails above 1.3 times the
time. Attention is then in 16 bits, with the two layers' share of the real head. Each FOLDER is
another checkpoint to load so.
"""

import argparse
import ctypes
import logging
import multiprocessing
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import vllm

from benchmarks.random_checkpoint import write_checkpoint
from tests.plugin.checkpoints import GATED, Experts, Weight
from tests.plugin.models import Model, save, under
from tests.plugin.platforms import pretend
from tests.plugin.writers import WRITERS, fit
from vllm_asym_moe.tools.bench import cases

LAYERS, EXPERTS, HIDDEN, INTERMEDIATE = 2, 128, 2048, 768
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "moe_intermediate_size": INTERMEDIATE,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
ATTENTION = {"q": (4096, HIDDEN), "k": (512, HIDDEN), "v": (512, HIDDEN), "o": (HIDDEN, 4096)}
PLAIN, RUNS, MOST_RATIO = "compressed-tensors", 3, 1.5
MOST_INT8_RATIO, INT8_VOCABULARY = 1.3, 151936 * LAYERS // 48
M_MMAP_THRESHOLD = -3
REORDERED = {"order": 1}
# The writer, and Weight's keywords.
FORMATS = [
    *((name, {}) for name in ("AWQ", "GPTQModel", "AutoGPTQ", "AutoRound", "AutoRound as AWQ")),
    ("AutoRound as GPTQ", {"symmetric": True}),
    *(("GPTQModel", form) for form in ({"bits": 2}, {"bits": 3}, {"bits": 8}, REORDERED)),
]


def write(folder, name, form, experts=EXPERTS, attention=ATTENTION, vocabulary=64):
    writer, scheme = WRITERS[name], {key: form[key] for key in form.keys() - REORDERED.keys()}
    weights = {f"self_attn.{n}_proj": Weight(*shape, **form) for n, shape in attention.items()}
    expert = Experts(1, HIDDEN, INTERMEDIATE, **form).weights
    fit(writer, *weights.values(), *expert.values())
    stored = {module: writer.tensors(weight) for module, weight in weights.items()}
    for leaf in GATED:
        one = writer.tensors(expert[0, leaf])
        stored |= {f"mlp.experts.{number}.{leaf}": one for number in range(experts)}
    tensors = {}
    for layer in range(LAYERS):
        for module, own in stored.items():
            copies = {suffix: tensor.clone() for suffix, tensor in own.items()}
            tensors |= under(f"model.layers.{layer}.{module}", copies)
    section = writer.section(**scheme, reordered=scheme != form)
    counts = dict.fromkeys(("num_experts", "num_local_experts"), experts)
    save(folder, tensors, quantization_config=section, **SIZES, **counts, vocab_size=vocabulary)


def load(folder, dense="auto"):
    settings = {"asym_moe": {"dense": dense}}
    return Model(folder, "asym_moe", dtype="float16", additional_config=settings).module


def held_mib(*arguments):
    return sum(each.nbytes for each in load(*arguments).parameters()) / 2**20


def seconds(*arguments):
    start = time.process_time()
    load(*arguments)
    return time.process_time() - start


def peak_mib(*arguments):
    """Sampled, because the kernel's own peak also counts the pages of the file."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # or glibc keeps freed blocks
    process, loaded, samples = psutil.Process(), threading.Event(), []

    def sample():
        while not loaded.wait(0.002):
            memory = process.memory_info()
            samples.append(memory.rss - memory.shared)

    (sampler := threading.Thread(target=sample)).start()
    load(*arguments)
    loaded.set()
    sampler.join()
    return (max(samples) - samples[0]) / 2**20


def apart(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def write_random(folder, format):
    write_checkpoint(folder, LAYERS, format, vocab_size=64)


def compare(scratch, label, *pair, write=write):
    """Print a row for the first of two sets of `write`'s arguments, and return its larger ratio."""
    folders = [scratch / "first", scratch / "second"]
    for folder, stored in zip(folders, pair, strict=True):
        folder.mkdir(exist_ok=True)
        apart(write, folder, *stored)
    runs = [[apart(seconds, folder) for folder in folders] for _ in range(RUNS)]
    times, peaks = list(map(min, zip(*runs, strict=True))), [apart(peak_mib, f) for f in folders]
    ratios = times[0] / times[1], peaks[0] / peaks[1]
    figures = f"{times[0]:.2f} | {peaks[0]:.0f} | {ratios[0]:.2f} | {ratios[1]:.2f}"
    print(f"| {label} | {figures} |", flush=True)
    return max(ratios)


def by_format(scratch, fp4):
    print(f"| Format | CPU s | Peak MiB | Time, against {PLAIN} | Memory |\n|---|---|---|---|---|")
    ratios = {}
    if fp4:
        for name in (each for each in cases.FORMATS if each != cases.DEFAULT_FORMAT):
            pair = [name], [cases.DEFAULT_FORMAT]
            ratios[name] = compare(scratch, name, *pair, write=write_random)
    else:
        for name, form in FORMATS:
            label = f"{name}, int{form.get('bits', 4)}{', reordered' * (form == REORDERED)}"
            ratios[label] = compare(scratch, label, (name, form), (PLAIN, form))
        compare(scratch, "Reordered, against in order", (PLAIN, REORDERED), (PLAIN, {}))
    slow = (label for label, ratio in ratios.items() if ratio > MOST_RATIO)
    failures = (f"{label} takes over {MOST_RATIO} times as much as {PLAIN}." for label in slow)
    sys.exit("\n".join(failures) or None)


def by_count(scratch, counts):
    print("| Experts | CPU s | Held MiB | Peak MiB | Temporary MiB |\n|---|---|---|---|---|")
    for count in counts:
        apart(write, scratch, PLAIN, {}, count)
        best = min(apart(seconds, scratch) for _ in range(RUNS))
        held, peak = apart(held_mib, scratch), apart(peak_mib, scratch)
        print(f"| {count} | {best:.1f} | {held:.0f} | {peak:.0f} | {peak - held:.0f} |", flush=True)


def with_int8(scratch, others):
    print("| Model | CPU s | With int8 | Ratio | Held MiB | With int8 | Peak MiB | With int8 |")
    print("|---" * 8 + "|")
    apart(write, scratch, PLAIN, {}, EXPERTS, {}, INT8_VOCABULARY)
    folders = {"Two layers of Qwen3-30B-A3B": scratch} | {each.name: each for each in others}
    failures, values = [], ("auto", "int8")
    for label, folder in folders.items():
        runs = [[apart(seconds, folder, dense) for dense in values] for _ in range(RUNS)]
        plain, rounded = map(min, zip(*runs, strict=True))
        sizes = [f"{apart(f, folder, dense):.0f}" for f in (held_mib, peak_mib) for dense in values]
        times = f"{plain:.2f} | {rounded:.2f} | {rounded / plain:.2f}"
        print(f"| {label} | {times} | {' | '.join(sizes)} |", flush=True)
        if rounded > MOST_INT8_RATIO * plain:
            failures.append(f"{label} takes over {MOST_INT8_RATIO} times as long with int8.")
    sys.exit("\n".join(failures) or None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fp4", action="store_true")
    parser.add_argument("--experts", nargs="+", type=int, metavar="COUNT")
    parser.add_argument("--int8", nargs="*", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print(f"vLLM {vllm.__version__}, torch {torch.__version__}, one thread\n")
    with tempfile.TemporaryDirectory() as name, pretend("rocm"):
        scratch = Path(name)
        load(save(scratch, under("model.layers.0.mlp.experts", Experts().tensors())))  # imports
        if arguments.experts:
            by_count(scratch, arguments.experts)
        elif arguments.int8 is not None:
            with_int8(scratch, arguments.int8)
        else:
            by_format(scratch, arguments.fp4)


if __name__ == "__main__":
    main()
