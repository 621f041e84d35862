"""What the page's tests do in a browser's tab."""

import contextlib
import json
from pathlib import Path

from playwright.sync_api import Locator, Page, expect

from harness import KEY, ROOT, Rule, Server, serve


def scripted(folder: Path, rules: list[Rule]) -> contextlib.AbstractContextManager[Server]:
    (folder / "rules.json").write_text(json.dumps(rules))
    example = ROOT / "target/debug/examples/scripted"
    return serve([example, "deepseek_v4", folder / "rules.json", "--context", "4096"], folder)


def enter_key(page: Page, key: str) -> None:
    page.get_by_role("textbox", name="API key").fill(key)
    page.keyboard.press("Enter")


def visit(page: Page, server: Server) -> None:
    page.goto(server.url)
    enter_key(page, KEY)
    expect(page.locator("#state")).to_have_text("Idle")


def ask(page: Page, text: str) -> Locator:
    """Returns the reply, which may be under way."""
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".reply").last


def ended(reply: Locator) -> Locator:
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply
