#!/usr/bin/env python3
"""Start SMG and some `forebay serve` workers on this machine, until Ctrl-C.

    pip install smg==1.13.0
    scripts/local_cluster.py MODEL                      # one prefill worker and two decode workers
    scripts/local_cluster.py MODEL --replicas 2
    scripts/local_cluster.py MODEL -- --ram 4GiB        # flags for every worker

Everything listens on 127.0.0.1. With FOREBAY_API_KEY set, the router and the workers all ask for that key.
"""

import argparse
import http.client
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
ROUTER_FLAGS = """
    --policy cache_aware --disable-tokenizer-autoload
    --health-check-interval-secs 2 --worker-startup-check-interval 1
    --cb-failure-threshold 2 --cb-timeout-duration-secs 5
    --discovery-provider file --discovery-check-interval-secs 2
"""
# Seconds. A worker may take as long as it likes, since it may be downloading its model.
ROUTER_START, STOP = 120, 30


class Failure(Exception):
    pass


class Service:
    """A process that serves HTTP. Leaving its `with` block stops it."""

    def __init__(self, command: Sequence[str | Path], log: Path, port: int, key: str | None) -> None:
        self.command, self.log, self.port, self.key = [str(word) for word in command], log, port, key
        self.process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def spawn(self, **variables: str) -> None:
        command = [*self.command, "--host", HOST, "--port", str(self.port)]
        with self.log.open("w") as log:
            # In a session of its own, Ctrl-C reaches it only through `__exit__`, and so in order.
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | variables, start_new_session=True
            )

    def check(self) -> None:
        if self.process.poll() is not None:
            raise Failure(f"{shlex.join(self.command[:2])} has ended:\n{self.log.read_text()[-4000:]}")

    def await_start(self, is_ready: Callable[[], Any]) -> None:
        try:
            while not is_ready():
                self.check()
                time.sleep(0.05)
        except BaseException:
            self.kill()
            raise

    def request(self, route: str, body: Any = None, timeout: float | None = 120) -> http.client.HTTPResponse:
        headers = {"Content-Type": "application/json", "Connection": "close"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        connection = http.client.HTTPConnection(HOST, self.port, timeout=timeout)
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, route, text, headers)
        return connection.getresponse()

    def ask(self, route: str, body: Any = None, timeout: float | None = 120) -> Any:
        with closing(self.request(route, body, timeout)) as response:
            if response.status != 200:
                raise Failure(f"{self.url}{route} answered {response.status}: {response.read().decode()}")
            return json.load(response)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP)
        finally:
            self.kill()


class Worker(Service):
    def __init__(self, command: Sequence[str | Path], log: Path, key: str | None = None) -> None:
        super().__init__(command, log, 0, key)
        self.start()

    def start(self) -> None:
        """After a kill, this starts it again at the same address."""
        self.spawn(**({"FOREBAY_API_KEY": self.key} if self.key else {}))
        address = re.compile(r"listening on http://\S+:(\d+)\n")
        self.await_start(lambda: address.search(self.log.read_text()))
        self.port = int(address.findall(self.log.read_text())[0])

    def metrics(self) -> dict[str, float]:
        with closing(self.request("/metrics")) as response:
            lines = re.findall(r"^forebay_(\S+) (\S+)$", response.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in lines}


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


class Router(Service):
    """SMG, for workers given by URL. Without any for `prefill`, the `others` are replicas."""

    def __init__(
        self,
        smg: str | Path,
        folder: Path,
        prefill: Sequence[str],
        others: Sequence[str],
        key: str | None = None,
        port: int = 0,
    ) -> None:
        workers = [{"url": url} for url in [*prefill, *others]]
        for worker in workers:
            if prefill:
                role = "prefill" if worker["url"] in prefill else "decode"
                worker |= {"worker_type": role, "kv_connector": "NixlConnector"}
        listing = folder / "workers.json"
        listing.write_text(json.dumps({"version": 1, "workers": workers}, indent=1))
        flags = ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
        flags += ["--pd-disaggregation"] * bool(prefill) + [f"--api-key={key}"] * bool(key)
        command = [smg, "launch", *ROUTER_FLAGS.split(), "--discovery-file", listing, *flags]
        super().__init__(command, folder / "router.log", port or free_port(), key)

        def is_ready() -> bool:
            if time.monotonic() > deadline:
                raise Failure(f"SMG did not take all the workers:\n{self.log.read_text()[-4000:]}")
            return len(self.healthy()) == len(workers)

        deadline = time.monotonic() + ROUTER_START
        self.spawn()
        self.await_start(is_ready)

    def __exit__(self, *_: object) -> None:
        """It has nothing to save, and would wait for load balancers to notice a SIGTERM."""
        self.kill()

    def healthy(self) -> set[str]:
        """The workers that it would send requests to."""
        with suppress(OSError):
            return {it["url"] for it in self.ask("/workers")["workers"] if it["is_healthy"]}
        return set()


def program(name: str, remedy: str) -> str:
    return shutil.which(name) or sys.exit(f"cannot find {name}; {remedy}")


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 64:
        raise argparse.ArgumentTypeError("give a number from 1 to 64")
    return int(text)


def run(arguments: argparse.Namespace, flags: list[str], stack: ExitStack) -> None:
    forebay = program(arguments.forebay, "run `cargo install --locked --path .`, or give --forebay")
    smg = program(arguments.smg, "run `pip install smg==1.13.0`, or give --smg")
    key = os.environ.get("FOREBAY_API_KEY")
    try:
        socket.create_server((HOST, arguments.port)).close()
    except (OSError, OverflowError) as cause:
        raise Failure(f"cannot listen on port {arguments.port}: {cause}; give another --port") from None
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forebay-cluster-")))
    roles = {"prefill": arguments.prefill or 1, "decode": arguments.decode or 2}
    if arguments.replicas:
        roles = {"replica": arguments.replicas}
    if not any(flag.startswith("--threads") for flag in flags):
        flags += ["--threads", str(max(1, (os.cpu_count() or 1) // sum(roles.values())))]

    services: list[Service] = []
    prefill: list[str] = []
    others: list[str] = []
    for role, number in roles.items():
        peers = [f"--peer={url}" for url in prefill if role == "decode"]
        for name in (f"{role}-{index + 1}" for index in range(number)):
            log = folder / f"{name}.log"
            print(f"Starting {name}, whose log is {log}", flush=True)
            worker = Worker([forebay, "serve", arguments.model, *flags, *peers], log, key)
            services.append(stack.enter_context(worker))
            (prefill if role == "prefill" else others).append(worker.url)
            print(f"  {worker.url}, process {worker.process.pid}", flush=True)
    router = stack.enter_context(Router(smg, folder, prefill, others, key, arguments.port))
    model = router.ask("/v1/models")["data"][0]["id"]
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64})
    header = ' -H "Authorization: Bearer $FOREBAY_API_KEY"' if key else ""
    print(f"The router is listening on {router.url}, and its log is {router.log}. Try:")
    print(f"  curl {router.url}/v1/chat/completions{header} --json {shlex.quote(body)}", flush=True)
    # The cluster outlives a worker, so that one can be killed to see what happens.
    while any(service.process.poll() is None for service in services):
        router.check()
        time.sleep(0.5)
    raise Failure("all the workers have ended")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="as for `forebay serve`")
    parser.add_argument("--prefill", type=count, metavar="N", help="prefill workers (default: 1)")
    parser.add_argument("--decode", type=count, metavar="N", help="decode workers (default: 2)")
    parser.add_argument("--replicas", type=count, metavar="N", help="workers that do both, instead")
    parser.add_argument("--port", type=int, default=30000, help="the router's; 0 picks one (default: 30000)")
    parser.add_argument("--forebay", default="forebay", metavar="PROGRAM")
    parser.add_argument("--smg", default="smg", metavar="PROGRAM")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    if arguments.replicas and (arguments.prefill or arguments.decode):
        parser.error("--replicas cannot go with --prefill or --decode")
    # A shell starts its background jobs with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            run(arguments, words[end + 1 :], stack)
    except Failure as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
