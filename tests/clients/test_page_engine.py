"""The page's map, figures and plan, in Chromium: on real Granite, and on statuses of larger models."""

import re

import pytest
from playwright.sync_api import expect

from harness import FETCHED, KEY, ROOT, serve
from tab import ask, visit

# The colour under the map's cursor.
COLOUR = """() => {
  const [map, cursor] = ["map", "cursor"].map((id) => document.getElementById(id));
  const [x, y] = [cursor.offsetLeft + cursor.offsetWidth / 2, cursor.offsetTop + cursor.offsetHeight / 2];
  const copy = new OffscreenCanvas(1, 1).getContext("2d");
  copy.drawImage(map, -Math.floor(x - 0.5), -Math.floor(y - 0.5));
  const channels = [...copy.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  return "#" + channels.map((value) => value.toString(16).padStart(2, "0")).join("");
}"""


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    model = FETCHED / "granite-q4km.gguf"
    flags = ["--device", "cpu", "--context", "2048", "--ram-slots", "400"]
    with serve(
        [ROOT / "target/debug/forebay", "serve", model, *flags], tmp_path_factory.mktemp("page")
    ) as it:
        yield it


def status(page, server):
    return page.request.get(f"{server.url}/status", headers={"x-api-key": KEY}).json()


def visit_with_layers(page, server, layers):
    changed = {**status(page, server), "layers": layers}
    page.route("**/status", lambda route: route.fulfill(json=changed))
    page.goto(server.url)
    page.locator("#map").focus()


def test_the_engine_is_shown_as_it_works(page, granite):
    visit(page, granite)
    expect(page.locator("#shape")).to_have_text("24 layers × 32 experts")
    expect(page.locator("#legend li")).to_have_text(["Disk 768"])
    expect(page.locator("#figures dd")).to_have_text(["–"] * 4)
    picture = "document.getElementById('map').toDataURL()"
    before = page.evaluate(picture)

    ask(page, "Count from one to five hundred in words.")
    expect(page.locator("#figures dd")).to_have_text([re.compile(r"\d")] * 4)
    assert page.evaluate(picture) != before
    page.keyboard.press("Escape")
    expect(page.locator("#state")).to_have_text("Idle")

    now = status(page, granite)
    held = sum(layer["tiers"].count("r") for layer in now["layers"])
    # A step that is stopped leaves the slots of one layer's reads unfilled.
    assert 400 - 8 <= held <= 400
    expect(page.locator("#legend li")).to_have_text([f"RAM {held}", f"Disk {768 - held}"])
    page.locator("#map").focus()
    for key in ["Shift+ArrowDown", "ArrowRight", "ArrowRight"]:
        page.keyboard.press(key)
    place = {"r": "in RAM", "d": "on disk"}[now["layers"][8]["tiers"][2]]
    share = now["layers"][8]["heat"][2] / 10
    detail = f"Layer 8, expert 2: {place}, chosen by {share:.1f}% of recent tokens"
    expect(page.locator("#detail")).to_have_text(detail)
    cache = now["plan"]["ram_bytes"]["expert_cache"] / 2**20
    expect(page.locator("#budgets")).to_contain_text(f"Expert cache {cache:.1f} MiB")
    expect(page.locator("#plan")).to_contain_text("expert cache: 400 of 768 experts")


@pytest.mark.parametrize("width, scheme", [(1280, "light"), (360, "dark")])
def test_every_expert_of_a_wide_model_has_its_place_and_colour(page, granite, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    last = {"layer": 47, "tiers": "d" * 508 + "drvv", "heat": [0] * 508 + [1000, 1000, 0, 1000]}
    layers = [{"layer": number, "tiers": "r" * 512, "heat": [20] * 512} for number in range(47)]
    visit_with_layers(page, granite, [*layers, last])
    assert page.evaluate("document.documentElement.scrollWidth") == width

    for key in ["Shift+ArrowDown"] * 6 + ["Shift+ArrowRight"] * 64:
        page.keyboard.press(key)
    for name in ["vram-hot", "vram-cold", "ram-hot", "disk-hot"]:
        colour = page.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")
        assert page.evaluate(COLOUR) == colour, name
        page.keyboard.press("ArrowLeft")

    page.locator("#cursor").scroll_into_view_if_needed()
    box = page.locator("#cursor").bounding_box()
    page.locator("#map").blur()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#detail")).to_contain_text("Layer 47, expert 507: on disk")


def test_heat_that_the_host_cannot_see_is_not_made_up(page, granite):
    visit_with_layers(page, granite, [{"layer": 3, "tiers": "v" * 256, "heat": None}])
    expect(page.locator("#detail")).to_have_text("Layer 3, expert 0: in VRAM, heat unknown")
    expect(page.locator("#scale")).to_have_text(re.compile("^A GPU that holds all its experts"))
