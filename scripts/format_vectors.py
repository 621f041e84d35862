#!/usr/bin/env python3
"""Regenerate the decoder vectors in crates/format/tests, with the gguf package as the witness.

pip install gguf
scripts/format_vectors.py
"""

import argparse
import itertools
from pathlib import Path

import gguf
import numpy as np

VECTORS = Path(__file__).resolve().parent.parent / "crates/format/tests/vectors"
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
}


def make_vectors(name: str, fields: list[int]) -> None:
    """1,024 weights of random bits, followed by their values as f32."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.RandomState(kind.value).randint(
        0, 256, (1024 // weights, size), np.uint8
    )
    for block, at in itertools.product(blocks, fields):
        if block[at + 1] & 0x7C == 0x7C:  # infinity or NaN
            block[at + 1] ^= 0x40
    if name == "MXFP4":
        blocks[:, 0] %= 253  # larger scales overflow
        blocks[:2, 0] = 0, 1  # these make subnormal weights
    values = gguf.dequantize(blocks.ravel(), kind).astype("<f4")
    (VECTORS / f"{name}.bin").write_bytes(blocks.tobytes() + values.tobytes())


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    for name, fields in F16_FIELDS.items():
        make_vectors(name, fields)


if __name__ == "__main__":
    main()
