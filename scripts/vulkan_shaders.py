"""Compiles crates/vulkan/shaders into the SPIR-V that the binary embeds.

Run it after changing a shader, and commit crates/vulkan/spirv. It needs no GPU and no Vulkan SDK, only
glslang on the PATH: `micromamba create -p DIR -c conda-forge glslang=16.6`.
"""

import argparse
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

CRATE = Path(__file__).resolve().parent.parent / "crates/vulkan"
GLSLANG = "16.6"

# From the SPIR-V specification, and that of GLSL.std.450.
HEADER_WORDS = 5
OP_EXT_INST, OP_DECORATE, NO_CONTRACTION, FMA = 12, 71, 42, 50
# FAdd, FSub, FMul, FDiv and VectorTimesScalar.
ARITHMETIC = {129, 131, 133, 136, 142}


def instructions(words: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Each one's place and its words."""
    at = HEADER_WORDS
    while at < len(words):
        yield at, words[at : at + (words[at] >> 16)]
        at += words[at] >> 16


def precise(module: bytes) -> bytes:
    """Marks all float arithmetic as `precise` would, so that every pipeline rounds an op alike.

    The qualifier itself reaches neither into the functions that an expression calls nor to `fma`.
    """
    words = list(struct.unpack(f"<{len(module) // 4}I", module))
    marks = []
    for _, instruction in instructions(words):
        opcode = instruction[0] & 0xFFFF
        if opcode in ARITHMETIC or (opcode == OP_EXT_INST and instruction[4] == FMA):
            marks += [3 << 16 | OP_DECORATE, instruction[2], NO_CONTRACTION]
    first = next(at for at, instruction in instructions(words) if instruction[0] & 0xFFFF == OP_DECORATE)
    words[first:first] = marks
    return struct.pack(f"<{len(words)}I", *words)


def compile_shader(source: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "out.spv"
        command = ["glslang", "--quiet", "--target-env", "vulkan1.3", "-g0", "-o", str(out), str(source)]
        if subprocess.run(command, check=False).returncode:
            sys.exit(f"{source.name} does not compile")
        return precise(out.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if anything is stale")
    check = parser.parse_args().check
    version = shutil.which("glslang") and subprocess.check_output(["glslang", "--version"], text=True)
    if not version or f":{GLSLANG}." not in version:
        sys.exit(f"glslang {GLSLANG} is not on the PATH; conda-forge has it")

    folder = CRATE / "spirv"
    wanted = {folder / f"{it.stem}.spv": compile_shader(it) for it in sorted(CRATE.glob("shaders/*.comp"))}
    found = {path: path.read_bytes() for path in folder.glob("*.spv")}
    stale = sorted(path for path in wanted.keys() | found.keys() if wanted.get(path) != found.get(path))
    if check and stale:
        sys.exit(f"stale: {', '.join(path.name for path in stale)}; run scripts/vulkan_shaders.py")
    for path in stale:
        if path in wanted:
            path.write_bytes(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()
