#!/usr/bin/env python3
"""Time `forebay serve` and llama-server on the same GGUF file, under guidellm.

    scripts/serve_benchmark.py target/release/forebay LLAMA_BUILD granite-q4km.gguf --tokenizer GRANITE_DIR

Each request has 512 tokens of synthetic text and gets 128. Every run starts a server anew, and has prompts
of its own. Runs alternate between the servers, and each figure is a median. Keep the machine otherwise idle.
One stream's decode rate is also taken with a client that does no work, since guidellm needs a part of a core.
"""

import argparse
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

PROMPT, SHORT_PROMPT, REPLY, SLOTS = 512, 32, 128, 8
# For each number of clients, the requests in a run.
LOADS = {1: 3, 8: 16}
LIGHT = os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1", "GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL": "ERROR"}


@dataclass
class Result:
    """Tokens a second: of prompts and replies over the whole run, and of one stream after its first token."""

    total: float
    stream: float


def is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as server,
    ):
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read().decode())
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def load(arguments: argparse.Namespace, port: int, clients: int, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = {
            "backend": f"kind=openai_http,target=http://127.0.0.1:{port}",
            "profile": f"kind=concurrent,streams={clients}",
            "constraint": f"kind=max_requests,count={LOADS[clients]}",
            "data": f"kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={REPLY}",
            # Without a count, it goes on making prompts during the run, on a core of its own.
            "data-loader": f"kind=pytorch,samples={LOADS[clients]}",
            "tokenizer": f"kind=huggingface_auto,model={arguments.tokenizer}",
            "seed": f"kind=static,value={seed}",
            "output": f"kind=json,path={report}",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        subprocess.run([arguments.guidellm, "run", "--disable-console", *flags], check=True, env=LIGHT)
        done = json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]
    if [request["output_tokens"] for request in done] != [REPLY] * LOADS[clients]:
        sys.exit("some requests failed or ended early")
    seconds = max(it["request_end_time"] for it in done) - min(it["request_start_time"] for it in done)
    tokens = sum(it["prompt_tokens"] + it["output_tokens"] for it in done)
    return Result(tokens / seconds, 1000 / median(it["inter_token_latency_ms"] for it in done))


def stream(port: int, seed: int) -> float:
    prompt = random.Random(seed).choices(range(1000), k=SHORT_PROMPT)
    body = {"prompt": prompt, "max_tokens": REPLY + 1, "ignore_eos": True, "stream": True}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    times = [time.perf_counter() for line in connection.getresponse() if line.startswith(b"data:")]
    return REPLY / (times[-1] - times[0])


def bench(arguments: argparse.Namespace, flags: list[str]) -> float:
    work = f"--prompt-tokens {SHORT_PROMPT} --gen-tokens {REPLY} --json".split()
    command = [arguments.forebay, "bench", arguments.model, *work, *flags]
    return float(
        json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["runs"][0]["decode_tok_s"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forebay")
    parser.add_argument("llama_build", type=Path, help="a llama.cpp build folder with bin/llama-server")
    parser.add_argument("model")
    parser.add_argument("--tokenizer", required=True, help="a folder or a Hugging Face name, for guidellm")
    parser.add_argument("--guidellm", default="guidellm")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-flags", default="", help="more flags for llama-server")
    arguments = parser.parse_args()
    flags = ["--threads", str(arguments.threads), "--device", "cpu"]
    peer_flags = (
        f"-t {arguments.threads} -np {SLOTS} -c {SLOTS * 1024} --cache-ram 0 {arguments.peer_flags}".split()
    )
    commands = {
        "forebay": [arguments.forebay, "serve", arguments.model, *flags],
        "llama-server": [str(arguments.llama_build / "bin/llama-server"), "-m", arguments.model, *peer_flags],
    }
    results: dict[tuple[str, int], list[Result]] = {
        (name, clients): [] for name in commands for clients in LOADS
    }
    with serving(commands["forebay"]) as port:
        pairs = [(stream(port, seed), bench(arguments, flags)) for seed in range(3 * arguments.rounds)]
    served, plain = map(median, zip(*pairs, strict=True))
    print(
        f"One stream decodes {served:.1f} tokens a second, and bench {plain:.1f}: {served / plain:.0%}",
        flush=True,
    )

    for number in range(arguments.rounds):
        for clients in LOADS:
            for name, command in commands.items():
                with serving(command) as port:
                    result = load(arguments, port, clients, seed=100 * number + clients)
                results[name, clients].append(result)
                print(f"{name}, {clients} clients: {result}", file=sys.stderr)

    for clients in LOADS:
        ours, peer = (median(it.total for it in results[name, clients]) for name in commands)
        print(f"{clients} clients: {ours:.1f} tokens a second in all, against {peer:.1f}: {ours / peer:.2f}x")


if __name__ == "__main__":
    main()
