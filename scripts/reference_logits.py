#!/usr/bin/env python3
"""Regenerate the committed reference values, with other people's code as the witness.

For each test model in crates/testbed, transformers runs in f32 on exactly the stored weights.

    pip install torch transformers==5.27.1 gguf
    scripts/reference_logits.py [NAME ...]      # by default, everything
    scripts/reference_logits.py --long target/release/forebay [NAME ...]

With --long nothing is written: the engine is compared with transformers past position 4,096, by
default on one model of each architecture.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
import safetensors.torch
import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

ROOT = Path(__file__).resolve().parent.parent
# The closest that a top-k choice may be, in deviations of the scores ranked. Rounding in f32 moves a
# score about a hundred times less, so every correct implementation makes the same choices.
LEAST_MARGIN = 2e-4
# Blanking any tensor must move a kept logit by this much: twenty times the tests' tolerance.
LEAST_EFFECT = 0.02
SEEDS = range(1, 200)

LONG_TOKENS = 4400
LONG_CASES = [
    "granitemoe",
    "qwen3_moe",
    "qwen4_exp",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
]
TOLERANCE = 1e-3
# The most times that a long reference is computed, in search of the engine's side of each near tie.
ROUNDS = 20

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I8": torch.uint8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}
NGRAM_KEYS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}

Weights = dict[str, Tensor]


def read_safetensors(folder: Path) -> Weights:
    stored = {
        name: torch.frombuffer(entry["data"], dtype=DTYPES[entry["dtype"]]).view(entry["shape"])
        for shard in folder.glob("*.safetensors")
        for name, entry in safetensors.deserialize(shard.read_bytes())
    }
    weights = {}
    for name, tensor in stored.items():
        if re.search(r"\.(scale|input_scale|weight_scale\w*)$", name):
            continue
        if tensor.dtype == torch.uint8:
            values = E2M1[torch.stack([tensor & 15, tensor >> 4], dim=-1).flatten(1).long()]
        elif tensor.dtype == torch.float8_e4m3fn:
            values = tensor.float()
        else:
            weights[name] = tensor.float() if tensor.is_floating_point() else tensor
            continue
        if ".shard_" in name:
            weights[name] = values * stored[name.split("shard_")[0] + "weight_scale"].float()
            continue
        if name + "_scale_2" in stored:
            scales, tile = (
                stored[name + "_scale"].float() * stored[name + "_scale_2"],
                (1, 16),
            )
        else:
            scales = stored.get(name + "_scale_inv")
            if scales is None:
                scales = stored[name.removesuffix("weight") + "scale"]
            tile = (1, 32) if tensor.dtype == torch.uint8 else (128, 128)
        rows, cols = values.shape
        weights[name] = values * torch.kron(scales.float(), torch.ones(tile))[:rows, :cols]
    return weights


def read_gguf(folder: Path, names: list[list[str]], config: dict[str, Any]) -> Weights:
    """The tensors under the names, and in the arrangement, that they have in safetensors."""
    parts = [gguf.GGUFReader(part) for part in sorted(folder.glob("*.gguf"))]
    stored = {t.name: t for part in parts for t in part.tensors}
    joined: Weights = {}
    for gguf_name, name in names:
        entry = stored[gguf_name]
        if entry.tensor_type == gguf.GGMLQuantizationType.I32:
            tensor = torch.tensor(entry.data).long()
        else:
            tensor = torch.tensor(gguf.dequantize(entry.data, entry.tensor_type))
        if gguf_name.endswith("attn_k_b.weight"):
            tensor = tensor.mT
        if "|" in name:
            first, rows, second = name.split("|")
            joined[first], joined[second] = tensor.tensor_split([int(rows)], dim=-2)
        else:
            joined[name] = torch.cat([joined[name], tensor], dim=-2) if name in joined else tensor
    weights: Weights = {}
    for name, tensor in joined.items():
        if config["model_type"] == "granitemoe" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # GGUF puts each pair of rotated rows side by side.
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            tensor = tensor.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        elif name.endswith("kv_b_proj.weight"):
            tensor = tensor.flatten(0, -2)
        elif config["model_type"] == "qwen4_exp_text":
            tensor = undo_qwen4_conversion(name, tensor, config)
        if "*" in name:
            weights |= {name.replace("*", str(i)): piece for i, piece in enumerate(tensor)}
        else:
            weights[name] = tensor
        if ".shard_" in name:
            for constant, key in NGRAM_KEYS.items():
                values = parts[0].fields[f"qwen4exp.ple.{key}"].contents()
                weights[name.split("ngram_embedding")[0] + constant] = torch.tensor(values)
    return weights


def undo_qwen4_conversion(name: str, tensor: Tensor, config: dict[str, Any]) -> Tensor:
    if ".shard_" in name:
        return tensor.unflatten(0, (config["split_ngram_parts"], -1))
    if name.endswith("conv1d.weight"):
        tensor = tensor.unsqueeze(1)
    if "linear_attn." not in name:
        return tensor - 1 if "norm" in name else tensor
    if name.endswith("norm.weight"):
        return tensor
    if name.endswith("A_log"):
        tensor = (-tensor).log()
    # In GGUF, value heads take the key heads in turn; here those of one key head are adjacent.
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    axis = 1 if "out_proj" in name else 0
    start = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    order = torch.arange(tensor.shape[axis])
    order[start:] = order[start:].view(values // keys, keys, -1).transpose(0, 1).flatten()
    return tensor.index_select(axis, order)


def is_used(name: str, config: dict[str, Any]) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    predicts = layer and int(layer[1]) >= config["num_hidden_layers"]
    return not (predicts or name.startswith(("mtp.", "model.visual.")))


def load(draft: dict[str, Any], scratch: Path) -> Any:
    """Widens the weights first, since transformers' own dequantiser mishandles short FP8 blocks."""
    path, config = Path(draft["path"]), draft["config"]
    config = config.get("text_config", config)
    if path.is_dir():
        weights = read_safetensors(path)
    else:
        weights = read_gguf(path.parent, draft["gguf_names"], config)
    weights = {name: tensor.contiguous().clone() for name, tensor in weights.items() if is_used(name, config)}
    config.pop("quantization_config", None)
    wide = Path(tempfile.mkdtemp(dir=scratch))
    (wide / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, wide / "model.safetensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        wide, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        sys.exit(f"transformers does not take {path.name} as it is: {report}")
    return model


class Choices(TorchFunctionMode):
    """Records how close each top-k choice was, and can take the runner-up in place of the last winner."""

    def __init__(self, flips: dict[int, int] | None = None) -> None:
        super().__init__()
        # For a position, which of its choices to flip.
        self.flips = flips or {}
        # For each choice, its margin at every position.
        self.margins: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        k = result.indices.shape[-1]
        # V3 sums the best two of each group, and a tie does not change a sum.
        sums = args[0].ndim == 3 and len(args[0]) > 1
        if sums or args[0].shape[-1] == k:
            return result
        scores = args[0].flatten(0, -2)
        best = scores.topk(k + 1)
        allowed = scores.where(scores.isfinite(), torch.nan)
        deviation = (allowed - allowed.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        gap = best.values[:, k - 1] - best.values[:, k]
        for position, choice in self.flips.items():
            if choice == len(self.margins):
                chosen = [*range(k - 1), k]
                result.indices.view(-1, k)[position] = best.indices[position, chosen]
                result.values.view(-1, k)[position] = best.values[position, chosen]
        self.margins.append((gap / deviation).nan_to_num(0).where(gap.isfinite(), torch.inf))
        return result


def write_case(*arguments: object) -> str:
    command = [
        "cargo",
        "run",
        "--quiet",
        "--package",
        "forebay-testbed",
        "--example",
        "write_case",
    ]
    return subprocess.check_output([*command, "--", *map(str, arguments)], cwd=ROOT, text=True)


def kept_logits(model: Any, draft: dict[str, Any]) -> Tensor:
    logits: Tensor = model(torch.tensor([draft["tokens"]]), use_cache=False).logits
    return logits.flatten()[:: draft["stride"]]


def weakest_tensor(model: Any, draft: dict[str, Any], logits: Tensor) -> tuple[float, str]:
    effects = []
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            saved = tensor.clone()
            tensor.zero_()
            effects.append((float((kept_logits(model, draft) - logits).abs().max()), name))
            tensor.copy_(saved)
    return min(effects)


def reference_file(name: str) -> Path:
    return ROOT / "crates/testbed/reference" / f"{name}.bin"


def make_reference(name: str) -> None:
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            draft = json.loads(write_case(name, scratch, seed))
            model = load(draft, Path(scratch))
            with Choices() as choices:
                logits = kept_logits(model, draft)
            margins = torch.stack(choices.margins)
            if margins.min() < LEAST_MARGIN:
                continue
            effect, weakest = weakest_tensor(model, draft, logits)
        print(
            f"{name}: seed {seed}, deviation {logits.std():.2f}, closest of {margins.isfinite().sum()} "
            f"choices {margins.min():.1e}, weakest tensor {weakest} {effect:.3f}",
            flush=True,
        )
        if not (effect >= LEAST_EFFECT and 0.8 < logits.std() < 2.5):
            sys.exit(f"{name} would prove too little: change its gains in crates/testbed/src/models")
        reference_file(name).write_bytes(seed.to_bytes(8, "little") + logits.numpy().astype("<f4").tobytes())
        return
    sys.exit(f"{name} has a near tie with every seed: give it fewer or clearer top-k choices")


def compare_long(name: str, binary: Path) -> bool:
    """Holds every row to the tolerance.

    So many choices include near ties, which rounding may settle either way, and which then move later
    rows too. Where a row differs and has one, the reference is computed again with the other outcome.
    """
    seed = int.from_bytes(reference_file(name).read_bytes()[:8], "little")
    with tempfile.TemporaryDirectory() as scratch:
        draft = json.loads(write_case(name, scratch, seed))
        model = load(draft, Path(scratch))
        tokens = draft["tokens"]
        tokens += (
            np.random.RandomState(0).randint(model.config.vocab_size, size=LONG_TOKENS - len(tokens)).tolist()
        )
        ids, out = Path(scratch, "ids.json"), Path(scratch, "logits.npy")
        ids.write_text(json.dumps(tokens))
        command = [
            binary,
            "logits",
            draft["path"],
            "--tokens",
            ids,
            "--out",
            out,
            "--precision",
            "exact",
        ]
        if subprocess.call(list(map(str, command)), stdout=subprocess.DEVNULL):
            print(f"{name}: FAILED, the engine gave no logits", flush=True)
            return False
        found = torch.tensor(np.load(out))
    flips: dict[int, int] = {}
    tried: set[tuple[int, int | None]] = set()
    for _ in range(ROUNDS):
        with Choices(dict(flips)) as choices:
            expected = model(torch.tensor([tokens]), use_cache=False).logits[0]
        errors = (found - expected).abs().amax(-1).nan_to_num(torch.inf)
        margins = torch.stack(choices.margins, dim=1)
        wrong = (errors > TOLERANCE).nonzero().flatten().tolist()
        # No later choice can mend the first wrong row.
        if (
            not wrong
            or (attempt := (wrong[0], flips.get(wrong[0]))) in tried
            or margins[wrong[0]].min() >= LEAST_MARGIN
        ):
            break
        tried.add(attempt)
        for row in wrong:
            ties = (margins[row] < LEAST_MARGIN).nonzero().flatten().tolist()
            last = flips.pop(row, -1)
            if later := [choice for choice in ties if choice > last]:
                flips[row] = later[0]
    flipped = [f"{row} ({margins[row, choice]:.0e})" for row, choice in sorted(choices.flips.items())]
    verdict = f"FAILED in {len(wrong)} rows from {wrong[0]}" if wrong else "ok"
    print(
        f"{name}: {verdict}; largest error {errors.max():.1e}, past 4096 {errors[4096:].max():.1e}, "
        f"median {errors.median():.1e}; {(margins < LEAST_MARGIN).sum()} near ties, "
        f"{len(flipped)} settled the other way: {', '.join(flipped) or 'none'}",
        flush=True,
    )
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--long", type=Path, metavar="FOREBAY_BINARY")
    arguments = parser.parse_args()
    names = arguments.names
    known = write_case().split()
    if unknown := set(names) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    if arguments.long:
        passed = [compare_long(name, arguments.long.resolve()) for name in names or LONG_CASES]
        sys.exit(0 if all(passed) else 1)
    for name in names or known:
        make_reference(name)


if __name__ == "__main__":
    main()
