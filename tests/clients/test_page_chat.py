"""The page's chat and its key, in Chromium."""

import pytest
from playwright.sync_api import expect

from harness import KEY
from tab import ask, ended, enter_key, scripted, visit

HOSTILE = [
    "<script>window.ran = 1</script>",
    "<img src=/stolen onerror='window.ran = 1'>",
    "<svg onload='window.ran = 1'><iframe src=/stolen></iframe><style>* { display: none }</style>",
    "[a](javascript:window.ran=1) [b](JaVaScRiPt:window.ran=1) [c](data:text/html,x) [d](/stolen)",
    "<javascript:window.ran=1> [e](&#106;avascript:window.ran=1) &lt;b&gt;",
]
RULES = [
    {"contains": "Think!", "reply": "Let me **see**.</think>It is *so*."},
    {"contains": "Forever!", "reply": "more ", "repeat": True, "token_delay_ms": 30},
    {"contains": "Wait!", "reply": "Late.", "delay_ms": 600_000},
    {"contains": "Fail!", "reply": "Half a", "fault": "the drive is <b>gone</b>"},
    {"contains": "Busy?", "full": True},
    {"contains": "Attack!", "reply": "\n".join([*HOSTILE, "</think>", *HOSTILE])},
    {"contains": "Picture!", "reply": "![a cat](http://localhost/cat.png)"},
    {"reply": "Grüße 🦀!"},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("page"), RULES) as server:
        yield server


def sent(page, text):
    """The roles and contents that a new question is sent with."""
    with page.expect_request("**/v1/chat/completions") as request:
        ended(ask(page, text))
    return [(message["role"], message["content"]) for message in request.value.post_data_json["messages"]]


def test_the_key_is_asked_for_and_travels_only_in_a_header(page, server):
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.goto(server.url)
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(page.locator("#refused")).to_be_hidden()
    enter_key(page, "wröng 🦀")
    expect(page.locator("#refused")).to_be_visible()
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Enter the key").click()
    enter_key(page, KEY)
    expect(page.locator("#model")).to_have_text("scripted")

    page.reload()
    expect(page.locator("#state")).to_have_text("Idle")
    expect(ended(ask(page, "Hello")).locator(".answer")).to_have_text("Grüße 🦀!")
    [post] = [request for request in requests if request.method == "POST"]
    assert post.headers["authorization"] == f"Bearer {KEY}"
    assert not any(KEY in request.url for request in requests)
    assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_turns_build_on_each_other_until_a_new_chat(page, server):
    visit(page, server)
    assert sent(page, "One") == [("user", "One")]
    assert sent(page, "Two") == [("user", "One"), ("assistant", "Grüße 🦀!"), ("user", "Two")]
    expect(ask(page, "Forever!")).to_contain_text("more more")
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("article")).to_have_count(0)
    assert sent(page, "Three") == [("user", "Three")]


def test_reasoning_is_folded(page, server):
    visit(page, server)
    page.get_by_label("Reasoning").select_option("high")
    reply = ended(ask(page, "Think!"))
    expect(reply.locator(".answer")).to_have_text("It is so.")
    expect(reply.locator(".thought")).to_be_hidden()
    reply.locator("summary").press("Enter")
    expect(reply.locator(".thought")).to_be_visible()
    expect(reply.locator(".thought")).to_have_text("Let me see.")


def test_a_reply_streams_and_stopping_it_frees_the_server(page, server):
    visit(page, server)
    reply = ask(page, "Forever!")
    expect(reply).to_contain_text("more more")
    expect(page.locator("#state")).to_have_text("1 running")
    page.get_by_role("button", name="Stop").click()
    expect(ended(reply).locator(".note")).to_have_text("Stopped")
    expect(page.locator("#state")).to_have_text("Idle")


def test_a_question_that_is_stopped_early_is_offered_again(page, server):
    visit(page, server)
    reply = ask(page, "Wait!")
    expect(reply).to_contain_text("Reading the prompt")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("Wait!")
    assert sent(page, "Hello") == [("user", "Hello")]


@pytest.mark.parametrize(
    "question, error, kept",
    [
        ("Fail!", "the drive is <b>gone</b>", "Half a"),
        ("Busy?", "raise --queue", ""),
        ("~" * 20_000, "4096", ""),
    ],
    ids=["fault", "queue", "context"],
)
def test_errors_are_shown_in_the_servers_words(page, server, question, error, kept):
    visit(page, server)
    reply = ended(ask(page, question))
    expect(reply.get_by_role("alert")).to_contain_text(error)
    expect(reply.locator(".answer")).to_have_text(kept)


def test_a_server_that_dies_is_reported(page, tmp_path):
    with scripted(tmp_path, RULES) as server:
        visit(page, server)
        reply = ask(page, "Forever!")
        expect(reply).to_contain_text("more more")
    expect(ended(reply).get_by_role("alert")).to_contain_text("the connection was lost")
    expect(page.locator("#state")).to_contain_text("the server cannot be reached")


def test_hostile_text_stays_text(page, server):
    visit(page, server)
    page.get_by_label("Reasoning").select_option("high")
    reply = ended(ask(page, f"Attack! {HOSTILE[1]}"))
    for part in [".thought", ".answer"]:
        assert reply.locator(f"{part} .line").all_text_contents() == HOSTILE
    tags = page.locator("#turns *").evaluate_all("nodes => nodes.map(node => node.localName)")
    assert set(tags) == {"article", "details", "summary", "div", "p", "span"}
    assert page.evaluate("window.ran") is None


def test_an_image_is_a_link(page, server):
    visit(page, server)
    link = ended(ask(page, "Picture!")).get_by_role("link", name="a cat")
    expect(link).to_have_attribute("href", "http://localhost/cat.png")
    expect(link).to_have_attribute("rel", "noopener noreferrer")
    expect(page.locator("#turns img")).to_have_count(0)


def test_the_policy_would_stop_markup_that_got_through(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>markup</b>'")
    page.context.close()
