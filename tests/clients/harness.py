"""Servers to test, and the models whose tokens are scripted."""

import contextlib
import dataclasses
import json
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anthropic
import openai

ROOT = Path(__file__).resolve().parents[2]
FETCHED = ROOT / "target/fetched"
MODELS = ROOT.parent / "shared/models"
KEY = "test-key"

Rule = dict[str, Any]


@dataclasses.dataclass
class Server:
    url: str
    log: Path

    def openai(self, key: str = KEY) -> openai.OpenAI:
        """A client that checks each answer against the SDK's types."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            timeout=120,
            _strict_response_validation=True,
        )

    def anthropic(self, key: str = KEY) -> anthropic.Anthropic:
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, timeout=120, _strict_response_validation=True
        )


@contextlib.contextmanager
def serve(command: list[str | Path], folder: Path) -> Iterator[Server]:
    log = folder / "server.log"
    with log.open("w") as stderr:
        process = subprocess.Popen([*command, "--port", "0", "--api-key", KEY], stderr=stderr)
    try:
        deadline = time.monotonic() + 120
        while not (ready := re.search(r"listening on (http://\S+)\n", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield Server(ready[1], log)
        assert process.poll() is None and "panicked" not in log.read_text(), log.read_text()
    finally:
        process.kill()
        process.wait()


@dataclasses.dataclass
class Model:
    """A real template, and how its model would spell replies."""

    name: str
    write: Callable[[Path], None]
    end_reasoning: str
    call: Callable[[str, dict[str, Any]], str]

    def reply(self, reasoning: str, answer: str) -> str:
        return reasoning + self.end_reasoning + answer

    def serve(
        self, folder: Path, rules: list[Rule], *flags: str
    ) -> contextlib.AbstractContextManager[Server]:
        self.write(folder)
        # A checkpoint needs a file of tensors, though none is read.
        header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
        (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
        (folder / "rules.json").write_text(json.dumps(rules))
        return serve([ROOT / "target/debug/examples/scripted", folder, folder / "rules.json", *flags], folder)


def spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def write_v4(folder: Path) -> None:
    for name in ["config.json", "tokenizer_config.json"]:
        shutil.copyfile(MODELS / "DeepSeek-V4-Flash" / name, folder / name)
    shutil.copyfile(FETCHED / "deepseek-v4-tokenizer.json", folder / "tokenizer.json")


def call_v4(name: str, arguments: dict[str, Any]) -> str:
    parameters = "".join(
        f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
        f"{spell(value)}</｜DSML｜parameter>\n"
        for key, value in arguments.items()
    )
    invoke = f'<｜DSML｜invoke name="{name}">\n{parameters}</｜DSML｜invoke>'
    return f"\n\n<｜DSML｜tool_calls>\n{invoke}\n</｜DSML｜tool_calls>"


def write_qwen(folder: Path) -> None:
    """Qwen3.8's tokenizer is not among the test data, so its markers are added to Granite's."""
    shutil.copyfile(MODELS / "Qwen3.8-Flash-Next/chat_template.jinja", folder / "chat_template.jinja")
    tokenizer = json.loads((FETCHED / "granite-tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    tags = [f"<{end}{tag}>" for tag in ["think", "tool_call", "tool_response"] for end in ["", "/"]]
    for marker in ["<|im_start|>", "<|im_end|>", *tags]:
        added.append(
            {**added[-1], "id": added[-1]["id"] + 1, "content": marker, "special": marker not in tags}
        )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen4_exp"}))


def call_qwen(name: str, arguments: dict[str, Any]) -> str:
    parameters = "".join(
        f"<parameter={key}>\n{spell(value)}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


SCRIPTED = [
    Model("v4", write_v4, "</think>", call_v4),
    Model("qwen", write_qwen, "\n</think>\n\n", call_qwen),
]
