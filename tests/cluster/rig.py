"""Workers on the test models, and the requests that they are sent."""

import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from local_cluster import Router, Worker

ROOT = Path(__file__).resolve().parents[2]
FOREBAY = ROOT / "target/debug/forebay"
SMG = Path(sys.executable).with_name("smg")
V4, QWEN = "deepseek_v4_gguf", "qwen4_exp_gguf"
FLAGS = ["--device=cpu", "--threads=1", "--context=4096"]
CHAT, KEY = "/v1/chat/completions", "test-key"
HELD = ["handoffs_held", "handoff_held_bytes", "handoffs_arriving", "replies_running", "replies_waiting"]
HELD += ["state_pages_used", "state_slots_used", "http_requests_open"]


def write_model(case, folder):
    command = [ROOT / "target/debug/examples/write_case", case, folder]
    return subprocess.check_output(command, text=True).strip()


class Rig(ExitStack):
    """What it starts has an API key, and is stopped when it closes. `alone` is the worker to compare with."""

    def __init__(self, case, folder):
        super().__init__()
        self.folder, self.model, self.workers = folder, write_model(case, folder), []
        self.alone = self.worker()

    def worker(self, *flags, peers=()):
        command = [FOREBAY, "serve", self.model, *FLAGS, *flags, *(f"--peer={it.url}" for it in peers)]
        log = self.folder / f"worker-{len(self.workers)}.log"
        self.workers.append(self.enter_context(Worker(command, log, KEY)))
        return self.workers[-1]

    def router(self, prefill, others):
        urls = [[it.url for it in workers] for workers in (prefill, others)]
        return self.enter_context(Router(SMG, self.folder, *urls, KEY))

    def check_nothing_is_held(self):
        for worker in self.workers:
            wait_for(lambda it=worker: not any(map(it.metrics().__getitem__, HELD)), worker.metrics)
            assert "panicked" not in worker.log.read_text() and worker.metrics()["faults_total"] == 0


def wait_for(condition, explain=str):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return result


def total(workers, name):
    return sum(worker.metrics()[name] for worker in workers)


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def words(seed, letters):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz    ", k=letters))


def chat(seed, letters=40, **more):
    return {
        "model": "model",
        "messages": [{"role": "user", "content": words(seed, letters)}],
        "seed": seed,
        "temperature": 0.8,
        "max_tokens": 8,
        "logprobs": True,
        "top_logprobs": 2,
        "chat_template_kwargs": {"enable_thinking": False},
    } | more


def events(service, route, body):
    with closing(service.request(route, body | {"stream": True})) as response:
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


def lasting(value):
    """An answer without its ids and times, its keep-alives, and its counts of what was cached."""
    if isinstance(value, list):
        return [lasting(it) for it in value if it != {"type": "ping"}]
    if isinstance(value, dict):
        passing = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "signature", "usage"}
        return {name: lasting(it) for name, it in value.items() if name not in passing}
    return value


def answer(service, route, body):
    return lasting(list(events(service, route, body)) if body.get("stream") else service.ask(route, body))
