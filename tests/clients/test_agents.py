"""Codex and opencode each call a tool, and the scripted model ends the task only once it has seen the result."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import FETCHED, KEY, SCRIPTED

AGENTS = FETCHED / "clients/node_modules/.bin"
TASK = "What is the word in note.txt?"
WORD = "marzipan-4711"
DONE = "I have read it."
THOUGHT = "I should look."

CODEX = """
model_provider = "forebay"
model_context_window = 131072
model_reasoning_effort = "high"
approval_policy = "never"
web_search = "disabled"
check_for_update_on_startup = false

[model_providers.forebay]
name = "Forebay"
base_url = "{url}/v1"
env_key = "FOREBAY_API_KEY"
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
metrics_exporter = "none"

[features]
api_key_model_discovery = false
apps = false
daemon_auto_start = false
daemon_updates = false
model_catalog_lookup = false
plugins = false
remote_plugin = false
"""


@pytest.fixture
def home():
    # Codex will not set up its helpers under /tmp.
    with tempfile.TemporaryDirectory(dir=FETCHED / "clients") as folder:
        yield Path(folder)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "note.txt").write_text(WORD)
    return folder


def run(agent, arguments, home, project, **environment):
    """The agent's events. It inherits no keys, proxies or settings."""
    environment |= {"HOME": str(home), "PATH": os.environ["PATH"], "FOREBAY_API_KEY": KEY}
    # Unlike Python's time-out, this one also ends what the agent has started.
    command = ["timeout", "--kill-after=5", "180", AGENTS / agent, *arguments, TASK]
    done = subprocess.run(
        command,
        cwd=project,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def codex(server, home, project, *flags):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX.format(url=server.url))
    return run("codex", ["exec", "--strict-config", "--skip-git-repo-check", "--json", *flags], home, project)


@pytest.mark.parametrize("model", SCRIPTED, ids=lambda model: model.name)
def test_codex(model, home, project, tmp_path):
    read = model.call("exec_command", {"cmd": "cat note.txt", "login": False, "yield_time_ms": 20000})
    rules = [
        {"contains": WORD, "reply": model.reply(THOUGHT, DONE)},
        # Only the answer of the namespaced tool has this key.
        {"contains": '"remainingTokens"', "reply": model.reply(THOUGHT, read)},
        {"contains": TASK, "reply": model.reply(THOUGHT, model.call("goals.get_goal", {})), "delay_ms": 300},
    ]
    with model.serve(tmp_path, rules, "--keep-alive-ms", "100") as server:
        events = codex(server, home, project, "--model", "forebay")
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert [item["aggregated_output"] for item in items if item["type"] == "command_execution"] == [WORD]
    assert [item["text"] for item in items if item["type"] == "agent_message"] == [DONE]
    usage = events[-1]["usage"]
    assert usage["cached_input_tokens"] > 0.6 * usage["input_tokens"], "later turns must extend the first"


def test_codex_with_its_default_model_name(home, project, tmp_path):
    """It then declares its tools in an input item, and runs scripts through a custom tool."""
    model = SCRIPTED[1]
    script = 'text((await tools.exec_command({cmd: "cat note.txt", login: false})).output)'
    rules = [
        {"contains": WORD, "reply": model.reply(THOUGHT, DONE)},
        {"contains": "<function=functions.exec>", "fault": "the script did not read the note"},
        {"contains": TASK, "reply": model.reply(THOUGHT, model.call("functions.exec", {"input": script}))},
    ]
    with model.serve(tmp_path, rules) as server:
        events = codex(server, home, project)
    assert events[-2]["item"]["text"] == DONE


@pytest.mark.parametrize(
    ("model", "provider"),
    [(SCRIPTED[0], "openai-compatible"), (SCRIPTED[1], "openai-compatible"), (SCRIPTED[1], "anthropic")],
    ids=["v4-chat", "qwen-chat", "qwen-messages"],
)
def test_opencode(model, provider, home, project, tmp_path):
    read = model.call("read", {"filePath": str(project / "note.txt"), "limit": 10})
    rules = [
        {"contains": "Generate a title", "reply": "A note"},
        {"contains": WORD, "reply": model.reply(THOUGHT, DONE)},
        {"contains": TASK, "reply": model.reply(THOUGHT, read), "delay_ms": 300},
    ]
    with model.serve(tmp_path, rules, "--keep-alive-ms", "100") as server:
        entry = {"limit": {"context": 131072, "output": 32000}, "options": {"reasoningEffort": "high"}}
        options = {"baseURL": f"{server.url}/v1", "apiKey": "{env:FOREBAY_API_KEY}"}
        config = {
            "model": "forebay/local",
            "provider": {
                "forebay": {"npm": f"@ai-sdk/{provider}", "options": options, "models": {"local": entry}}
            },
            "enabled_providers": ["forebay"],
            "autoupdate": False,
            "share": "disabled",
            "permission": {"webfetch": "deny", "websearch": "deny"},
        }
        folder = home / ".config/opencode"
        (folder / "node_modules").mkdir(parents=True)
        (folder / "opencode.json").write_text(json.dumps(config))
        # opencode has no switch against installing its plugin library, but trusts this file.
        lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
        (folder / "package-lock.json").write_text(json.dumps(lock))
        off = [
            "AUTOUPDATE",
            "MODELS_FETCH",
            "DEFAULT_PLUGINS",
            "LSP_DOWNLOAD",
            "EXTERNAL_SKILLS",
            "CLAUDE_CODE",
        ]
        switches = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
        events = run("opencode", ["run", "--pure", "--format", "json"], home, project, **switches)
    parts = [event["part"] for event in events]
    [call] = [part["state"] for part in parts if part["type"] == "tool"]
    assert call["status"] == "completed" and WORD in call["output"]
    assert [part["text"] for part in parts if part["type"] == "text"] == [DONE]
    tokens = parts[-1]["tokens"]
    assert tokens["cache"]["read"] > 10 * tokens["input"], "the second turn must extend the first"
