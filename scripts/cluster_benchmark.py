#!/usr/bin/env python3
"""Time a hand-off against its prefill, and the gaps in streams while long prompts arrive.

    scripts/cluster_benchmark.py target/release/forebay qwen-4.gguf --smg SMG

The hand-off goes over loopback to a new decode worker in each round, and its time is the median.
For the gaps, a prefill and a decode worker with half of the cores each are compared with one worker that has
all, both behind SMG. It needs Linux, two cores or more, and an otherwise idle machine.
"""

import argparse
import json
import math
import os
import random
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from local_cluster import HOST, Failure, Router, Worker, program

ROUTE, FIELD = "/v1/completions", "kv_transfer_params"
# The hand-off's share of the prefill's time, or else the link's share of the hand-off's.
MOST_OF_PREFILL, LEAST_OF_LINK = 0.05, 0.9
SHORT_PROMPT, STREAM_TOKENS = 32, 8192


def text(seed: int, tokens: int) -> str:
    """SMG takes no token ids. These characters are a token each in the models that are made for timing."""
    return "".join(random.Random(seed).choices("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=tokens))


def link_seconds(size: int) -> float:
    """The time that a bare socket takes for these bytes."""
    with socket.create_server((HOST, 0)) as server, socket.create_connection(server.getsockname()) as near:
        data, buffer, left = bytes(size), bytearray(1 << 20), size
        with server.accept()[0] as far, ThreadPoolExecutor(1) as pool:
            start = time.perf_counter()
            pool.submit(far.sendall, data)
            while left:
                left -= near.recv_into(buffer)
            return time.perf_counter() - start


def stream(router: Router, body: dict[str, Any], times: list[float], stop: threading.Event) -> None:
    endless = {"max_tokens": STREAM_TOKENS, "ignore_eos": True, "stream": True, "logprobs": 0}
    with closing(router.request(ROUTE, body | endless, None)) as response:
        for line in response:
            if stop.is_set():
                return
            if line.startswith(b"data: {"):
                logprobs = json.loads(line.removeprefix(b"data: "))["choices"][0]["logprobs"]
                times += [time.perf_counter()] * len(logprobs["tokens"] if logprobs else [])
    raise Failure(f"a stream ended early, with the status {response.status}")


def spread(streams: list[list[float]], start: float, end: float) -> str:
    gaps = sorted(b - a for times in streams for a, b in pairwise(times) if start <= b and a <= end)
    middle, tail, most = (1000 * gaps[math.ceil(part * len(gaps)) - 1] for part in (0.5, 0.99, 1))
    return (
        f"median {middle:.0f} ms, 99th percentile {tail:.0f} ms, longest {most:.0f} ms, of {len(gaps)} gaps"
    )


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.folder, self.started = arguments, folder, 0
        self.cores = sorted(os.sched_getaffinity(0))

    def worker(self, cores: Sequence[int], *peers: Worker) -> Worker:
        arguments, self.started = self.arguments, self.started + 1
        context = max(arguments.tokens, arguments.long_tokens, STREAM_TOKENS) + 256
        flags = [f"--context={context}", f"--parallel={arguments.streams + 1}", *arguments.flags.split()]
        command = ["taskset", "-c", ",".join(map(str, cores)), arguments.forebay, "serve", arguments.model]
        peer_flags = [f"--peer={peer.url}" for peer in peers]
        return Worker([*command, *flags, *peer_flags], self.folder / f"{self.started}.log")

    def hand_off(self) -> bool:
        def held(request: dict[str, Any]) -> dict[str, Any]:
            answer = prefill.ask(ROUTE, request | {FIELD: {"do_remote_decode": True}}, None)
            return request | {FIELD: answer[FIELD]}

        short, long = (
            {"prompt": random.Random(n).choices(range(256), k=n), "max_tokens": 1, "seed": 0, "logprobs": 5}
            for n in (SHORT_PROMPT, self.arguments.tokens)
        )
        rounds = []
        with self.worker(self.cores) as prefill:
            # A worker's first hand-off also reads samples of the weights.
            [name] = held(short)[FIELD]["remote_ids"]
            # While state is held, steps are kept short, and a slower prefill would flatter the hand-off.
            with closing(prefill.request(f"/handoff/{name}/0")) as response:
                response.read()
            start = time.perf_counter()
            held(long)
            computing = time.perf_counter() - start
            expected = prefill.ask(ROUTE, long)["choices"]
            for _ in range(self.arguments.rounds):
                with self.worker(self.cores, prefill) as decode:
                    decode.ask(ROUTE, held(short))
                    request, before, start = held(long), decode.metrics(), time.perf_counter()
                    answer, leg = decode.ask(ROUTE, request, None), time.perf_counter() - start
                    added = {name: value - before.get(name, 0) for name, value in decode.metrics().items()}
                if answer["choices"] != expected or added["prefill_tokens_total"] != 1:
                    raise Failure(f"the hand-off failed:\n{decode.log.read_text()}")
                size = int(added["handoff_received_bytes_total"])
                rounds.append((added["handoff_seconds_total"], leg, link_seconds(size)))
        seconds, leg, link = map(median, zip(*rounds, strict=True))
        print(f"Prefill of {self.arguments.tokens} tokens: {computing:.1f} s")
        print(f"Hand-off: {size} bytes in {seconds:.3f} s, {size / seconds / 1e9:.2f} GB/s")
        print(f"  {seconds / computing:.3%} of the prefill; a bare socket takes {link:.3f} s")
        print(f"  From the decode worker's request to its first token: {leg:.3f} s", flush=True)
        return seconds < MOST_OF_PREFILL * computing or link > LEAST_OF_LINK * seconds

    def gaps(self, is_apart: bool) -> None:
        arguments, half = self.arguments, len(self.cores) // 2
        with ExitStack() as stack:
            prefill = [stack.enter_context(self.worker(self.cores[:half]))] if is_apart else []
            decode = stack.enter_context(self.worker(self.cores[half:] if is_apart else self.cores, *prefill))
            router = Router(arguments.smg, self.folder, [it.url for it in prefill], [decode.url])
            model = stack.enter_context(router).ask("/v1/models")["data"][0]["id"]

            def request(seed: int, tokens: int) -> dict[str, Any]:
                return {"model": model, "prompt": text(seed, tokens), "seed": seed, "max_tokens": 1}

            streams: list[list[float]] = [[] for _ in range(arguments.streams)]
            pool, stop = stack.enter_context(ThreadPoolExecutor(len(streams))), threading.Event()
            stack.callback(stop.set)
            clients = [
                pool.submit(stream, router, request(seed, SHORT_PROMPT), times, stop)
                for seed, times in enumerate(streams)
            ]

            def await_tokens(count: int) -> float:
                goals = [len(times) + count for times in streams]
                while any(len(times) < goal for times, goal in zip(streams, goals, strict=True)):
                    for client in clients:
                        if client.done():
                            client.result()
                    time.sleep(0.01)
                return time.perf_counter()

            quiet, start = await_tokens(8), await_tokens(50)
            seeds = range(len(streams), len(streams) + arguments.long_prompts)
            answers = [router.ask(ROUTE, request(seed, arguments.long_tokens), None) for seed in seeds]
            end = time.perf_counter()
            await_tokens(1)
            if decode.metrics()["handoff_failures_total"]:
                raise Failure(f"a hand-off failed:\n{decode.log.read_text()}")
        tokens = sum(answer["usage"]["prompt_tokens"] for answer in answers)
        written = sum(start < at <= end for times in streams for at in times)
        print("Prefill and decode apart:" if is_apart else "One worker:")
        print(f"  {len(streams)} streams alone: {spread(streams, quiet, start)}")
        print(f"  Beside {len(answers)} long prompts, of {tokens} tokens: {spread(streams, start, end)}")
        rates = f"{tokens / (end - start):.1f} of prompts and {written / (end - start):.1f} of streams"
        print(f"  Tokens a second meanwhile: {rates}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forebay")
    parser.add_argument("model")
    parser.add_argument("--smg", default="smg")
    parser.add_argument("--only", choices=["hand-off", "gaps"])
    parser.add_argument("--tokens", type=int, default=32000, help="in the prompt that is handed off")
    parser.add_argument("--rounds", type=int, default=3, help="of the hand-off")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--long-prompts", type=int, default=3, help="each is sent when the last is answered")
    parser.add_argument("--long-tokens", type=int, default=2048, help="in each of those")
    parser.add_argument("--flags", default="--device=cpu", help="for every worker")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments, Path(folder))
        if arguments.only != "hand-off":
            arguments.smg = program(arguments.smg, "run `pip install smg==1.13.0`, or give --smg")
            if len(benchmark.cores) < 2:
                sys.exit("the gaps need two cores; give --only hand-off")
        try:
            is_quick = arguments.only == "gaps" or benchmark.hand_off()
            if arguments.only != "hand-off":
                benchmark.gaps(is_apart=False)
                benchmark.gaps(is_apart=True)
        except Failure as failure:
            sys.exit(str(failure))
    if not is_quick:
        sys.exit(
            f"the hand-off took over {MOST_OF_PREFILL:.0%} of the prefill, and the link was not the limit"
        )


if __name__ == "__main__":
    main()
