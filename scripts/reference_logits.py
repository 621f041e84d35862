#!/usr/bin/env python3
"""Regenerate the committed reference values, with other people's code as the witness.

For each test model in crates/testbed, transformers runs in f32 on exactly the stored weights.

    pip install torch transformers==5.27.1 gguf
    scripts/reference_logits.py [NAME ...]      # by default, everything
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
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

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}

Weights = dict[str, Tensor]


def read_safetensors(folder: Path) -> Weights:
    stored = {
        name: torch.frombuffer(entry["data"], dtype=DTYPES[entry["dtype"]]).view(
            entry["shape"]
        )
        for shard in folder.glob("*.safetensors")
        for name, entry in safetensors.deserialize(shard.read_bytes())
        if not name.startswith(("mtp.", "model.visual."))
    }
    weights = {}
    for name, tensor in stored.items():
        if name.endswith(".scale"):
            continue
        if tensor.dtype == torch.uint8:
            codes = torch.stack([tensor & 15, tensor >> 4], dim=-1).flatten(1)
            weights[name], tile = E2M1[codes.long()], (1, 32)
        elif tensor.dtype == torch.float8_e4m3fn:
            weights[name], tile = tensor.float(), (128, 128)
        else:
            weights[name] = tensor.float() if tensor.is_floating_point() else tensor
            continue
        rows, cols = weights[name].shape
        scales = stored[name.removesuffix("weight") + "scale"].float()
        weights[name] *= torch.kron(scales, torch.ones(tile))[:rows, :cols]
    return weights


def read_gguf(folder: Path, names: list[list[str]], config: dict[str, Any]) -> Weights:
    """The tensors under the names, and in the arrangement, that they have in safetensors."""
    stored = {
        t.name: t
        for part in folder.glob("*.gguf")
        for t in gguf.GGUFReader(part).tensors
    }
    weights: Weights = {}
    for gguf_name, name in names:
        entry = stored[gguf_name]
        if entry.tensor_type == gguf.GGMLQuantizationType.I32:
            tensor = torch.tensor(entry.data).long()
        else:
            tensor = torch.tensor(gguf.dequantize(entry.data, entry.tensor_type))
        if config["model_type"] == "granitemoe" and name.endswith(
            ("q_proj.weight", "k_proj.weight")
        ):
            # GGUF puts each pair of rotated rows side by side.
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            tensor = tensor.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
        if "*" in name:
            weights |= {
                name.replace("*", str(i)): expert.clone()
                for i, expert in enumerate(tensor)
            }
        else:
            weights[name] = (
                torch.cat([weights[name], tensor], dim=1) if name in weights else tensor
            )
    return weights


def load(draft: dict[str, Any], scratch: Path) -> Any:
    """Widens the weights first, since transformers' own dequantiser mishandles short FP8 blocks."""
    path, config = Path(draft["path"]), draft["config"]
    if path.is_dir():
        weights = read_safetensors(path)
    else:
        weights = read_gguf(path.parent, draft["gguf_names"], config)
    config = config.get("text_config", config)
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


class Margins(TorchFunctionMode):
    """Records how close each top-k choice was."""

    def __init__(self) -> None:
        super().__init__()
        self.closest: list[float] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk):
            k = result.indices.shape[-1]
            ranked = args[0].flatten(0, -2).sort(descending=True).values
            rows = (row[row.isfinite()] for row in ranked)
            self.closest += [
                float((r[k - 1] - r[k]) / r.std()) for r in rows if len(r) > k
            ]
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
    return subprocess.check_output(
        [*command, "--", *map(str, arguments)], cwd=ROOT, text=True
    )


def kept_logits(model: Any, draft: dict[str, Any]) -> Tensor:
    logits: Tensor = model(torch.tensor([draft["tokens"]]), use_cache=False).logits
    return logits.flatten()[:: draft["stride"]]


def weakest_tensor(
    model: Any, draft: dict[str, Any], logits: Tensor
) -> tuple[float, str]:
    effects = []
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            saved = tensor.clone()
            tensor.zero_()
            effects.append(
                (float((kept_logits(model, draft) - logits).abs().max()), name)
            )
            tensor.copy_(saved)
    return min(effects)


def make_reference(name: str) -> None:
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            draft = json.loads(write_case(name, scratch, seed))
            model = load(draft, Path(scratch))
            with Margins() as margins:
                logits = kept_logits(model, draft)
            if not all(margin >= LEAST_MARGIN for margin in margins.closest):
                continue
            effect, weakest = weakest_tensor(model, draft, logits)
        print(
            f"{name}: seed {seed}, deviation {logits.std():.2f}, closest of {len(margins.closest)} "
            f"choices {min(margins.closest):.1e}, weakest tensor {weakest} {effect:.3f}",
            flush=True,
        )
        if not (effect >= LEAST_EFFECT and 0.8 < logits.std() < 2.5):
            sys.exit(
                f"{name} would prove too little: change its gains in crates/testbed/src/models"
            )
        reference = ROOT / "crates/testbed/reference" / f"{name}.bin"
        reference.write_bytes(
            seed.to_bytes(8, "little") + logits.numpy().astype("<f4").tobytes()
        )
        return
    sys.exit(
        f"{name} has a near tie with every seed: give it fewer or clearer top-k choices"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names
    known = write_case().split()
    if unknown := set(names) - set(known):
        parser.error(
            f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(known)}"
        )
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name in names or known:
        make_reference(name)


if __name__ == "__main__":
    main()
