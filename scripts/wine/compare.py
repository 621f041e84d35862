"""Runs the Windows build under Wine, and compares what it does with the Linux build.

scripts/wine/run prepares Wine and calls this. A check whose data or driver is not in target/ is reported
as skipped: .ci/run makes them all.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

TARGET = Path(__file__).resolve().parents[2] / "target"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUANTISED = TARGET / "fetched/granite-q4km.gguf"
EMULATOR = TARGET / "cuda-emulator/libcuda.so.1"
LAVAPIPE = TARGET / "vulkan/share/vulkan/icd.d/lvp_icd.x86_64.json"
CASES = ["granitemoe", "deepseek_v32", "deepseek_v4_gguf", "qwen4_exp"]


@dataclass
class Build:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)

    def given(self, **variables: str) -> "Build":
        return replace(self, variables=variables)

    def start(self, line: str) -> subprocess.Popen[str]:
        pipe, variables = subprocess.PIPE, os.environ | self.variables
        return subprocess.Popen(
            self.command + line.split(), stdout=pipe, stderr=pipe, env=variables, text=True
        )

    def run(self, line: str, status: int = 0) -> tuple[str, str]:
        process = self.start(line)
        stdout, stderr = process.communicate()
        assert process.returncode == status, f"{line}: {process.returncode}: {stderr}"
        assert "no direct reads" not in stderr, stderr
        return stdout, stderr

    def logits(self, model: str | Path, tokens: int, flags: str) -> bytes:
        Path("ids.json").write_text(json.dumps([at * 37 % 250 for at in range(tokens)]))
        self.run(f"logits {model} --tokens ids.json --out out.npy --stats stats.json {flags}")
        return Path("out.npy").read_bytes()


def statistics() -> dict[str, Any]:
    return json.loads(Path("stats.json").read_text())


def starved(linux: Build, windows: Build, model: str | Path, tokens: int, flags: str = "") -> None:
    want = linux.logits(model, tokens, f"--device cpu {flags}")
    read_once = statistics()["disk_bytes"]
    assert windows.logits(model, tokens, f"--device cpu {flags}") == want, model
    assert windows.logits(model, tokens, f"--device cpu {flags} --ram-slots 2 --chunk 16") == want, model
    assert statistics()["disk_bytes"] > read_once and statistics()["peak_resident_bytes"] > 1 << 20


def logits(linux: Build, windows: Build, models: list[str]) -> None:
    for model in models:
        for precision in ("exact", "fast"):
            starved(linux, windows, model, 300, f"--precision {precision}")


def commands(linux: Build, windows: Build, models: list[str]) -> None:
    line = f"run {models[0]} café --seed 1 --max-tokens 30"
    reply, messages = windows.run(line)
    assert reply == linux.run(line)[0] and "there is no NVIDIA driver" in messages
    assert "driver cannot be loaded" in windows.run(f"{line} --device cuda", 1)[1]
    line = f"plan {models[2]} --device cpu --ram 200MiB --ram-slots 5 --json"
    got, want = (json.loads(build.run(line)[0]) for build in (windows, linux))
    assert all(got[key] == want[key] for key in ("budget_bytes", "experts", "context"))
    got, want = (json.loads(build.run("devices --json")[0])["devices"][0] for build in (windows, linux))
    assert got["features"] == want["features"] and 0 < got["free_bytes"] < got["total_bytes"]


def interrupt(linux: Build, windows: Build, models: list[str]) -> None:
    """Wine turns SIGINT into Ctrl-C."""
    flags = "--raw --temperature 0 --max-tokens 32000 --ram-slots 1 --stats stats.json"
    with windows.start(f"run {models[0]} abc {flags}") as process:
        assert process.stdout and process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert "stopped" in process.communicate()[1] and process.returncode == 130
    assert statistics()["devices"][0]["misses"] > 0


def visit(build: Build, model: str) -> tuple[Any, int]:
    """Starts a server, asks once and stops it. Returns the reply and the count of cached tokens."""
    body = {"prompt": "a mill pond " * 30, "seed": 1, "max_tokens": 8, "logprobs": 1}
    with build.start(f"serve {model} --port 0 --device cpu --state-dir state") as process:
        try:
            assert process.stderr
            url = next(line.split()[-1] for line in process.stderr if line.startswith("listening on"))
            with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
                reply = json.load(response)
        finally:
            process.send_signal(signal.SIGINT)
            log = process.communicate()[1]
    assert process.returncode == 0 and "warning" not in log, log
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def server(linux: Build, windows: Build, models: list[str]) -> None:
    (want, cold), *later = (visit(build, models[2]) for build in (windows, windows, linux))
    assert cold == 0 and all(reply == want and cached > 100 for reply, cached in later), later


def granite(linux: Build, windows: Build, models: list[str]) -> None:
    starved(linux, windows, QUANTISED, 64)
    line = f"run {QUANTISED} Hello --device cpu --ram 600MiB --seed 1 --max-tokens 20 --stats stats.json"
    assert linux.run(line)[0] == windows.run(line)[0]
    assert 400 << 20 < statistics()["peak_resident_bytes"] < 600 << 20, statistics()


def download(linux: Build, windows: Build, models: list[str]) -> None:
    """Fetches 2.7 GB without the right to make links, and then finds it offline."""
    starved(linux, windows.given(HF_HUB_CACHE="hub"), GRANITE, 32)
    offline = [build.given(HF_HUB_CACHE="hub", HF_HUB_OFFLINE="1") for build in (windows, linux)]
    assert len({build.logits(GRANITE, 2, "--device cpu") for build in offline}) == 1


def on_gpu(linux: Build, windows: Build, models: list[str], device: str) -> None:
    assert f'"{device}"' in windows.run("devices --json")[0]
    for model in models:
        want = linux.logits(model, 40, f"--device {device}")
        for flags in ("", "--vram-slots 3 --ram-slots 5 --chunk 7"):
            assert windows.logits(model, 40, f"--device {device} {flags}") == want, model
            assert statistics()["devices"][0]["name"] == device


def vulkan(linux: Build, windows: Build, models: list[str]) -> None:
    driver = {"VK_DRIVER_FILES": str(LAVAPIPE), "LD_LIBRARY_PATH": str(TARGET / "vulkan/lib")}
    on_gpu(linux.given(**driver), windows.given(**driver), models, "vulkan:0")


def cuda(linux: Build, windows: Build, models: list[str]) -> None:
    """Makes an nvcuda.dll that passes each call to the emulator. No call has over nine arguments."""
    names = re.findall(r" T (cu\w+)", subprocess.check_output(["nm", "-D", EMULATOR], text=True))
    declared, passed = ", ".join(f"long {it}" for it in "abcdefghi"), ", ".join("abcdefghi")
    source = "int {0}({1});\n__attribute__((ms_abi)) int wine_{0}({1}) {{ return {0}({2}); }}\n"
    Path("nvcuda.c").write_text("".join(source.format(name, declared, passed) for name in names))
    Path("nvcuda.spec").write_text("".join(f"@ stdcall {name}() wine_{name}\n" for name in names))
    link = f"-Wl,--no-as-needed,{EMULATOR}"
    subprocess.run(["winegcc", "-shared", "nvcuda.c", "nvcuda.spec", link, "-o", "nvcuda"], check=True)
    Path("nvcuda.dll.so").rename("nvcuda.dll")
    driver = {"LD_LIBRARY_PATH": str(EMULATOR.parent)}
    on_gpu(linux.given(**driver), windows.given(**driver, WINEPATH=f"Z:{Path.cwd()}"), models, "cuda:0")


CHECKS: dict[Callable[[Build, Build, list[str]], None], Path] = {
    **dict.fromkeys([logits, commands, interrupt, server], TARGET),
    vulkan: LAVAPIPE,
    cuda: EMULATOR,
    granite: QUANTISED,
    download: QUANTISED,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("linux", "windows", "write_case"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--only", nargs="+", choices=[check.__name__ for check in CHECKS])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        models = [subprocess.check_output([given.write_case, it, "."], text=True).strip() for it in CASES]
        for check, needed in CHECKS.items():
            if given.only and check.__name__ not in given.only:
                continue
            if not needed.exists():
                print(f"{check.__name__}: skipped, since {needed} is missing")
                continue
            check(Build([given.linux]), Build(["wine", given.windows]), models)
            print(f"{check.__name__}: passed", flush=True)


if __name__ == "__main__":
    main()
