#!/usr/bin/env python3
"""Regenerate the codebooks and the decoder vectors of crates/format from the gguf package.

pip install gguf
scripts/format_vectors.py
"""

import argparse
import itertools
from pathlib import Path

import gguf
import numpy as np

CRATE = Path(__file__).resolve().parent.parent / "crates/format"
VECTORS = CRATE / "tests/vectors"
# For each GGUF format, where the f16 factors lie in a block.
F16_FIELDS = {
    "F16": [0],
    "BF16": [0],
    "Q8_0": [0],
    "Q5_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "MXFP4": [],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "IQ1_S": [0],
    "IQ1_M": [],
    "IQ2_XXS": [0],
    "IQ2_XS": [0],
    "IQ2_S": [0],
    "IQ3_XXS": [0],
    "IQ3_S": [0],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}
CODEBOOKS = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
# Enough to draw each entry of the largest codebook about 16 times.
SWEEP_WEIGHTS = 1 << 18


def make_codebook(name: str) -> None:
    """An entry is a little-endian u16 with each value's rank among the levels, lowest bits first."""
    source = getattr(gguf.quants, name)
    source.init_grid()
    ranks = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    entries = (ranks << np.arange(0, 16, 16 // ranks.shape[1])).sum(axis=1)
    path = CRATE / "src/blocks/codebooks" / f"{name}.bin"
    path.write_bytes(entries.astype("<u2").tobytes())


def sweep(name: str) -> int:
    """A checksum of the finite values of many weights, whose bytes the test can make again."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data, state = bytearray(), 1
    for _ in range(SWEEP_WEIGHTS // weights * size):
        state = (state * 6364136223846793005 + 1) % 2**64
        data.append(state >> 56)
    with np.errstate(invalid="ignore"):
        values = gguf.dequantize(np.frombuffer(data, np.uint8), kind).astype(np.float32)
    checksum = 0
    for bits in values[np.isfinite(values) & (values != 0)].view(np.uint32).tolist():
        checksum = (checksum * 1_000_003 + bits) % 2**64
    return checksum


def make_vectors(name: str, fields: list[int]) -> None:
    """1,024 weights of random bits, followed by their values as f32."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.RandomState(kind.value).randint(0, 256, (1024 // weights, size), np.uint8)
    for block, at in itertools.product(blocks, fields):
        if block[at + 1] & 0x7C == 0x7C:  # infinity or NaN
            block[at + 1] ^= 0x40
    if name == "MXFP4":
        blocks[:, 0] %= 253  # larger scales overflow
        blocks[:2, 0] = 0, 1  # these make subnormal weights
    if name == "IQ1_M":
        blocks[:, 55] &= 0xBF  # the f16's top nibble: no infinity or NaN
    values = gguf.dequantize(blocks.ravel(), kind).astype("<f4")
    (VECTORS / f"{name}.bin").write_bytes(blocks.tobytes() + values.tobytes())


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    for name, fields in F16_FIELDS.items():
        make_vectors(name, fields)
    for name in CODEBOOKS:
        make_codebook(name)
    lines = (f"{name} {sweep(name)}\n" for name in F16_FIELDS if name.startswith("IQ"))
    (VECTORS / "sweeps.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
