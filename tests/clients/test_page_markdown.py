"""The page's Markdown, in Chromium."""

import random
import re

import pytest

from tab import scripted

# Returns the markup that some pieces end up as, and how many characters were put in on the way.
RENDER = """async (pieces) => {
  const { Markdown } = await import("./page/markdown.js");
  const root = document.createElement("div");
  const [view, observer] = [new Markdown(root), new MutationObserver(() => {})];
  observer.observe(root, { childList: true, subtree: true });
  let work = 0;
  for (const piece of pieces) {
    view.write(piece);
    for (const { addedNodes } of observer.takeRecords()) {
      addedNodes.forEach((node) => (work += 1 + node.textContent.length));
    }
  }
  view.end();
  return [root.innerHTML, work];
}"""

CASES = {
    "a\nb\r\n\nc": "<p>a¶b</p><p>c</p>",
    "# A\n#### *b*\n#c\n---": "<h3>A</h3><h6><em>b</em></h6><p>#c</p><hr>",
    "**a *b* c** ~~d~~ ***e*** _f_": (
        "<p><strong>a <em>b</em> c</strong> <del>d</del> <em><strong>e</strong></em> <em>f</em></p>"
    ),
    "*a (**b**)* **c:**d": "<p><em>a (<strong>b</strong>)</em> <strong>c:</strong>d</p>",
    "a_b_c 2*3*4 x * y * z **open ~5": "<p>a_b_c 2*3*4 x * y * z **open ~5</p>",
    r"\*a\* \(x\) \[y\] C:\dir": r"<p>*a* \(x\) \[y\] C:\dir</p>",
    "`*a*` ``b`c`` `<i>` `d": "<p><code>*a*</code> <code>b`c</code> <code>&lt;i&gt;</code> `d</p>",
    '[1] [*a*](http://x.test/b_(c) "t") (http://x.test/d). [e](ftp://x.test)': (
        '<p>[1] <a href="http://x.test/b_(c)"><em>a</em></a> '
        '(<a href="http://x.test/d">http://x.test/d</a>). [e](ftp://x.test)</p>'
    ),
    '[a](http://x.test/"onclick="b)': '<p><a href="http://x.test/%22onclick=%22b">a</a></p>',
    "3. a\n  - b\n\n4. c\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>'
    ),
    "> a\n> > b\n\n> c": (
        "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><blockquote><p>c</p></blockquote>"
    ),
    "````md\n# a\n\n```\n\t<b>\n````\nc": "<pre><code># a\n¶\n¶```\n¶\t&lt;b&gt;\n</code></pre><p>c</p>",
    "1. a\n   ```\n    b\n   ```": '<ol start="1"><li><p>a</p><pre><code> b\n</code></pre></li></ol>',
    "a\n| b | c |\n|---|--:|\n| `d\\|e` | f | g |\nh": (
        "<p>a</p><table><thead><tr><th>b</th><th>c</th></tr></thead>"
        "<tbody><tr><td><code>d|e</code></td><td>f | g</td></tr></tbody></table><p>h</p>"
    ),
    "a | b\n-|-|-": "<p>a | b¶-|-|-</p>",
}
MARKS = ["*", "**", "_", "~~", "`", "```", "[", "![", "]", "](", ")", "(", "|", "\\", "> ", "- ", "1. ", "# "]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("page"), []) as server:
        yield server


@pytest.fixture
def render(page, server):
    page.goto(server.url)
    return lambda text, step: page.evaluate(
        RENDER, [text[at : at + step] for at in range(0, len(text), step)]
    )


def outline(markup):
    """Without what is there only for looks, and with ¶ between lines."""
    markup = markup.replace('</span><span class="line">', "¶")
    looks = (
        r'<figcaption>.*?</figcaption>|</?(span|div|figure)[^>]*>| (class|title|target|rel|tabindex)="[^"]*"'
    )
    return re.sub(looks, "", markup)


def test_blocks_and_marks(render):
    for text, expected in CASES.items():
        for step in [1, len(text)]:
            assert outline(render(text, step)[0]) == expected, (text, step)


def test_the_result_does_not_depend_on_the_pieces(render):
    draw = random.Random(1)
    words = [*MARKS, "a", "b c", " ", "  ", "http://x.test/", "<i>", "\n|a|b|\n|-|-|", "word " * 300]
    for _ in range(60):
        text = "".join(draw.choices([*words, *"\n" * 5], k=80))
        assert render(text, draw.randint(1, 30))[0] == render(text, len(text))[0], text


@pytest.mark.parametrize(
    "start, unit", [("", "a *b* "), ("", "a\n"), ("```\n", "a\n"), ("a|b\n-|-\n", "c|d\n")]
)
def test_work_grows_no_faster_than_the_text(render, start, unit):
    short, long = (render(start + unit * (size // len(unit)), 40)[1] for size in [10_000, 40_000])
    assert long < 4.5 * short


def test_floods_of_marks_nest_only_so_deep(render):
    floods = [unit * 2000 for unit in [*MARKS, "*a ", "[a](b", "http://(", "\n> > - "]]
    for text in [*floods, "*a " * 2000 + "b* " * 2000]:
        depth = deepest = 0
        for closes, tag in re.findall(r"<(/?)(\w+)", render(text, len(text))[0]):
            depth += -1 if closes else tag != "hr"
            deepest = max(deepest, depth)
        assert deepest < 100, text[:20]
