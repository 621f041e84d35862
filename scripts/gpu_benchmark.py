#!/usr/bin/env python3
"""Time Forebay and llama.cpp on the same GPU and the same GGUF files.

    scripts/gpu_benchmark.py FOREBAY LLAMA_BIN_DIR --v4 v4.gguf --qwen qwen.gguf

LLAMA_BIN_DIR holds a CUDA build of llama-batched-bench. The files are V4-8 (8 layers of DeepSeek-V4-Flash,
with MXFP4 experts) and Qwen-12 (12 layers of Qwen3.8-Flash-Next). --native and --nvfp4 take 8 layers of V4
as safetensors. Each process warms up with one repeat, and gives the median of three more for both prefill
and decode. Processes alternate between the engines.
The limits are estimates from the bytes that an H200 must move, and hold for no other card or file.
A failure is reported and the other rows still run; the exit status is then 1.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

PEER = "llama-batched-bench"
REPEATS = 4
PHASES = ("decode", "prefill")

Rates = dict[str, float]


@dataclass(frozen=True)
class Row:
    """`peer` lists sets of flags, of which the fastest counts in each phase. `limit` is of decode."""

    title: str
    model: str = "v4"
    device: str = "cuda:0"
    ours: str = ""
    peer: tuple[str, ...] = ("",)
    prompt: int = 2048
    gen: int = 256
    batch: int = 1
    threads: int = 16
    limit: float | None = None


V4_CACHE = "-cmoe -lm none --moe-cache-mib 6528"
V4_CACHES = (V4_CACHE, f"{V4_CACHE} --moe-cache-cpu-share 0.6")
ROWS = {
    "cached": Row("V4-8, 512 experts in VRAM", ours="--vram-slots 512", peer=V4_CACHES, limit=550),
    "resident": Row("V4-8, all in VRAM", gen=128, limit=1750),
    "batch": Row("V4-8, all in VRAM, 16 sequences", gen=128, batch=16, limit=8500),
    "qwen": Row(
        "Qwen-12, 1,536 experts in VRAM",
        model="qwen",
        ours="--vram-slots 1536",
        peer=("-cmoe -lm none --moe-cache-mib 3188",),
        limit=1040,
    ),
    "long": Row("V4-8, all in VRAM, 32,000 tokens of context", prompt=32000, gen=128, limit=1750),
    "desktop": Row(
        "V4-8, 512 experts in VRAM, 6 threads", ours="--vram-slots 512", peer=V4_CACHES, threads=6, limit=550
    ),
    # The peer has no budget for RAM, and reads no safetensors.
    "tiers": Row("V4-8 in 8 GiB of VRAM and 8 GiB of RAM", ours="--vram 8GiB --ram 8GiB", peer=(), gen=128),
    "native": Row("V4 in FP8 and FP4, all in VRAM", model="native", peer=(), gen=128, limit=1480),
    "nvfp4": Row("V4 in FP8 and NVFP4, all in VRAM", model="nvfp4", peer=(), gen=128, limit=1470),
    # These are compared with other rows of Forebay. Vulkan uploads every miss.
    "split": Row("V4-8, all in VRAM, split on one card", device="cuda:0,cuda:0", peer=(), gen=128),
    "vulkan": Row("V4-8, all in VRAM, with Vulkan", device="vulkan:0", peer=(), gen=128),
    "uploads": Row("V4-8, 512 experts in VRAM, no CPU share", ours="--vram-slots 512 --cpu-share 0", peer=()),
    "vulkan-cached": Row(
        "V4-8, 512 experts in VRAM, with Vulkan", device="vulkan:0", ours="--vram-slots 512", peer=()
    ),
}


class Failed(Exception):
    """An engine gave no figures."""


def rates(runs: list[Any], decode: str, prefill: str) -> Rates:
    # The peer skips a run that its context cannot hold, and still succeeds.
    if len(runs) != REPEATS:
        raise ValueError(f"{len(runs)} runs, where {REPEATS} were asked for")
    found = {
        "decode": median(float(run[decode]) for run in runs[1:]),
        "prefill": median(float(run[prefill]) for run in runs[1:]),
    }
    if min(found.values()) <= 0:
        raise ValueError("a rate of 0")
    return found


def parse_ours(text: str) -> tuple[Rates, str]:
    report = json.loads(text)
    found = rates(report["runs"], "decode_tok_s", "prefill_tok_s")

    def middle(name: str) -> float:
        return median(float(run[name]) for run in report["runs"][1:])

    return found, (
        f"{report['vram_slots']} slots, {middle('vram_hit_rate'):.1%} hits; a token:"
        f" {middle('upload_bytes_per_token') / 1e6:.1f} MB uploaded,"
        f" {middle('cpu_experts_per_token'):.1f} experts on the CPU,"
        f" {middle('disk_bytes_per_token') / 1e6:.1f} MB from disk; logits {report['runs'][-1]['logits_hash']}"
    )


def parse_peer(text: str) -> tuple[Rates, str]:
    runs = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    return rates(runs, "speed_tg", "speed_pp"), f"{runs[0]['n_threads']} threads"


@dataclass
class Contender:
    """One engine with one set of flags, and the rates of each of its processes."""

    label: str
    command: list[str]
    parse: Callable[[str], tuple[Rates, str]]
    results: list[Rates] = field(default_factory=list)
    failed: bool = False

    def measure(self, timeout: float) -> tuple[Rates, str]:
        try:
            done = subprocess.run(
                self.command, capture_output=True, text=True, errors="replace", timeout=timeout, check=False
            )
        except subprocess.TimeoutExpired as error:
            raise Failed(f"no result in {timeout:g} s; raise --timeout") from error
        except OSError as error:
            raise Failed(str(error)) from error
        if done.returncode:
            raise Failed("\n".join([f"exit status {done.returncode}", *done.stderr.splitlines()[-10:]]))
        try:
            return self.parse(done.stdout)
        except (ValueError, KeyError, TypeError) as error:
            raise Failed(f"unexpected output: {error!r}") from error

    def run(self, timeout: float) -> None:
        started = time.perf_counter()
        try:
            found, details = self.measure(timeout)
        except Failed as error:
            self.failed = True
            print(f"{self.label} failed: {error}\n  {shlex.join(self.command)}", flush=True)
            return
        self.results.append(found)
        figures = ", ".join(f"{phase} {found[phase]:,.1f} tok/s" for phase in PHASES)
        print(f"{self.label}: {figures} in {time.perf_counter() - started:.0f} s ({details})", flush=True)


def ours(name: str, program: Path, model: Path) -> Contender:
    row = ROWS[name]
    flags = f"--device {row.device} --prompt-tokens {row.prompt} --gen-tokens {row.gen}"
    flags += f" --batch {row.batch} --threads {row.threads} {row.ours} --repeat {REPEATS} --json"
    return Contender(f"{name}, Forebay", [str(program), "bench", str(model), *flags.split()], parse_ours)


def peer(name: str, program: Path, model: Path, further: str) -> Contender:
    row = ROWS[name]
    flags = f"-ngl 99 -fit off -t {row.threads} -c 40000 -b 2048 -ub 2048 -npp {row.prompt} -ntg {row.gen}"
    flags += f" -npl {','.join([str(row.batch)] * REPEATS)} {further} --output-format jsonl"
    command = [str(program), "-m", str(model), *flags.split()]
    return Contender(f"{name}, llama.cpp {further}".strip(), command, parse_peer)


def best(contenders: list[Contender], phase: str) -> tuple[float | None, str]:
    """The rate and its cell. After a failure there is none, as the failed flags might have been the best."""
    if any(contender.failed for contender in contenders):
        return None, "failed"
    if not contenders:
        return None, ""
    rate = max(median(found[phase] for found in contender.results) for contender in contenders)
    return rate, f"{rate:,.1f}"


def table_line(row: Row, phase: str, forebay: Contender, peers: list[Contender]) -> str:
    (our_rate, our_cell), (peer_rate, peer_cell) = best([forebay], phase), best(peers, phase)
    limit = row.limit if phase == "decode" else None
    cells = [
        f"{row.title}: {phase}",
        our_cell,
        peer_cell,
        f"{our_rate / peer_rate:.2f}" if our_rate and peer_rate else "",
        f"{limit:,.0f}" if limit else "",
        f"{our_rate / limit:.0%}" if our_rate and limit else "",
    ]
    return f"| {' | '.join(cells)} |"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forebay", type=Path, metavar="FOREBAY")
    parser.add_argument("llama_bin", type=Path, metavar="LLAMA_BIN_DIR")
    for model in dict.fromkeys(row.model for row in ROWS.values()):
        parser.add_argument(f"--{model}", type=Path, metavar="PATH")
    names = f"{', '.join(ROWS)}; by default, all whose model is given"
    parser.add_argument("--rows", nargs="+", choices=ROWS, metavar="NAME", help=names)
    parser.add_argument("--rounds", type=int, default=1, metavar="N", help="processes behind each figure")
    parser.add_argument("--ours-only", action="store_true", help="leave out llama.cpp")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each process")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.timeout <= 86400:
        parser.error("--rounds counts from 1, and --timeout is above 0 and at most 86400")
    args.rows = args.rows or [name for name, row in ROWS.items() if getattr(args, row.model)] or list(ROWS)
    for name in args.rows:
        model = getattr(args, ROWS[name].model)
        if model is None or not model.exists():
            parser.error(f"the row {name} needs --{ROWS[name].model} with a path that exists")
    for program in [args.forebay] if args.ours_only else [args.forebay, args.llama_bin / PEER]:
        if not (program.is_file() and os.access(program, os.X_OK)):
            parser.error(f"{program} is not a program")
    return args


def main() -> None:
    args = arguments()
    table = ["| Tokens a second | Forebay | llama.cpp | Ratio | Limit on an H200 | Share |", "|---" * 6 + "|"]
    failed = False
    for name in args.rows:
        row = ROWS[name]
        model = getattr(args, row.model).absolute()
        forebay = ours(name, args.forebay.absolute(), model)
        flag_sets = () if args.ours_only else row.peer
        peers = [peer(name, args.llama_bin.absolute() / PEER, model, flags) for flags in flag_sets]
        for contender in [forebay, *peers] * args.rounds:
            if not contender.failed:
                contender.run(args.timeout)
            failed |= contender.failed
        table += [table_line(row, phase, forebay, peers) for phase in PHASES]
    print("", *table, sep="\n")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
