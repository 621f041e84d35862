"""Compiles crates/cuda/kernels into the compressed PTX that the binary embeds.

Run it after changing a kernel, with the packages of scripts/requirements.txt, and commit crates/cuda/ptx.
It needs no GPU and no CUDA toolkit.
"""

import argparse
import ctypes
import hashlib
import importlib.metadata
import lzma
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from cuda_modules import CRATE, Module, modules

PTX = CRATE / "ptx"
DIGESTS = PTX / "digests.txt"
JOBS = len(os.sched_getaffinity(0))
NVRTC = "nvidia-cuda-nvrtc-cu12"
OPTIONS = [
    "--gpu-architecture=compute_75",
    "--std=c++17",
    "--device-as-default-execution-space",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
]
EMPTY = ".version 8.0\n.target sm_75\n.address_size 64\n"
MARKED = re.compile(r"//(>=|<)(\d+) (.*)")
# The oldest and the newest text are assembled for every module, and these for a sample.
OTHER_ARCHITECTURES = [80, 86, 89, 100, 120, 121]
FORMATS_IN_SAMPLE = 2


class Failure(Exception):
    """A message for the user."""


def installed(package: str, file: str) -> str:
    try:
        return str(importlib.metadata.distribution(package).locate_file(file))
    except importlib.metadata.PackageNotFoundError:
        raise Failure(f"{package} is missing; install its version in scripts/requirements.txt") from None


def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def run_nvrtc(module: Module) -> str:
    # NVRTC opens its built-ins by name, which finds them only if they are loaded.
    ctypes.CDLL(installed(NVRTC, "nvidia/cuda_nvrtc/lib/libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(installed(NVRTC, "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"))
    program = ctypes.c_void_p()

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    options = [*OPTIONS, *module.defines, f"--include-path={module.source.parent}"]
    source, name = module.source.read_bytes(), module.source.name.encode()
    failed = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, 0, None, None)
    failed = failed or nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    log, ptx = fetch("ProgramLog").strip(), fetch("PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise Failure(f"{module.name} does not compile (NVRTC's error {failed}):\n{log}")
    if log:
        print(f"{module.name}:\n{log}", file=sys.stderr)
    return ptx


def strip(ptx: str) -> str:
    """Drops comments and spacing, but for the marks that the loader reads."""
    # NVRTC adds the constants of its `nv::target` to every module.
    ptx = re.sub(r"^\.global .*_INTERNAL_\w+2nv6target.*$", "", ptx, flags=re.MULTILINE)
    lines = []
    for line in ptx.splitlines():
        line = " ".join(line.split()).replace(", ", ",")
        lines.append(line if MARKED.match(line) else line.partition("//")[0].rstrip())
    return "".join(f"{line}\n" for line in lines if line)


def build(module: Module) -> str:
    ptx = strip(run_nvrtc(module))
    print(f"compiled {module.name}: {len(ptx)} bytes", flush=True)
    return ptx


def build_all(chosen: list[Module]) -> dict[str, str]:
    # Processes, since this NVRTC compiles one program at a time.
    with ProcessPoolExecutor(JOBS) as pool:
        return dict(zip((module.name for module in chosen), pool.map(build, chosen)))


def packed(name: str) -> Path:
    return PTX / f"{name}.ptx.lzma"


def embedded(name: str) -> str | None:
    return lzma.decompress(packed(name).read_bytes()).decode() if packed(name).exists() else None


def digest(module: Module) -> str:
    """Ties a module's PTX to what it was made from. NVRTC's output varies by run, so it cannot be compared."""
    settings = [importlib.metadata.version(NVRTC), *OPTIONS, *module.defines, embedded(module.name) or ""]
    parts = [*(text.encode() for text in settings), *(path.read_bytes() for path in module.files())]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def digests() -> dict[str, str]:
    return dict(line.split() for line in DIGESTS.read_text().splitlines())


def outdated(chosen: list[Module]) -> list[Module]:
    installed(NVRTC, "")
    known = digests()
    return [module for module in chosen if known.get(module.name) != digest(module)]


def index(names: list[str]) -> str:
    rows = "".join(f'    ("{name}", include_bytes!("{packed(name).name}")),\n' for name in names)
    return f"// Written by scripts/cuda_kernels.py.\n&[\n{rows}]\n"


def strays(names: list[str]) -> set[Path]:
    return set(PTX.glob("*.lzma")) - set(map(packed, names))


def write(every: dict[str, Module], built: dict[str, str]) -> None:
    """Touches only files that change, so that Cargo rebuilds no more than it must."""
    filters = [{"id": lzma.FILTER_LZMA1, "preset": 9 | lzma.PRESET_EXTREME, "dict_size": 1 << 20, "pb": 0}]
    names = list(every)
    for name in names:
        old = embedded(name)
        new = built.get(name, old or EMPTY)
        if new != old:
            packed(name).write_bytes(lzma.compress(new.encode(), lzma.FORMAT_ALONE, filters=filters))
    known = digests() | {name: digest(every[name]) for name in built}
    DIGESTS.write_text("".join(f"{name} {known[name]}\n" for name in names if name in known))
    listing = PTX / "modules.rs"
    if not listing.exists() or listing.read_text() != index(names):
        listing.write_text(index(names))
    for path in strays(names):
        path.unlink()


def specialise(ptx: str, architecture: int) -> str:
    """As `specialise` in crates/cuda/src/driver/module.rs."""
    target = min(architecture, 90)
    ptx = ptx.replace(".target sm_75", f".target sm_{target}")
    return MARKED.sub(lambda mark: mark[3] if (target >= int(mark[2])) == (mark[1] == ">=") else "", ptx)


def assemble(name: str, ptx: str, architecture: int) -> str:
    """Returns what ptxas says of each kernel's registers and spills."""
    ptxas = installed("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"{name}.ptx")
        source.write_text(specialise(ptx, architecture))
        command = [ptxas, "--verbose", f"--gpu-name=sm_{architecture}", source.name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"{name} does not assemble for sm_{architecture}:\n{done.stderr}")
    return done.stdout + done.stderr


def check(every: list[Module]) -> None:
    built = {module.name: embedded(module.name) or EMPTY for module in every}
    stale = [packed(module.name).name for module in outdated(every)]
    stale += [path.name for path in strays(list(built))]
    if (PTX / "modules.rs").read_text() != index(list(built)):
        stale.append("modules.rs")
    if stale:
        raise Failure(f"out of date in crates/cuda/ptx: {', '.join(stale)}; run scripts/cuda_kernels.py")
    jobs = [(name, architecture) for name in built for architecture in (75, 90)]
    plain = [module.name for module in every if not module.defines]
    formats = [module.name for module in every if module.defines]
    for turn, architecture in enumerate(OTHER_ARCHITECTURES):
        sample = plain + formats[turn :: len(OTHER_ARCHITECTURES)][:FORMATS_IN_SAMPLE]
        jobs += [(name, architecture) for name in sample]
    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(lambda job: assemble(job[0], built[job[0]], job[1]), jobs))
    print(f"{len(built)} modules are up to date, and {len(jobs)} builds of them assemble")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--only", nargs="+", metavar="NAME", help="leave other modules stale or empty")
    mode.add_argument("--check", action="store_true", help="fail unless the PTX is current and assembles")
    mode.add_argument("--report", nargs="+", metavar="NAME", help="print registers and spills for sm_90")
    arguments = parser.parse_args()
    every = modules()
    chosen = arguments.only or arguments.report or list(every)
    if unknown := [name for name in chosen if name not in every]:
        raise Failure(f"there is no module {unknown[0]}; choose from {', '.join(every)}")
    if arguments.check:
        check(list(every.values()))
        return
    wanted = [every[name] for name in dict.fromkeys(chosen)]
    if arguments.report:
        for name, ptx in build_all(wanted).items():
            print(assemble(name, ptx, 90))
    else:
        write(every, build_all(outdated(wanted)))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(str(failure))
