#!/usr/bin/env python3
"""Compare Forebay's loss with llama.cpp's on the same GGUF files and the same tokens.

    scripts/compare_loss.py LLAMA_BUILD TEXT granite-*.gguf

LLAMA_BUILD is a llama.cpp build folder with bin/llama-perplexity. That program cuts TEXT into chunks and
scores the second half of each. It also saves its token ids, and Forebay is given those, so that the
tokenizers play no part. The loss is the mean negative log-likelihood of a token. The script fails if
Forebay's is more than 1% above llama.cpp's on any file.

The standard error is that of the chunks' paired differences. Files of two bits and below need dozens of
chunks to bring it under 1%, since the rounding of a chunk's first token moves all of its rows together.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFReader

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 0.01
# The saved file begins with this, the chunk's length, the vocabulary's size and the number of chunks.
MAGIC = b"_logits_"


def run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout + done.stderr


@dataclass
class Comparison:
    forebay: Path
    peer_path: Path
    text: Path
    length: int
    chunks: int
    precision: str
    threads: int
    folder: Path

    def peer(self, model: Path) -> tuple[list[float], list[list[int]]]:
        """The loss and the ids of each chunk."""
        saved = self.folder / "peer.bin"
        flags = f"-c {self.length} --chunks {self.chunks} -t {self.threads} --no-warmup".split()
        log = run(self.peer_path, "-m", model, "-f", self.text, "--save-all-logits", saved, *flags)
        # After each chunk it prints the perplexity of all so far.
        running = [float(it) for it in re.findall(r"\[\d+\]([\d.]+),", log)]
        if not running:
            sys.exit(f"llama-perplexity gave no result for {model}:\n{log}")
        with saved.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                sys.exit("llama-perplexity saved its tokens in an unknown layout")
            length, _, chunks = np.fromfile(file, "<i4", 3)
            ids = np.fromfile(file, "<i4", chunks * length).reshape(chunks, length)
        sums = np.log(running) * np.arange(1, chunks + 1)
        return np.diff(sums, prepend=0).tolist(), ids.tolist()

    def ours(self, model: Path, ids: list[int]) -> float:
        tokens, out = self.folder / "ids.json", self.folder / "logits.npy"
        tokens.write_text(json.dumps(ids))
        flags = f"--precision {self.precision} --threads {self.threads}".split()
        run(self.forebay, "logits", model, "--tokens", tokens, "--out", out, *flags)
        first = len(ids) // 2
        logits = np.load(out, mmap_mode="r")[first:-1].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(logits)), ids[first + 1 :]]
        return float(np.mean(np.log(np.exp(logits).sum(axis=1)) - chosen))

    def row(self, model: Path) -> bool:
        """Prints a file's row, and says whether it is within the tolerance."""
        peers, chunks = self.peer(model)
        header = GGUFReader(model)
        # llama.cpp saves the ids before it replaces each chunk's first by the start token.
        if (adds := header.get_field("tokenizer.ggml.add_bos_token")) and adds.contents():
            chunks = [[header.fields["tokenizer.ggml.bos_token_id"].contents(), *ids[1:]] for ids in chunks]
        losses = [self.ours(model, ids) for ids in chunks]
        ours, peer = float(np.mean(losses)), float(np.mean(peers))
        error = np.std(np.subtract(losses, peers), ddof=1) / np.sqrt(len(chunks))
        scored = sum(len(ids) - len(ids) // 2 - 1 for ids in chunks)
        print(
            f"| {model.name} | {formats(header)} | {scored} | {ours:.4f} | {peer:.4f} |",
            f"{ours / peer - 1:+.2%} | {error / peer:.2%} |",
            flush=True,
        )
        return ours <= peer * (1 + TOLERANCE)


def formats(header: GGUFReader) -> str:
    """The formats that hold at least a hundredth of the weights, most first."""
    weights: Counter[str] = Counter()
    for tensor in header.tensors:
        weights[tensor.tensor_type.name] += int(tensor.n_elements)
    shares = [(name, count / weights.total()) for name, count in weights.most_common()]
    return ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_build", type=Path, metavar="LLAMA_BUILD")
    parser.add_argument("text", type=Path, metavar="TEXT", help="at least two chunks of text")
    parser.add_argument("models", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("--length", type=int, default=512, help="tokens in a chunk (default: %(default)s)")
    parser.add_argument("--chunks", type=int, default=2, help="chunks to score (default: %(default)s)")
    parser.add_argument("--precision", choices=["fast", "exact"], default="fast", help="Forebay's")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--forebay", type=Path, help="the command to test (default: a release build)")
    args = parser.parse_args()
    peer = args.llama_build.resolve() / "bin/llama-perplexity"
    if args.length < 4 or args.chunks < 2 or args.threads < 1:
        parser.error("--length counts from 4, --chunks from 2, and --threads from 1")
    for path in filter(None, [peer, args.text, args.forebay, *args.models]):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    if not args.forebay:
        run("cargo", "build", "--release", "--bin", "forebay", "--manifest-path", ROOT / "Cargo.toml")
    forebay = (args.forebay or ROOT / "target/release/forebay").resolve()

    print(
        "| File | Weights | Tokens | Forebay | llama.cpp | Difference | Standard error |\n" + "|---" * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(
            forebay, peer, args.text, args.length, args.chunks, args.precision, args.threads, Path(folder)
        )
        worse = [model.name for model in args.models if not comparison.row(model)]
    if worse:
        sys.exit(f"Forebay's loss is more than {TOLERANCE:.0%} above llama.cpp's on {', '.join(worse)}")


if __name__ == "__main__":
    main()
