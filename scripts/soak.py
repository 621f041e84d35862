#!/usr/bin/env python3
"""Load a server with good, bad and abandoned requests, and check that nothing panics, leaks or drifts.

    scripts/soak.py FOREBAY MODEL --minutes 20 -- --ram 2GiB --context 2048 --state-dir /tmp/state

Flags after `--` go to `forebay serve`. Every seeded reply must equal the first that the same request got.
It prints the server's memory each minute, and exits non-zero if a check fails.
"""

import argparse
import http.client
import json
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CHAT = "/v1/chat/completions"
ROUTES = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]
WORDS = re.findall(r"[a-z]+", __doc__)
SCHEMA = {"type": "object", "properties": {"lines": {"enum": [1, 20]}}, "additionalProperties": False}
HELD = ["replies_running", "replies_waiting", "state_pages_used", "state_slots_used"]
# The most that memory may rise from the second quarter of the run to the last.
DRIFT = 1.03


def prose(seed: int, words: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def request(route: str, seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    text = prose(seed % 3, 40) + " " + prose(seed, rng.randrange(1, 100))
    body: dict[str, Any] = {"seed": seed, "temperature": 1.0, "max_tokens": rng.randrange(1, 40)}
    if route == "/v1/completions":
        return body | {"prompt": text}
    if route == "/v1/responses":
        return body | {"input": text, "max_output_tokens": body["max_tokens"]}
    body["messages"] = [{"role": "user", "content": text}]
    if route == CHAT:
        tool = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
        schema = {"type": "json_schema", "json_schema": {"name": "lines", "schema": SCHEMA}}
        extras: list[dict[str, Any]] = [
            {},
            {"n": 2},
            {"tools": [tool], "tool_choice": "required"},
            {"response_format": schema},
        ]
        body |= {"logprobs": True} | rng.choice(extras)
    return body


def spoiled(rng: random.Random, body: dict[str, Any]) -> bytes:
    text = json.dumps(body)
    long = "many words " * 50_000
    return rng.choice(
        [
            text[: rng.randrange(len(text))].encode(),
            rng.randbytes(200),
            b"[" * 10_000,
            json.dumps(body | {"temperature": "hot"}).encode(),
            json.dumps(body | {"top_p": 7}).encode(),
            json.dumps(
                body | {"prompt": long, "input": long, "messages": [{"role": "user", "content": long}]}
            ).encode(),
        ]
    )


@dataclass
class Soak:
    port: int
    deadline: float
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[int, Any] = field(default_factory=dict)

    def call(self, method: str, route: str, body: bytes | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        try:
            connection.request(method, route, body)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def metrics(self) -> dict[str, float]:
        found = re.findall(r"^forebay_(\w+) (\S+)$", self.call("GET", "/metrics")[1].decode(), re.MULTILINE)
        return {name: float(value) for name, value in found}

    def abandon(self, rng: random.Random, route: str, body: dict[str, Any]) -> None:
        """Leaves in mid-request, in the queue, in prefill or in mid-reply."""
        endless = {
            "stream": rng.random() < 0.5,
            "ignore_eos": True,
            "max_tokens": 2000,
            "max_output_tokens": 2000,
        }
        data = json.dumps(body | endless).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(head + (data[:-9] if rng.random() < 0.1 else data))
            time.sleep(rng.expovariate(0.5))

    def once(self, rng: random.Random) -> str:
        route = rng.choice(ROUTES)
        body = request(route, rng.randrange(1 << 30))
        match rng.randrange(4):
            case 0:
                self.abandon(rng, route, body)
                return "abandoned"
            case 1:
                status, _ = self.call("POST", route, spoiled(rng, body))
                return "refused" if status == 400 else f"FAILED: a bad request got {status}"
            case 2:
                status, reply = self.call("POST", route, json.dumps(body | {"stream": True}).encode())
                ended = re.search(rb"\[DONE\]|message_stop|response\.(completed|incomplete)", reply[-4096:])
                return "streamed" if status == 200 and ended else f"FAILED: {status} {reply[-200:]!r}"
            case _:
                seed = rng.randrange(24)
                status, reply = self.call("POST", CHAT, json.dumps(request(CHAT, seed)).encode())
                if status != 200:
                    return f"FAILED: {status} {reply[:200]!r}"
                logprobs = [choice["logprobs"] for choice in json.loads(reply)["choices"]]
                return (
                    "repeated"
                    if self.first.setdefault(seed, logprobs) == logprobs
                    else "FAILED: a reply changed"
                )

    def client(self, seed: int, pause: float) -> None:
        rng = random.Random(seed)
        while time.monotonic() < self.deadline:
            self.counts[self.once(rng)] += 1
            time.sleep(rng.random() * 2 * pause)


def mebibytes(pid: int, name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def wait_for_port(server: subprocess.Popen[bytes], log: Path) -> int:
    while not (found := re.search(r"listening on \S+:(\d+)\n", log.read_text())):
        if server.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.1)
    return int(found[1])


def run(server: subprocess.Popen[bytes], log: Path, arguments: argparse.Namespace) -> dict[str, bool]:
    soak = Soak(wait_for_port(server, log), time.monotonic() + 60 * arguments.minutes)
    memory = []
    with ThreadPoolExecutor(arguments.clients) as pool:
        clients = [pool.submit(soak.client, seed, arguments.pause) for seed in range(arguments.clients)]
        while time.monotonic() < soak.deadline:
            time.sleep(1)
            memory.append(mebibytes(server.pid, "VmRSS"))
            if len(memory) % 60 == 0:
                print(
                    f"{len(memory) // 60} min: {max(memory[-60:]):.0f} MiB, {soak.counts.total()} requests",
                    flush=True,
                )
        for client in clients:
            client.result()
    time.sleep(5)
    metrics, quarter = soak.metrics(), len(memory) // 4
    early, late = max(memory[quarter : 2 * quarter]), max(memory[-quarter:])
    print(
        dict(soak.counts), {name: metrics[name] for name in ["generated_tokens_total", "preemptions_total"]}
    )
    print(
        f"memory: {early:.0f} MiB in the second quarter, {late:.0f} in the last; peak {mebibytes(server.pid, 'VmHWM'):.0f}"
    )
    server.send_signal(signal.SIGTERM)
    return {
        "every answer was right": not any(kind.startswith("FAILED") for kind in soak.counts),
        "nothing is held": all(metrics[name] == 0 for name in HELD),
        "memory is flat": late <= early * DRIFT,
        "it stopped cleanly": server.wait() == 0,
        "nothing panicked": "panicked" not in log.read_text(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("forebay", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", help="for forebay serve")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--pause", type=float, default=0.1, help="mean seconds between a client's requests")
    arguments = parser.parse_intermixed_args()
    with tempfile.NamedTemporaryFile() as log:
        command = [arguments.forebay, "serve", arguments.model, "--port", "0", *arguments.flags]
        with subprocess.Popen(command, stderr=log) as server:
            try:
                checks = run(server, Path(log.name), arguments)
            finally:
                server.kill()
    for check, passed in checks.items():
        print("PASS" if passed else "FAIL", check)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
